// A few tokens of the delta rule, in float32. It leaves the state as it is, and records each token's update instead.
// The state is [request, head, value channel, key channel], and state_update has a row for each request: decays, keys
// and deltas. A block owns a head, and holds its state S as delta_step.cu does. It multiplies S by all queries and keys
// at once. What the earlier tokens add to those sums follows from the products of their keys with the later vectors.
{% macro channel(i, size) %}min({{ i }} * 32 + thread % 32, {{ size }} - 1){% endmacro %}
{% include "cuda/delta_step_state.cu" %}

  constexpr int TOKENS = 8,  // as many as the threads that share a value channel. Spare ones repeat the last
                VALUE_LOADS = (DV + 31) / 32;
  static_assert(THREADS == 64 * TOKENS && {{ geometry.capture_capacity }} <= TOKENS);
  __shared__ __align__(16) f32 vectors[TOKENS][2][PADDED + 8];  // the query and the key, padded against bank conflicts
  __shared__ f32 values[TOKENS][DV + 4], outputs[TOKENS][DV + 4], decays[TOKENS], betas[TOKENS];
  __shared__ f32 overlaps[2][TOKENS][TOKENS];  // of an earlier key with a query or a key, decayed from one to the other
  f32* const record = state_update + request * {{ geometry.capture_layout.size }};

  // A warp stages a token's query and key, and another its value and gates.
  const int own = thread / 32 % TOKENS,
            n = request * LENGTH + min(own, LENGTH - 1),
            key_head = h / {{ geometry.group }};
  if (thread / 32 < TOKENS) {
{% for function in sums %}
    f32 {{ function }}_sum = 0.0f;
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      {{ function }}_sum +=
          select(0.0f, {{ function }}_term(n, key_head, {{ channel("i", "DK") }}), i * 32 + thread % 32 < DK);
{% endfor %}
{% for function in sums %}
    {{ function }}_sum = over_warp({{ function }}_sum);
{% endfor %}
    f32 q[LOADS], k[LOADS], query_squares = 0.0f, key_squares = 0.0f;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const bool in_range = i * 32 + thread % 32 < DK;
      q[i] = select(0.0f, query(n, key_head, {{ channel("i", "DK") }}{{ ", query_sum" if "query" in sums }}), in_range);
      k[i] = select(0.0f, key(n, key_head, {{ channel("i", "DK") }}{{ ", key_sum" if "key" in sums }}), in_range);
      query_squares += q[i] * q[i],
      key_squares += k[i] * k[i];
    }
{% if geometry.qk_l2_norm %}
    const f32 query_scale = {{ geometry.scale | f32 }} * rsqrtf(over_warp(query_squares) + 1e-12f),
              key_scale = rsqrtf(over_warp(key_squares) + 1e-12f);
{% else %}
    const f32 query_scale = {{ geometry.scale | f32 }},
              key_scale = 1.0f;
{% endif %}
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int d = i * 32 + thread % 32;
      vectors[own][0][d] = q[i] * query_scale,
      vectors[own][1][d] = k[i] * key_scale;
      if (d < DK && own < LENGTH && h % {{ geometry.group }} == 0)
        record[{{ geometry.capture_layout.keys_start }} + (own * {{ geometry.key_heads }} + key_head) * DK + d] =
            k[i] * key_scale;
    }
  } else {
    f32 v[VALUE_LOADS];
#pragma unroll
    for (int i = 0; i < VALUE_LOADS; i++) v[i] = value(n, h, {{ channel("i", "DV") }});
    const f32 own_beta = {{ "beta(n, h, 0)" if geometry.delta else "1.0f" }},
              own_decay = {{ "exp(decay(n, h, 0))" if geometry.gated else "1.0f" }};
    if (thread % 32 == 0) {
      betas[own] = own_beta,
      decays[own] = own_decay;
      if (own < LENGTH) record[own * {{ geometry.heads }} + h] = own_decay;
    }
#pragma unroll
    for (int i = 0; i < VALUE_LOADS; i++)
      if (i * 32 + thread % 32 < DV) values[own][i * 32 + thread % 32] = v[i];
  }
  __syncthreads();
  // The epilogue's loads start now.
{% for i in range(output_loads) %}
  const auto finish_put{{ i }} = put(n, h, {{ channel(i, "DV") }});
{% endfor %}
  auto decay_between = [&](int earlier, int later) {
    f32 product = 1.0f;
#pragma unroll
    for (int t = 0; t < TOKENS; t++) product *= earlier < t && t <= later ? decays[t] : 1.0f;
    return product;
  };

  // Four threads share each overlap.
  {
    const int earlier = thread / 4 % TOKENS,
              kind = thread / 32 / TOKENS;
    f32 sum = 0.0f;
#pragma unroll
    for (int i = 0; i < PADDED / 4; i += 4)
      sum += dot(quad(vectors[earlier][1], i + thread % 4), quad(vectors[own][kind], i + thread % 4));
    sum = over_warp(sum, 4) * decay_between(earlier, own);
    if (thread % 4 == 0) overlaps[kind][earlier][own] = sum;
  }

  // S q and S k of every token. The threads of a value channel trade their parts, until each has one token's sums.
  f32 sums[TOKENS][2][ROWS] = {};
