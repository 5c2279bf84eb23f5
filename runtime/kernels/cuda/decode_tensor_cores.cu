{# The loop of split_decode.cu on tensor cores; see decode_lanes.cu. A warp owns 16 keys of a tile, which go straight to
   registers: the order of channels is free, so a thread takes 16 bytes in a row. Head lane / 4 is a product's row. #}
{% from "portable/macros.wgsl" import score, HIDDEN, FLOOR %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% macro requests(type) %}
{{ tensor_cores(type) }}
  uint4 k[2][D / 32], v[4][D / 64];
  auto key_at = [&](int start, int i) { return start + warp * 16 + i * 8 + lane / 4; };
  auto value_at = [&](int start, int i) { return start + warp * 16 + i / 2 * 8 + lane % 4 * 2 + i % 2; };
  auto request_keys = [&](int start) {
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const int t = key_at(start, i / (D / 32));
      k[i / (D / 32)][i % (D / 32)] = t < stored ? __ldcg((const uint4*)(key_rows + t * D) + i % (D / 32) * 4 + lane % 4) : make_uint4(0, 0, 0, 0);
    }
  };
  auto request_values = [&](int start) {
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const int t = value_at(start, i / (D / 64));
      v[i / (D / 64)][i % (D / 64)] = t < stored ? __ldcg((const uint4*)(value_rows + t * D) + i % (D / 64) * 8 + lane / 4) : make_uint4(0, 0, 0, 0);
    }
  };
  auto request = [&](int start) { request_keys(start), request_values(start); };
{% endmacro %}

{% macro attend(g, has_bias) %}
  const int head = min(lane / 4, heads - 1);
  u32 q[D / 8];
  auto load_query = [&](int i) {
    float2 pair;
    asm volatile("ld.shared.v2.f32 { %0, %1 }, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(u32(__cvta_generic_to_shared(queries[head] + i / 4 * 32 + lane % 4 * 8 + i % 4 * 2))) : "memory");
    q[i] = pack(pair.x, pair.y);
  };
  constexpr bool HOLDS_QUERY = D <= 128;  // a larger one would not leave the registers for a tile
#pragma unroll
  for (int i = 0; HOLDS_QUERY && i < D / 8; i++) load_query(i);
  f32 sums[D / 8][2] = {}, peak = {{ FLOOR }}, mass = 0.0f;
  for (int start = low + split * TILE; start < length; start += SPLITS * TILE) {
    if (stored < length && start + TILE > stored) {
#pragma unroll
      for (int i = 0; i < D / 16; i++) {
        if (key_at(start, i / (D / 32)) == stored) k[i / (D / 32)][i % (D / 32)] = ((const uint4*)newest[0])[i % (D / 32) * 4 + lane % 4];
        if (value_at(start, i / (D / 64)) == stored) v[i / (D / 64)][i % (D / 64)] = ((const uint4*)newest[1])[i % (D / 64) * 8 + lane / 4];
      }
    }
    f32 dots[2][4] = {}, scores[4], higher = peak;
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
#pragma unroll
      for (int j = 0; !HOLDS_QUERY && i % 2 == 0 && j < 4; j++) load_query(2 * i + j);
      const u32 first[4] = {q[i / 2 * 4], 0, q[i / 2 * 4 + 1], 0}, second[4] = {q[i / 2 * 4 + 2], 0, q[i / 2 * 4 + 3], 0};
      multiply_half(dots[i % 2], first, k[i % 2][i / 2].x, k[i % 2][i / 2].y);
      multiply_half(dots[i % 2], second, k[i % 2][i / 2].z, k[i % 2][i / 2].w);
    }
    request_keys(start + SPLITS * TILE);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int t = value_at(start, i);
      scores[i] = t < length ? {{ score("dots[i / 2][i % 2]", g, has_bias, "b, first_head + head, 0, t") }} : {{ HIDDEN }};
      higher = max(higher, scores[i]);
    }
    higher = max(higher, __shfl_xor_sync(~0u, higher, 1));
    higher = max(higher, __shfl_xor_sync(~0u, higher, 2));
    const f32 factor = __expf(peak - higher);
    peak = higher, mass *= factor;
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = __expf(scores[i] - peak), mass += scores[i];
    const u32 weights[4] = {pack(scores[0], scores[1]), 0, pack(scores[2], scores[3]), 0};
#pragma unroll
    for (int i = 0; i < D / 8; i++) {
      u32 words[4];
#pragma unroll
      for (int row = 0; row < 4; row++) words[row] = ((const u32*)&v[row][i / 8])[i % 8 / 2];
      f32 sum[4] = {sums[i][0] * factor, sums[i][1] * factor};
      multiply_half(sum, weights, __byte_perm(words[0], words[1], i % 2 ? 0x7632 : 0x5410), __byte_perm(words[2], words[3], i % 2 ? 0x7632 : 0x5410));
      sums[i][0] = sum[0], sums[i][1] = sum[1];
    }
    request_values(start + SPLITS * TILE);
  }
  mass += __shfl_xor_sync(~0u, mass, 1);
  mass += __shfl_xor_sync(~0u, mass, 2);
  if (lane / 4 < HEADS) {
    f32* const row = warps[warp][lane / 4];
#pragma unroll
    for (int i = 0; i < D / 4; i++) row[i / 16 * 64 + lane % 4 * 16 + i % 2 * 8 + i / 2 % 8] = sums[i / 2][i % 2];
    if (lane % 4 == 0) row[D] = peak, row[D + 1] = mass;
  }
{% endmacro %}
