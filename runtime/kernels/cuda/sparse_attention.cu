// Attention of a token's heads over its own list of rows, on tensor cores (compute capability 8.0 and up), in float32.
// A block owns up to HEADS heads of one group, and every SPLITS-th tile of 64 rows, which it copies once for them all.
// A warp scores 16 rows of a tile, and then sums every fourth run of 16 channels over all 64.
// key and value give the address of 8 channels, or 0 for zeros. prepared and out begin with [tokens, heads, D].
// partials is [tokens, heads, SPLITS, D + 2], as merge_splits.wgsl reads it.
{% from "portable/macros.wgsl" import HIDDEN, FLOOR %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  constexpr int D = {{ geometry.head_size }},
                STEPS = (D + 15) / 16,  // runs of 16 channels
                PITCH = STEPS * 16 + 8,  // of a row in shared memory, padded against bank conflicts
                WARP_STEPS = (STEPS + 3) / 4,  // the runs that one warp sums
                GROUP = {{ geometry.group }};
  constexpr int HEADS = {{ heads_per_block }},
                HEAD_TILES = HEADS / 16,
                HALVES = GROUP > 8 ? 2 : 1,  // the halves of a tile of 16 heads that are in use
                HEAD_BLOCKS = (GROUP + HEADS - 1) / HEADS,  // the blocks that share a group
                SPLITS = {{ splits }};
  // If the values are the keys, each row is copied once, and the two tiles in shared memory alternate.
  constexpr bool VALUES_ARE_KEYS = {{ values_are_keys | lower }};
  using T = {{ element_type }};
{{ tensor_cores(element_type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];

  // Neighboring blocks read one KV head, whose rows then stay in the L2 cache.
  const int split = group % SPLITS,
            head_block = group / SPLITS % HEAD_BLOCKS;
  const int b = group / (SPLITS * HEAD_BLOCKS) % BATCH,
            kv = group / (SPLITS * HEAD_BLOCKS) / BATCH;
  const int first_head = kv * GROUP + head_block * HEADS,
            heads = min(HEADS, GROUP - head_block * HEADS),
            column = lane % 4 * 2;
  const int count = total(b);
  const u32 query_tile = __cvta_generic_to_shared(tiles);
  u32 key_tile = query_tile + 2 * HEADS * PITCH,
      value_tile = key_tile + 128 * PITCH;
  f32* const scores = (f32*)(tiles + 2 * (HEADS + 128) * PITCH);

  // Starts a copy of 16 bytes, or of zeros if `from` is 0. The instruction needs a valid address even then.
  auto copy = [&](u32 to, integer from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from ? (const void*)from : (const void*)prepared), "r"(from ? 16 : 0)
                 : "memory");
  };
  // Eight threads copy a row, so a thread has a part in four rows of each tile. Row -1 is past the end of the list.
  int rows[4],
      next_rows[4] = {};
  auto look_up = [&](int* found, int start) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int slot = start + 16 * i + thread / 8;
      found[i] = slot < count ? entry(b, slot) : -1;
    }
  };
{% for name in ("key", "value") %}
  auto copy_{{ name }}s = [&](u32 tile, const int* listed) {
#pragma unroll
    for (int i = 0; i < 4 * WARP_STEPS; i++) {
      const int piece = i / 4 * 8 + thread % 8,
                row = listed[i % 4];
      if (piece < 2 * STEPS)
        copy(tile + 2 * ((i % 4 * 16 + thread / 8) * PITCH + 8 * piece),
             row >= 0 && 8 * piece < D ? {{ name }}(b, kv, row, piece) : 0);
    }
  };
{% endfor %}

  // Start the copies of the first tile and of the queries.
  look_up(rows, split * 64);
  if (SPLITS > 1 && split * 64 >= count) return;
  copy_keys(key_tile, rows);
  if (!VALUES_ARE_KEYS) copy_values(value_tile, rows);
  for (int i = thread; i < HEADS * 2 * STEPS; i += 128) {
    const int head = i / (2 * STEPS),
              channel = i % (2 * STEPS) * 8;
    copy(query_tile + 2 * (head * PITCH + channel),
         head < heads && channel < D
             ? integer(prepared + (b * {{ geometry.heads }} + first_head + head) * D + channel)
             : 0);
  }

  f32 sums[HEAD_TILES][2 * WARP_STEPS][4] = {},
      max_score[HEAD_TILES][2],
      weight_sum[HEAD_TILES][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * HEAD_TILES; i++) max_score[i / 2][i % 2] = {{ FLOOR }};
  for (int start = split * 64; start < count; start += 64 * SPLITS) {
    const bool has_next = start + 64 * SPLITS < count;
    if (has_next) look_up(next_rows, start + 64 * SPLITS);
    arrive();
    if (VALUES_ARE_KEYS && has_next) copy_keys(value_tile, next_rows);
    if (!VALUES_ARE_KEYS && start > split * 64) copy_values(value_tile, rows);

    // Each warp scores its 16 rows, and shares the scores with the others.
    f32 dots[HEAD_TILES][2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      u32 left[4], right[4];
      load_right(right, key_tile, PITCH, warp * 16, step * 16);
#pragma unroll
      for (int tile = 0; tile < HEAD_TILES; tile++) {
        load_left(left, query_tile, PITCH, tile * 16, step * 16);
        multiply(dots[tile], left, right);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * HEAD_TILES; i++) {
      const int half = i % 4 / 2,
                t = warp * 16 + i / 4 % 2 * 8 + column + i % 2;
      if (half < HALVES)
        scores[(i / 8 * 16 + half * 8 + lane / 4) * 72 + t] =
            start + t < count ? dots[i / 8][i / 4 % 2][i % 4] * {{ geometry.scale | f32 }} : {{ HIDDEN }};
    }
    if (VALUES_ARE_KEYS) __syncthreads();
    else arrive();
    if (!VALUES_ARE_KEYS && has_next) copy_keys(key_tile, next_rows);

    // Each warp takes the online softmax over all 64 scores, and adds its own channels of the weighted values.
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) {
      f32 weights[8][4] = {};
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        f32 new_max = max_score[tile][half];
#pragma unroll
        for (int i = 0; i < 8; i++) {
          const float2 pair = *(const float2*)(scores + (tile * 16 + half * 8 + lane / 4) * 72 + 8 * i + column);
          weights[i][2 * half] = pair.x,
          weights[i][2 * half + 1] = pair.y,
          new_max = max(new_max, max(pair.x, pair.y));
        }
        new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 1));
        new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 2));
        const f32 factor = __expf(max_score[tile][half] - new_max);
        max_score[tile][half] = new_max,
        weight_sum[tile][half] *= factor;
