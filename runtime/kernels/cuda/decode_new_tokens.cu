{# The part of split_decode.cu that fills `queries` and `new_kv` for several new tokens, and appends them.
   A warp takes one query, and one token's key and value. A lane takes every 32nd channel. #}
{% macro channel(i) %}min({{ i }} * 32 + thread % 32, D - 1){% endmacro %}
{# Declares the sum over a head that a fused norm needs. #}
{% macro head_sum(function, indices) %}
  {% if function in sums %}
    f32 {{ function }}_sum = 0.0f;
#pragma unroll
    for (int i = 0; i < {{ channels_per_lane }}; i++)
      {{ function }}_sum +=
          select(0.0f, {{ function }}_term({{ indices }}, {{ channel("i") }}), i * 32 + thread % 32 < D);
    {{ function }}_sum = over_warp({{ function }}_sum);
  {% endif %}
{% endmacro %}
  __shared__ __align__(16) f32 queries[HEADS][D];
  __shared__ __align__(16) T new_kv[{{ tokens }}][2][D];
  static_assert(HEADS <= WARPS && {{ tokens }} <= WARPS);
  {
    const int own = min(thread / 32, heads - 1),
              token = min(thread / 32, SEQUENCE - 1);
{% for i in range(channels_per_lane) %}
    const auto finish_query{{ i }} = query(b, token_of(own), head_of(own), {{ channel(i) }});
{% endfor %}
    // Only the splits whose tiles have new tokens need those, and only the first block of heads appends them.
    const bool has_new = num_cached < length && (max(num_cached - low, 0) / TILE % SPLITS == split
                                                 || (length - 1 - low) / TILE % SPLITS == split);
    if (has_new && num_cached + thread / 32 < length) {
{% for i in range(channels_per_lane) %}
      const auto finish_key{{ i }} = key(b, token, kv, {{ channel(i) }});
      const auto finish_value{{ i }} = value(b, token, kv, {{ channel(i) }});
{% endfor %}
{{ head_sum("key", "b, token, kv") }}
{% for i in range(channels_per_lane) %}
      if (const int d = {{ i }} * 32 + thread % 32; d < D) {
        const T new_key = T(finish_key{{ i }}({{ "key_sum" if sums_key }})),
                new_value = T(finish_value{{ i }}());
        new_kv[token][0][d] = new_key,
        new_kv[token][1][d] = new_value;
  {% if not geometry.shares_kv %}
        if (head_tile == 0)
    {% if paged %}
          keys[size_t(key_row(b, kv, num_cached + token)) * D + d] = new_key,
          values[size_t(value_row(b, kv, num_cached + token)) * D + d] = new_value;
    {% else %}
          key_rows[(num_cached + token) * D + d] = new_key,
          value_rows[(num_cached + token) * D + d] = new_value;
    {% endif %}
  {% endif %}
      }
{% endfor %}
    }
{{ head_sum("query", "b, token_of(own), head_of(own)") }}
{% for i in range(channels_per_lane) %}
    if (const int d = {{ i }} * 32 + thread % 32; d < D && thread / 32 < HEADS)
      queries[thread / 32][d] = finish_query{{ i }}({{ "query_sum" if sums_query }});
{% endfor %}
  }
  __syncthreads();
