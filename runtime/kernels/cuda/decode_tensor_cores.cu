{# The main loop of split_decode.cu on tensor cores, with float32 sums. It has the same macros as decode_lanes.cu.
   A warp owns 16 keys of a tile, which go straight to registers: the order of channels is free, so a thread takes 16
   contiguous bytes. Head lane / 4 is a row of each matmul. #}
{% from "portable/macros.wgsl" import first_key, score, HIDDEN, FLOOR %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}

{% macro define_tile() %}
  uint4 k[2][D / 32],
        v[4][D / 64];
  auto key_at = [&](int start, int i) { return start + warp * 16 + i * 8 + lane / 4; };
  auto value_at = [&](int start, int i) { return start + warp * 16 + i / 2 * 8 + lane % 4 * 2 + i % 2; };
{% endmacro %}

{% macro define_load_tile(type, paged) %}
{{ tensor_cores(type) }}
{{ define_tile() }}
{% if paged %}
  // Loads return in order, so a look at the page table would wait for the rows before it. Instead a warp looks up many
  // tiles at once: lane n has the rows of the warp's first key and value in the nth tile from `looked_up` on.
  constexpr int STRIDE = SPLITS * TILE;
  int looked_up, first_key_rows, first_value_rows;
  auto look_up = [&](int start) {
    const int t = max(min(start + lane * STRIDE + warp * 16, length - 1), 0);
    looked_up = start,
    first_key_rows = key_row(b, kv, t),
    first_value_rows = value_row(b, kv, t);
  };
  // Where row 0 would be, if all rows lay as this warp's of the tile do.
  auto origin = [&](const T* cache, int first_rows, int start) {
    return cache + (integer(__shfl_sync(~0u, first_rows, (start - looked_up) / STRIDE)) - start - warp * 16) * D;
  };
  // Calls the next tile into the L2 cache, so that more is on its way than the registers hold.
  auto prefetch_tile = [&](int start) {
#if __CUDA_ARCH__ >= 900
    const T *const key_rows = origin(keys, first_key_rows, start),
            *const value_rows = origin(values, first_value_rows, start);
    const int t = start + warp * 16;
    if (lane < 2 && t < num_cached)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                   :: "l"((lane ? value_rows : key_rows) + t * D), "r"(min(num_cached - t, 16) * D * 2));
#endif
  };
  look_up(low + split * TILE);
{% endif %}
  auto load_keys = [&](int start) {
{% if paged %}
    if (start == looked_up + 31 * STRIDE) look_up(start);  // the last lane served the prefetch
    const T* const key_rows = origin(keys, first_key_rows, start);
{% endif %}
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const int t = key_at(start, i / (D / 32));
      k[i / (D / 32)][i % (D / 32)] = t < num_cached
          ? __ldcg((const uint4*)(key_rows + t * KEY_PITCH) + i % (D / 32) * 4 + lane % 4)
          : make_uint4(0, 0, 0, 0);
    }
  };
  auto load_values = [&](int start) {
{% if paged %}
    const T* const value_rows = origin(values, first_value_rows, start);
    prefetch_tile(start + STRIDE);
{% endif %}
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const int t = value_at(start, i / (D / 64));
      v[i / (D / 64)][i % (D / 64)] = t < num_cached
          ? __ldcg((const uint4*)(value_rows + t * VALUE_PITCH) + i % (D / 64) * 8 + lane / 4)
          : make_uint4(0, 0, 0, 0);
    }
  };
  auto load_tile = [&](int start) {
    load_keys(start),
    load_values(start);
  };
{% endmacro %}

{% macro attend(geometry, has_bias, tokens, listed=false) %}
  const int head = min(lane / 4, heads - 1),
            head_end = end_of(head),
            head_start = {{ first_key(geometry, "head_end - 1") }};
  // The new token that a key is, or a negative number.
{% if listed %}
  auto new_token = [&](int t) { return row_at(t) == CAPACITY ? 0 : -1; };
{% elif tokens == 1 %}
  auto new_token = [&](int t) { return t == num_cached ? 0 : -1; };
{% else %}
  auto new_token = [&](int t) { return t < length ? t - num_cached : -1; };
{% endif %}
  u32 q[D / 8];
  auto load_query = [&](int i) {
    float2 pair;
    asm volatile("ld.shared.v2.f32 { %0, %1 }, [%2];"
                 : "=f"(pair.x), "=f"(pair.y)
                 : "r"(u32(__cvta_generic_to_shared(queries[head] + i / 4 * 32 + lane % 4 * 8 + i % 4 * 2)))
                 : "memory");
    q[i] = pack(pair.x, pair.y);
  };
  constexpr bool HOLDS_QUERY = D <= 128;  // a larger one would not leave the registers for a tile
