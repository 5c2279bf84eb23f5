{# Moves the state of a chunked scan between memory, where it is [request, head, value channel, key channel], and the
   float32 accumulators `state` of a thread. store_state uses the `state_index` that load_state defines. #}
{% macro load_state(has_past) %}
  auto state_index = [&](int i) {
    return ((b * HEADS + h) * DV + channel + i / 2 % 2 * 8) * DK + i / 4 * 8 + column + i % 2;
  };
{% if has_past %}
#pragma unroll
  for (int i = 0; i < DK / 2; i++)
    if (channel + i / 2 % 2 * 8 < DV) state[i / 4][i % 4] = load_past(state_index(i));
{% endif %}
{% endmacro %}

{% macro store_state() %}
#pragma unroll
  for (int i = 0; i < DK / 2; i++)
    if (channel + i / 2 % 2 * 8 < DV) store_present(state_index(i), state[i / 4][i % 4]);
{% endmacro %}
