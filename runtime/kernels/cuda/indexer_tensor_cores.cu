// Index scores by mma.sync: the sum over heads of weight(b, s, h) * relu(query(b, s, h, :) . key), with float32 sums.
// A block has a few queries in shared memory, and every SPLITS-th tile of 256 keys. A warp loads 32 keys straight into
// its left operands, 16 bytes to a lane. That permutes the channels, and the heads are read in the same order.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  using T = {{ element_type }};
  constexpr int HEADS = {{ heads }},
                SIZE = {{ head_size }},
                PADDED_HEADS = {{ padded_heads }},
                CHUNKS = (SIZE + 31) / 32,
                PITCH = {{ query_pitch }},
                QUERIES = {{ block_queries }},
                SPLITS = {{ splits }};
{{ tensor_cores(element_type) }}
  extern __shared__ __align__(16) unsigned char staged[];
  T* const heads = (T*)staged;
  f32* const weights = (f32*)(heads + QUERIES * PADDED_HEADS * PITCH);
  if (group >= GROUPS) return;
  const int bands = (SEQUENCE + QUERIES - 1) / QUERIES,
            b = group / SPLITS / bands,
            first_query = group / SPLITS % bands * QUERIES,
            queries = min(SEQUENCE - first_query, QUERIES);
  int first_key = group % SPLITS * 256 + warp * 32;
  // Sends for the keys of a later tile. The L2 cache sees later writes, so the first may be sent for at once.
  auto prefetch = [&](int tiles_ahead) {
{% if prefetches %}
    const int t = first_key + tiles_ahead * SPLITS * 256 + lane;
    if (t < WIDTH)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(key_address(b, t)), "n"(2 * SIZE));
{% endif %}
  };
  prefetch(0), prefetch(1);
  wait_for_inputs();
  int end = 0;
  for (int i = 0; i < queries; i++) end = max(end, needed(b, first_query + i));
  if (group % SPLITS * 256 >= end) return;

  uint4 keys[4][CHUNKS];  // of keys lane / 4, and 8, 16 and 24 more
  auto load_keys = [&] {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4* pieces = (const uint4*)key_address(b, min(first_key + 8 * i + lane / 4, end - 1)) + lane % 4;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++)
        keys[i][chunk] = 32 * chunk + 8 * (lane % 4) < SIZE ? pieces[4 * chunk] : make_uint4(0, 0, 0, 0);
    }
  };
  load_keys();

  // A lane keeps its channels from one head to the next, so whatever rotates them is loaded once.
#pragma unroll 1
  for (int i = 0; i < queries; i++) {
    const int s = first_query + i;
    const f32 own_weight = weight(b, s, min(thread, HEADS - 1));
#pragma unroll 8
    for (int turn = 0; turn < PADDED_HEADS / 8; turn++) {
      const int h = 8 * turn + warp;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int d = 32 * chunk + lane;
        const f32 x = query(b, s, min(h, HEADS - 1), min(d, SIZE - 1));
        heads[(i * PADDED_HEADS + h) * PITCH + d] = T(h < HEADS && d < SIZE ? x : 0.0f);
      }
    }
    if (thread < PADDED_HEADS) weights[i * PADDED_HEADS + thread] = thread < HEADS ? own_weight : 0.0f;
  }
  __syncthreads();

  while (first_key < end) {
    prefetch(2);
#pragma unroll 1
    for (int i = 0; i < queries; i++) {
      f32 totals[4] = {};
#pragma unroll {{ 8 if is_alone else 4 }}
      for (int first_head = i * PADDED_HEADS; first_head < (i + 1) * PADDED_HEADS; first_head += 8) {
        f32 sums[2][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
          const uint4 head = ((const uint4*)(heads + (first_head + lane / 4) * PITCH))[4 * chunk + lane % 4];
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const uint4 upper = keys[2 * half][chunk],
                        lower = keys[2 * half + 1][chunk];
            const u32 left[2][4] = { {upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w} };
            multiply_half(sums[half], left[0], head.x, head.y);
            multiply_half(sums[half], left[1], head.z, head.w);
          }
        }
        const float2 pair = ((const float2*)(weights + first_head))[lane % 4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
          totals[j] = fmaf(pair.x, fmaxf(sums[j / 2][j % 2 * 2], 0.0f), totals[j]);
          totals[j] = fmaf(pair.y, fmaxf(sums[j / 2][j % 2 * 2 + 1], 0.0f), totals[j]);
        }
      }
      f32 score = 0.0f;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const f32 total = over_warp(totals[j], 4);
        if (j == lane % 4) score = total;
      }
      const int t = first_key + 8 * (lane % 4) + lane / 4;
      if (t < end) scores[size_t(b * SEQUENCE + first_query + i) * {{ pitch }} + t] = score;
    }
    first_key += SPLITS * 256;
    if (first_key < end) load_keys();
  }