#pragma unroll
  for (int i = 0; i < LOADS * TOKENS * 2; i++) {
    const int load = i / (2 * TOKENS),
              t = i / 2 % TOKENS;
    const vec4f x = quad(vectors[t][i % 2], 8 * load + lane);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const vec4f s = state[row][load];
      sums[t][i % 2][row] = fmaf(s.x, x.x, fmaf(s.y, x.y, fmaf(s.z, x.z, fmaf(s.w, x.w, sums[t][i % 2][row]))));
    }
  }
#pragma unroll
  for (int half = TOKENS / 2; half; half /= 2)
#pragma unroll
    for (int i = 0; i < TOKENS * ROWS; i++) {
      const int t = i / (2 * ROWS);
      if (t >= half) continue;
      f32& low = sums[t][i / ROWS % 2][i % ROWS];
      const f32 high = sums[t + half][i / ROWS % 2][i % ROWS];
      low = (lane & half ? high : low) + __shfl_xor_sync(~0u, lane & half ? low : high, half);
    }
  __syncthreads();

  // Thread `lane` now follows that token. Each token's delta in turn goes into the sums of itself and of later ones.
  const f32 decay_so_far = decay_between(-1, lane);
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const f32 given = values[lane][min(column(row), DV - 1)];
    f32 read = decay_so_far * sums[0][0][row],
        recalled = decay_so_far * sums[0][1][row];
    auto own_delta = [&] { return betas[lane] * ({{ "given - recalled" if geometry.delta else "given" }}); };
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
      const f32 delta = __shfl_sync(~0u, own_delta(), t, TOKENS);
      if (t <= lane) read += delta * overlaps[0][t][lane];
      if (t < lane) recalled += delta * overlaps[1][t][lane];
    }
    if (lane < LENGTH && column(row) < DV)
      outputs[lane][column(row)] = read,
      record[{{ geometry.capture_layout.deltas_start }} + (lane * {{ geometry.heads }} + h) * DV + column(row)] =
          own_delta();
  }
  __syncthreads();

  // A warp finishes a token's results.
  if (thread / 32 >= LENGTH) return;
  f32 results[VALUE_LOADS];
#pragma unroll
  for (int i = 0; i < VALUE_LOADS; i++) results[i] = outputs[own][{{ channel("i", "DV") }}];
{% if output_norm_epsilon is not none %}
  f32 squares = 0.0f;
#pragma unroll
  for (int i = 0; i < VALUE_LOADS; i++)
    results[i] = select(0.0f, normed(n, h, {{ channel("i", "DV") }}, results[i]), i * 32 + thread % 32 < DV),
    squares += results[i] * results[i];
  const f32 scale = rsqrtf(over_warp(squares) / DV + {{ output_norm_epsilon | f32 }});
{% else %}
  const f32 scale = 1.0f;
{% endif %}
{% for i in range(output_loads) %}
  if ({{ i }} * 32 + thread % 32 < DV) finish_put{{ i }}(results[{{ i }}] * scale);
{% endfor %}
