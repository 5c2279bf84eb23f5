// One token of the delta rule, in float32. The state is [request, head, value channel, key channel]. A block owns a
// head, and holds its state in registers: eight threads share each of ROWS value channels. With an output norm, the
// head's results go through `normed` and an RMS norm before `put`.
{% include "cuda/delta_step_state.cu" %}

  __shared__ __align__(16) f32 staged[3][PADDED];  // the query, the key and the decays
  __shared__ f32 values[DV], head_beta, partial_sums[2][LOADS];
  const int n = request;
  const int output_channel = lane * ROW_STRIDE + thread / 8;  // which this thread writes, if lane < ROWS
  const auto finish_put = put(n, h, min(output_channel, DV - 1));  // starts the epilogue's loads

  // The first warps stage the query and the key, the next one beta, and the last the values and the decays. So all
  // wait for memory together.
  const int staged_row = thread / PADDED,
            d = min(thread % PADDED, DK - 1);
  const bool in_range = thread % PADDED < DK;
{% for input in summed_inputs %}
  if (staged_row == {{ input.row }}) {
    const f32 part = over_warp(in_range ? {{ input.function }}_term(n, h / {{ geometry.group }}, d) : 0.0f);
    if (thread % 32 == 0) partial_sums[staged_row][thread % PADDED / 32] = part;
  }
{% endfor %}
  if (thread == 2 * PADDED % THREADS) head_beta = {{ "beta(n, h, 0)" if geometry.delta else "1.0f" }};
  for (int i = THREADS - 1 - thread; i < DV + {{ "PADDED" if geometry.per_key else 1 }}; i += THREADS) {
    if (i < DV)
      values[i] = value(n, h, i);
    else
      staged[2][i - DV] = {{ "exp(decay(n, h, min(i - DV, DK - 1)))" if geometry.gated else "1.0f" }};
  }
{% if sums %}
  __syncthreads();
{% endif %}
{% for input in staged_inputs %}
  if (staged_row == {{ input.row }})
  {% if input.function in sums %}
    staged[staged_row][thread % PADDED] = in_range ? {{ input.function }}(
        n, h / {{ geometry.group }}, d, partial_sums[{{ input.row }}][0]
        {%- for warp in range(1, warps_per_input) %} + partial_sums[{{ input.row }}][{{ warp }}]{% endfor %}) : 0.0f;
  {% else %}
    staged[staged_row][thread % PADDED] = in_range ? {{ input.function }}(n, h / {{ geometry.group }}, d) : 0.0f;
  {% endif %}
{% endfor %}
  __syncthreads();

  // Decay the state S, and sum read = S q, recalled = S k and overlap = q k.
  vec4f keys[LOADS];
  f32 read[ROWS] = {},
      recalled[ROWS] = {},
      overlap = 0.0f,
      query_squares = 0.0f,
      key_squares = 0.0f;
#pragma unroll
  for (int load = 0; load < LOADS; load++) {
    const vec4f q = quad(staged[0], 8 * load + lane),
                k = keys[load] = quad(staged[1], 8 * load + lane);
{% if geometry.per_key %}
    const auto decay_factor = quad(staged[2], 8 * load + lane);
{% else %}
    const auto decay_factor = staged[2][0];
{% endif %}
    overlap += dot(q, k),
    query_squares += dot(q, q),
    key_squares += dot(k, k);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      state[row][load] = decay_factor * state[row][load];
      read[row] += dot(state[row][load], q),
      recalled[row] += dot(state[row][load], k);
    }
  }
{% if geometry.qk_l2_norm %}
  const f32 query_scale = {{ geometry.scale | f32 }} * rsqrtf(over_warp(query_squares, 8) + 1e-12f);
  const f32 key_scale = rsqrtf(over_warp(key_squares, 8) + 1e-12f);
{% else %}
  const f32 query_scale = {{ geometry.scale | f32 }};
  const f32 key_scale = 1.0f;
{% endif %}
  overlap = over_warp(overlap, 8);

  // Write the delta into the state. The output is the new state times q, which the sums above already give.
  f32 own_output = 0.0f;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
{% if geometry.delta %}
    const f32 scaled_delta =
        head_beta * (values[min(column(row), DV - 1)] - over_warp(recalled[row], 8) * key_scale) * key_scale;
{% else %}
    const f32 scaled_delta = head_beta * (values[min(column(row), DV - 1)]) * key_scale;
{% endif %}
    const f32 output = query_scale * (over_warp(read[row], 8) + scaled_delta * overlap);
    if (lane == row) own_output = output;
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      state[row][load] += scaled_delta * keys[load];
      if (state_index(row, load) >= 0) ((vec4f*)present)[state_index(row, load)] = state[row][load];
    }
  }
{% if output_norm_epsilon is not none %}
  own_output = output_channel < DV ? normed(n, h, output_channel, own_output) : 0.0f;
  own_output *= rsqrtf(over_block(own_output * own_output) / DV + {{ output_norm_epsilon | f32 }});
{% endif %}
  if (output_channel < DV) finish_put(own_output);
