// Latent attention on tensor cores (compute capability 8.0 and up), with 16-bit operands and float32 sums.
// A block's 16 or 32 queries share each tile of 32 rows, which serves as the keys and as the values. Four warps share
// 16 queries, and each owns every fourth step of 16 channels: it keeps those of the queries in registers, adds their
// part to the scores, and sums them in the values.
{% from "portable/latent_macros.wgsl" import take_work %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  constexpr int D = {{ geometry.head_size }},
                KEYS = 32,
                COPIERS = {{ threads }},
                STEPS = D / 16,
                WARP_STEPS = (STEPS + 3) / 4,
                PITCH = D + 8,  // of a row in shared memory, padded against bank conflicts
                TILE_BYTES = 2 * KEYS * PITCH;
{{ tensor_cores(element_type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
{{ take_work(tiling, splits) }}
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 ring = __cvta_generic_to_shared(tiles);
  // The parts of the scores, as [warps, 4 sums, lanes].
  float4* const parts = (float4*)(tiles + 2 * TILE_BYTES) + warp / 4 * 512 + lane;
  const int own_query = warp / 4 * 16 + lane / 4;
  auto place = [&](u32 tile, int row, int piece) { return tile + 2 * (row * PITCH + 8 * piece); };
{% include "cuda/latent.cu" %}

  // Two tiles make one of the 64 keys at which the splits take turns.
  auto start_of = [&](int n) { return begin + n / 2 * {{ 64 * splits }} + n % 2 * KEYS; };
  auto channel_of = [&](int own) { return 16 * (4 * own + warp % 4); };

  // The queries pass through the second tile's memory.
  copy_queries(ring + TILE_BYTES);
  if (begin < end) copy_rows(ring, find_rows(begin));
  arrive();
  u32 queries[WARP_STEPS][4] = {};
#pragma unroll
  for (int own = 0; own < WARP_STEPS; own++)
    if (channel_of(own) < D) load_left(queries[own], ring + TILE_BYTES, PITCH, warp / 4 * 16, channel_of(own));

  f32 sums[2 * WARP_STEPS][4] = {};
  for (int n = 0; start_of(n) < end; n++) {
    const u32 tile = ring + n % 2 * TILE_BYTES;
    const Sources next_rows = find_rows(start_of(n + 1));
    arrive();
    if (start_of(n + 1) < end) copy_rows(ring + (n + 1) % 2 * TILE_BYTES, next_rows);

    f32 scores[KEYS / 8][4] = {};
    u32 left[4], right[4];
#pragma unroll
    for (int i = 0; i < 2 * WARP_STEPS; i++)
      if (channel_of(i / 2) < D) {
        load_right(right, tile, PITCH, i % 2 * 16, channel_of(i / 2));
        multiply(scores + i % 2 * 2, queries[i / 2], right);
      }
#pragma unroll
    for (int i = 0; i < 4; i++)
      parts[32 * (warp % 4 * 4 + i)] = make_float4(scores[i][0], scores[i][1], scores[i][2], scores[i][3]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float4 total = parts[32 * i];
#pragma unroll
      for (int other = 1; other < 4; other++) total += parts[32 * (4 * other + i)];
      scores[i][0] = total.x, scores[i][1] = total.y, scores[i][2] = total.z, scores[i][3] = total.w;
    }

    softmax(scores, start_of(n));
    rescale(sums, 2 * WARP_STEPS);
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
      as_left(left, scores + 2 * step);
#pragma unroll
      for (int own = 0; own < WARP_STEPS; own++)
        if (channel_of(own) < {{ value_size }}) {
          load_right_transposed(right, tile, PITCH, 16 * step, channel_of(own));
          multiply(sums + 2 * own, left, right);
        }
    }
  }

  const Results results = find_results();
  finish_softmax(results, warp % 4 == 0);
#pragma unroll
  for (int own = 0; own < WARP_STEPS; own++) store(results, sums + 2 * own, channel_of(own));
