{# The start of delta_step.cu and delta_verify.cu. It loads a head's state into registers, and waits for the inputs. #}
  constexpr int DK = {{ geometry.key_size }},
                DV = {{ geometry.value_size }},
                THREADS = {{ threads }},
                LOADS = (DK + 31) / 32,  // of one thread, for each value channel
                PADDED = 32 * LOADS;
  constexpr int ROW_STRIDE = THREADS / 8,
                ROWS = (DV + ROW_STRIDE - 1) / ROW_STRIDE;
  if (group >= GROUPS) {
    wait_for_inputs();
    return;
  }
  const int request = group / {{ geometry.heads }},
            h = group % {{ geometry.heads }},
            lane = thread % 8;
  auto column = [&](int row) { return row * ROW_STRIDE + thread / 8; };
  // In vectors of four, or -1 outside the head.
  auto state_index = [&](int row, int load) {
    return column(row) < DV && 8 * load + lane < DK / 4 ? (group * DV + column(row)) * (DK / 4) + 8 * load + lane : -1;
  };

{% if not loads_state_early %}
  wait_for_inputs();
{% endif %}
  vec4f state[ROWS][LOADS] = {};
{% if has_past %}
#pragma unroll
  for (int i = 0; i < ROWS * LOADS; i++)
    if (state_index(i / LOADS, i % LOADS) >= 0)
      state[i / LOADS][i % LOADS] = __ldcg((const vec4f*){{ past_array }} + state_index(i / LOADS, i % LOADS));
{% endif %}
{% if loads_state_early %}
  wait_for_inputs();
{% endif %}