#pragma unroll
        for (int i = 0; i < 16; i++) {
          f32& x = weights[i / 2][2 * half + i % 2];
          x = __expf(x - new_max),
          weight_sum[tile][half] += x;
        }
#pragma unroll
        for (int i = 0; i < 4 * WARP_STEPS; i++) sums[tile][i / 2][2 * half + i % 2] *= factor;
      }
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        u32 left[4], right[4];
        as_left(left, weights + 2 * pair);
#pragma unroll
        for (int own = 0; own < WARP_STEPS; own++)
          if (4 * own + warp < STEPS) {
            load_right_transposed(right, VALUES_ARE_KEYS ? key_tile : value_tile, PITCH, pair * 16,
                                  (4 * own + warp) * 16);
            multiply(sums[tile] + 2 * own, left, right);
          }
      }
    }
    if (VALUES_ARE_KEYS) {
      const u32 used = key_tile;
      key_tile = value_tile,
      value_tile = used;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) rows[i] = next_rows[i];
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

  // The epilogue writes this split's partials, or else the normalized output.
#pragma unroll
  for (int row = 0; row < HEAD_TILES * HALVES; row++) {
    const int tile = row / HALVES,
              half = row % HALVES,
              h = first_head + tile * 16 + half * 8 + lane / 4;
    f32 weight = weight_sum[tile][half];
    weight += __shfl_xor_sync(~0u, weight, 1);
    weight += __shfl_xor_sync(~0u, weight, 2);
    if (h >= first_head + heads) continue;
{% if is_split %}
    f32* const own = partials + ((b * {{ geometry.heads }} + h) * SPLITS + split) * (D + 2);
    if (warp == 0 && column == 0)
      own[D] = max_score[tile][half],
      own[D + 1] = weight;
{% else %}
    f32 factor = 1.0f;
{% if has_sink %}
    const f32 sink_score = sink(h),
              new_max = max(max_score[tile][half], sink_score);
    factor = __expf(max_score[tile][half] - new_max),
    weight = weight * factor + __expf(sink_score - new_max);
{% endif %}
    factor = weight > 0.0f ? factor / weight : 0.0f;
{% endif %}
#pragma unroll
    for (int i = 0; i < 2 * WARP_STEPS; i++) {
      const int d = (i / 2 * 4 + warp) * 16 + i % 2 * 8 + column;
      const f32* const pair = sums[tile][i] + 2 * half;
{% if is_split %}
      if (d < D) *(float2*)(own + d) = make_float2(pair[0], pair[1]);
{% else %}
      if (d < D) *(u32*)(out + (b * {{ geometry.heads }} + h) * D + d) = pack(pair[0] * factor, pair[1] * factor);
{% endif %}
    }
  }
