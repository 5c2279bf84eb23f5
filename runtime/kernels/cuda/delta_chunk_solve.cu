// The part of the chunked delta rule that needs no state. A block owns 64 tokens of one head; queries and keys are
// [tokens, key heads, DK], and sums are float32. With c the running log-decay,
//   D[t, s] = exp(c[t] - c[s])   and   L = strictly_lower(beta K K^T D),
// it writes the triangles inverse(I + L) beta and lower(scale Q K^T D), in 16 bits, and in float32 the factors of each
// token: on K S, on Q S, on its write into the state, and the whole chunk's decay.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  using T = {{ keys_type }};
  constexpr int DK = {{ geometry.key_size }},
                STEPS = (DK + 15) / 16,
                PITCH = STEPS * 16 + 8,
                HEADS = {{ geometry.heads }},
                STRIDE = {{ geometry.key_heads }} * DK;
{{ tensor_cores(keys_type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  const int h = group % HEADS,
            chunk = group / HEADS % CHUNKS,
            b = group / (HEADS * CHUNKS);
  const int start = first(b) + chunk * 64,
            count = min(first(b + 1) - start, 64);
  if (count <= 0) return;
  const size_t slot = size_t(first(b) / 64 + b + chunk) * HEADS + h,  // in `triangles` and `factors`
               origin = size_t(start) * STRIDE + h / {{ geometry.group }} * DK;
  extern __shared__ __align__(16) unsigned char tiles[];
  __shared__ __align__(16) f32 lower[64][68];
  __shared__ f32 log_decays[64], betas[64], scales[2][64];
  const u32 query_tile = __cvta_generic_to_shared(tiles),
            key_tile = query_tile + 128 * PITCH;
  copy_tile(query_tile, PITCH, queries + origin, STRIDE, count, DK);
  copy_tile(key_tile, PITCH, keys + origin, STRIDE, count, DK);

  // While the tiles arrive, the first warp sums the log-decays, and the last two load the betas.
  if (warp == 0) {
    f32 carry = 0.0f;
#pragma unroll
    for (int t = lane; t < 64; t += 32) {
{% if geometry.gated %}
      // exp(-100) is already zero, and larger sums would cost precision.
      f32 sum = t < count ? max(decay(start + t, h, 0), -100.0f) : 0.0f;
{% else %}
      f32 sum = 0.0f;
{% endif %}
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const f32 earlier = __shfl_up_sync(~0u, sum, distance);
        if (lane >= distance) sum += earlier;
      }
      log_decays[t] = sum + carry,
      carry += __shfl_sync(~0u, sum, 31);
    }
  } else if (thread >= 64) {
{% if geometry.delta %}
    betas[thread - 64] = thread - 64 < count ? beta(start + thread - 64, h, 0) : 0.0f;
{% else %}
    betas[thread - 64] = thread - 64 < count ? 1.0f : 0.0f;
{% endif %}
  }
  arrive();

  // scales[0] is the scale of each query, and scales[1] of each key.
  f32 scale = thread < 64 ? {{ geometry.scale | f32 }} : 1.0f;
{% if geometry.qk_l2_norm %}
  f32 squares = 1e-12f,
      numbers[8];
  for (int piece = 0; piece < DK / 8; piece++) {
    unpack<T>(((const uint4*)tiles)[thread * (PITCH / 8) + piece], numbers);
#pragma unroll
    for (int i = 0; i < 8; i++) squares += numbers[i] * numbers[i];
  }
  scale *= rsqrtf(squares);
{% endif %}
  scales[thread / 64][thread % 64] = scale;
  __syncthreads();

  f32 scores[8][4] = {},    // Q K^T
      overlaps[8][4] = {};  // K K^T
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    u32 own_queries[4], own_keys[4], right[4];
    load_left(own_queries, query_tile, PITCH, warp * 16, step * 16);
    load_left(own_keys, key_tile, PITCH, warp * 16, step * 16);
#pragma unroll
    for (int pair = 0; pair < 4; pair++)
      if (pair <= warp) {
        load_right(right, key_tile, PITCH, pair * 16, step * 16);
        multiply(scores + 2 * pair, own_queries, right);
        multiply(overlaps + 2 * pair, own_keys, right);
      }
  }

  // The triangle of scores goes to memory, and L to shared memory.
  T* const solved = triangles + slot * 2 * 64 * 64;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int t = warp * 16 + lane / 4 + i % 2 * 8,
              left = i / 2 * 8 + lane % 4 * 2;
    f32 pair[2];
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const int s = left + j;
      const f32 weight = s <= t ? __expf(log_decays[t] - log_decays[s]) * scales[1][s] : 0.0f;
      pair[j] = scores[i / 2][i % 2 * 2 + j] * weight * scales[0][t];
{% if geometry.delta %}
      lower[t][s] = s < t ? overlaps[i / 2][i % 2 * 2 + j] * weight * scales[1][t] * betas[t] : 0.0f;
{% else %}
      lower[t][s] = 0.0f;
{% endif %}
    }
    *(u32*)(solved + (64 + t) * 64 + left) = pack(pair[0], pair[1]);
  }
  __syncthreads();

  if (thread < 64) {  // forward substitution for column `thread` of the inverse
    f32 column[64];
#pragma unroll
    for (int t = 0; t < 64; t++) {
      f32 sums[4] = {t == thread ? betas[thread] : 0.0f};
#pragma unroll
      for (int s = 0; s < t; s++) sums[s % 4] -= lower[t][s] * column[s];
      column[t] = sums[0] + sums[1] + (sums[2] + sums[3]);
      solved[t * 64 + thread] = T(column[t]);
    }
  } else {  // the factors of token t
    const int t = thread - 64;
    f32* const token_factors = factors + slot * 256 + t;
{% if geometry.delta %}
    token_factors[0] = __expf(log_decays[t]) * scales[1][t];
{% else %}
    token_factors[0] = 0.0f;
{% endif %}
    token_factors[64] = __expf(log_decays[t]) * scales[0][t];
    token_factors[128] = t < count ? __expf(log_decays[63] - log_decays[t]) * scales[1][t] : 0.0f;
    token_factors[192] = __expf(log_decays[63]);
  }
