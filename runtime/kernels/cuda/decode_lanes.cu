{# The loop of split_decode.cu in float32: LANES threads own a key, eight channels each. `requests` defines how a tile is
   asked for, and `attend` leaves each warp's sums, greatest score and total weight in `warps`. #}
{% from "portable/macros.wgsl" import score, HIDDEN, FLOOR %}
{% macro requests(type) %}
  constexpr int LANES = D > 128 ? 32 : D > 64 ? 16 : D > 32 ? 8 : D > 16 ? 4 : D / 8, PASS = THREADS / LANES, DEPTH = TILE / PASS, WORDS = sizeof(T) / 2;
  const int channel = thread % LANES * 8, slot = thread / LANES;
  uint4 k[DEPTH][WORDS], v[DEPTH][WORDS];
  auto request = [&](int start) {
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++)
#pragma unroll
      for (int word = 0; word < WORDS; word++) {
        const int t = start + pass * PASS + slot;
        k[pass][word] = v[pass][word] = make_uint4(0, 0, 0, 0);
        if (t < stored && channel < D) {
          k[pass][word] = __ldcg((const uint4*)(key_rows + t * D + channel) + word);
          v[pass][word] = __ldcg((const uint4*)(value_rows + t * D + channel) + word);
        }
      }
  };
{% endmacro %}

{% macro attend(g, has_bias) %}
  f32 q[HEADS][8], sums[HEADS][8] = {}, peak[HEADS], mass[HEADS] = {};
#pragma unroll
  for (int head = 0; head < HEADS; head++) {
    peak[head] = {{ FLOOR }};
#pragma unroll
    for (int i = 0; i < 8; i++) q[head][i] = channel < D ? queries[head][channel + i] : 0.0f;
  }
  for (int start = low + split * TILE; start < length;) {
    f32 scores[DEPTH][HEADS], numbers[8];
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++) {
      const int t = start + pass * PASS + slot;
#pragma unroll
      for (int word = 0; word < WORDS; word++) {
        if (t == stored && t < length && channel < D) {
          k[pass][word] = ((const uint4*)(newest[0] + channel))[word];
          v[pass][word] = ((const uint4*)(newest[1] + channel))[word];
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
        scores[pass][head] = t < length ? {{ score("dot", g, has_bias, "b, first_head + min(head, heads - 1), 0, t") }} : {{ HIDDEN }};
      }
    }
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
      f32 higher = peak[head];
#pragma unroll
      for (int pass = 0; pass < DEPTH; pass++) higher = max(higher, scores[pass][head]);
      const f32 factor = __expf(peak[head] - higher);
      peak[head] = higher, mass[head] *= factor;
#pragma unroll
      for (int i = 0; i < 8; i++) sums[head][i] *= factor;
    }
#pragma unroll
    for (int pass = 0; pass < DEPTH; pass++) {
#pragma unroll
      for (int word = 0; word < WORDS; word++) unpack<T>(v[pass][word], numbers + 4 * word);
#pragma unroll
      for (int head = 0; head < HEADS; head++) {
        const f32 weight = __expf(scores[pass][head] - peak[head]);
        mass[head] += weight;
#pragma unroll
        for (int i = 0; i < 8; i++) sums[head][i] += weight * numbers[i];
      }
    }
    start += SPLITS * TILE;
    if (start < length) request(start);
  }

#pragma unroll
  for (int head = 0; head < HEADS; head++) {
    f32 higher = peak[head];
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) higher = max(higher, __shfl_xor_sync(~0u, higher, distance));
    const f32 factor = __expf(peak[head] - higher);
    f32* const row = warps[thread / 32][head];
#pragma unroll
    for (int i = 0; i < 9; i++) {
      f32 sum = factor * (i < 8 ? sums[head][i % 8] : mass[head]);
#pragma unroll
      for (int distance = LANES; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (i < 8 && thread % 32 < LANES && channel < D) row[channel + i] = sum;
      if (i == 8 && thread % 32 == 0) row[D] = higher, row[D + 1] = sum;
    }
  }
{% endmacro %}
