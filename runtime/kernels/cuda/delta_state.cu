{# The state of a chunked scan, between memory and the sums that a thread holds. #}
{% macro load_state(has_state) %}
  auto place = [&](int i) { return ((b * HEADS + h) * DV + channel + i / 2 % 2 * 8) * DK + i / 4 * 8 + column + i % 2; };
{% if has_state %}
#pragma unroll
  for (int i = 0; i < DK / 2; i++)
    if (channel + i / 2 % 2 * 8 < DV) state[i / 4][i % 4] = before(place(i));
{% endif %}
{% endmacro %}

{% macro keep_state() %}
#pragma unroll
  for (int i = 0; i < DK / 2; i++)
    if (channel + i / 2 % 2 * 8 < DV) keep(place(i), state[i / 4][i % 4]);
{% endmacro %}
