{# The main loop of split_decode.cu without tensor cores, in float32. LANES threads own a key, eight channels each, so
   a block takes PASS keys at a time and DEPTH such passes make a tile. #}
{% from "portable/macros.wgsl" import first_key, score, HIDDEN, FLOOR %}

{# Defines load_tile(start), which starts loading the cached keys and values of a tile into registers. #}
{% macro define_load_tile(type, paged) %}
  constexpr int LANES = D > 128 ? 32 : D > 64 ? 16 : D > 32 ? 8 : D > 16 ? 4 : D / 8,
                PASS = THREADS / LANES,
                DEPTH = TILE / PASS,
                WORDS = sizeof(T) / 2;  // the 16-byte loads that eight channels take
  const int channel = thread % LANES * 8,
            slot = thread / LANES;
  uint4 k[DEPTH][WORDS],
        v[DEPTH][WORDS];
  auto load_tile = [&](int start) {
    // Loads return in order, so all pages are looked up before the first row is asked for.
    const T *pass_keys[DEPTH], *pass_values[DEPTH];
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++) {
{% if paged %}
      const int t = max(min(start + pass * PASS + slot, length - 1), 0);
      pass_keys[pass] = keys + size_t(key_row(b, kv, t)) * D,
      pass_values[pass] = values + size_t(value_row(b, kv, t)) * D;
{% else %}
      const int t = start + pass * PASS + slot;
      pass_keys[pass] = key_rows + t * KEY_PITCH,
      pass_values[pass] = value_rows + t * VALUE_PITCH;
{% endif %}
    }
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++)
#pragma unroll
      for (int word = 0; word < WORDS; word++) {
        const int t = start + pass * PASS + slot;
        k[pass][word] = v[pass][word] = make_uint4(0, 0, 0, 0);
        if (t < num_cached && channel < D) {
          k[pass][word] = __ldcg((const uint4*)(pass_keys[pass] + channel) + word);
          v[pass][word] = __ldcg((const uint4*)(pass_values[pass] + channel) + word);
        }
      }
  };
{% endmacro %}

{# Leaves each warp's weighted sum of values, maximum score and softmax denominator in `warps`. #}
{% macro attend(geometry, has_bias, tokens) %}
  f32 q[HEADS][8],
      sums[HEADS][8] = {},
      max_score[HEADS],
      weight_sum[HEADS] = {};
#pragma unroll
  for (int head = 0; head < HEADS; head++) {
    max_score[head] = {{ FLOOR }};
#pragma unroll
    for (int i = 0; i < 8; i++) q[head][i] = channel < D ? queries[head][channel + i] : 0.0f;
  }
  for (int start = low + split * TILE; start < length;) {
    // Score the tile. New tokens come from shared memory, not from the cache.
    f32 scores[DEPTH][HEADS],
        numbers[8];
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++) {
      const int t = start + pass * PASS + slot;
#pragma unroll
      for (int word = 0; word < WORDS; word++) {
        if (t >= num_cached && t < length && channel < D) {
          const int token = {{ "0" if tokens == 1 else "t - num_cached" }};
          k[pass][word] = ((const uint4*)(new_kv[token][0] + channel))[word];
          v[pass][word] = ((const uint4*)(new_kv[token][1] + channel))[word];
        }
        unpack<T>(k[pass][word], numbers + 4 * word);
      }
#pragma unroll
      for (int head = 0; head < HEADS; head++) {
        f32 dot = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) dot += q[head][i] * numbers[i];
#pragma unroll
        for (int distance = LANES / 2; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
        const int own = min(head, heads - 1);
        scores[pass][head] = t < end_of(own) && ({{ tokens }} == 1 || t >= {{ first_key(geometry, "end_of(own) - 1") }})
            ? {{ score("dot", geometry, has_bias, "b, head_of(own), token_of(own), t") }}
            : {{ HIDDEN }};
      }
    }
    // Rescale what the online softmax has so far.
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
      f32 new_max = max_score[head];
#pragma unroll
      for (int pass = 0; pass < DEPTH; pass++) new_max = max(new_max, scores[pass][head]);
      const f32 factor = __expf(max_score[head] - new_max);
      max_score[head] = new_max,
      weight_sum[head] *= factor;
#pragma unroll
      for (int i = 0; i < 8; i++) sums[head][i] *= factor;
    }
    // Add the tile's values.
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++) {
#pragma unroll
      for (int word = 0; word < WORDS; word++) unpack<T>(v[pass][word], numbers + 4 * word);
#pragma unroll
      for (int head = 0; head < HEADS; head++) {
        const f32 weight = __expf(scores[pass][head] - max_score[head]);
        weight_sum[head] += weight;
#pragma unroll
        for (int i = 0; i < 8; i++) sums[head][i] += weight * numbers[i];
      }
    }
    start += SPLITS * TILE;
    if (start < length) load_tile(start);
  }

  // Merge the keys of a warp: eight channels, and as a ninth the denominator.
#pragma unroll
  for (int head = 0; head < HEADS; head++) {
    f32 new_max = max_score[head];
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2)
      new_max = max(new_max, __shfl_xor_sync(~0u, new_max, distance));
    const f32 factor = __expf(max_score[head] - new_max);
    f32* const row = warps[thread / 32][head];
#pragma unroll
    for (int i = 0; i < 9; i++) {
      f32 sum = factor * (i < 8 ? sums[head][i % 8] : weight_sum[head]);
#pragma unroll
      for (int distance = LANES; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (i < 8 && thread % 32 < LANES && channel < D) row[channel + i] = sum;
      if (i == 8 && thread % 32 == 0)
        row[D] = new_max,
        row[D + 1] = sum;
    }
  }
{% endmacro %}