#pragma unroll
  for (int i = 0; HOLDS_QUERY && i < D / 8; i++) load_query(i);
  f32 sums[D / 8][2] = {},
      max_score = {{ FLOOR }},
      weight_sum = 0.0f;
  // New tokens come from shared memory, not from the cache.
{% if listed %}
  if (const int start = split * TILE; start < length) {
    if (__any_sync(~0u, listed_row == CAPACITY)) {
{% else %}
  for (int start = low + split * TILE; start < length; start += SPLITS * TILE) {
    if (num_cached < length && start + TILE > num_cached) {
{% endif %}
#pragma unroll
      for (int i = 0; i < D / 16; i++) {
        if (const int token = new_token(key_at(start, i / (D / 32))); token >= 0)
          k[i / (D / 32)][i % (D / 32)] = ((const uint4*)new_kv[token][0])[i % (D / 32) * 4 + lane % 4];
        if (const int token = new_token(value_at(start, i / (D / 64))); token >= 0)
          v[i / (D / 64)][i % (D / 64)] = ((const uint4*)new_kv[token][1])[i % (D / 64) * 8 + lane / 4];
      }
    }

    // Queries times keys.
    f32 dots[2][4] = {},
        scores[4],
        new_max = max_score;
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
#pragma unroll
      for (int j = 0; !HOLDS_QUERY && i % 2 == 0 && j < 4; j++) load_query(2 * i + j);
      const u32 first[4] = {q[i / 2 * 4], 0, q[i / 2 * 4 + 1], 0},
                second[4] = {q[i / 2 * 4 + 2], 0, q[i / 2 * 4 + 3], 0};
      multiply_half(dots[i % 2], first, k[i % 2][i / 2].x, k[i % 2][i / 2].y);
      multiply_half(dots[i % 2], second, k[i % 2][i / 2].z, k[i % 2][i / 2].w);
    }
{% if not listed %}
    load_keys(start + SPLITS * TILE);
{% endif %}

    // The online softmax.
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int t = value_at(start, i);
      scores[i] = t < head_end && (low == head_start || t >= head_start)
          ? {{ score("dots[i / 2][i % 2]", geometry, has_bias, "b, head_of(head), token_of(head), t") }}
          : {{ HIDDEN }};
      new_max = max(new_max, scores[i]);
    }
    new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 1));
    new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 2));
    const f32 factor = __expf(max_score - new_max);
    max_score = new_max,
    weight_sum *= factor;
#pragma unroll
    for (int i = 0; i < 4; i++)
      scores[i] = __expf(scores[i] - max_score),
      weight_sum += scores[i];

    // Weights times values.
    const u32 weights[4] = {pack(scores[0], scores[1]), 0, pack(scores[2], scores[3]), 0};
#pragma unroll
    for (int i = 0; i < D / 8; i++) {
      u32 words[4];
#pragma unroll
      for (int row = 0; row < 4; row++) words[row] = ((const u32*)&v[row][i / 8])[i % 8 / 2];
      f32 sum[4] = {sums[i][0] * factor, sums[i][1] * factor};
      multiply_half(sum, weights,
                    __byte_perm(words[0], words[1], i % 2 ? 0x7632 : 0x5410),
                    __byte_perm(words[2], words[3], i % 2 ? 0x7632 : 0x5410));
      sums[i][0] = sum[0],
      sums[i][1] = sum[1];
    }
{% if not listed %}
    load_values(start + SPLITS * TILE);
{% endif %}
  }

  weight_sum += __shfl_xor_sync(~0u, weight_sum, 1);
  weight_sum += __shfl_xor_sync(~0u, weight_sum, 2);
  if (lane / 4 < HEADS) {
    f32* const row = warps[warp][lane / 4];
#pragma unroll
    for (int i = 0; i < D / 4; i++) row[i / 16 * 64 + lane % 4 * 16 + i % 2 * 8 + i / 2 % 8] = sums[i / 2][i % 2];
    if (lane % 4 == 0)
      row[D] = max_score,
      row[D + 1] = weight_sum;
  }
{% endmacro %}
