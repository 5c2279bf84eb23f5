{# The part of split_decode.cu that fills `queries` and `new_kv` for a single new token, and appends it. #}
{# The indices of the query channel that a thread loads in pass `i`. #}
{% macro query_indices(i) -%}
  b, first_head + min(query_head({{ i }}), heads - 1), min(query_channel({{ i }}), D - 1)
{%- endmacro %}
  // The new token. A thread takes a channel of the key, the value and a few queries. Calling key, value or query only
  // starts its loads, and returns a function that finishes the work, so all loads start before any is used.
  __shared__ __align__(16) f32 queries[HEADS][D];
  __shared__ __align__(16) T new_kv[1][2][D];
  constexpr int WARPS_PER_HEAD = (D + 31) / 32,
                PADDED = 32 * WARPS_PER_HEAD;
  const int new_channel = min(thread, D - 1);
  const auto finish_key = key(b, kv, new_channel);
  const auto finish_value = value(b, kv, new_channel);
  auto query_head = [&](int query_pass) { return min((query_pass * THREADS + thread) / PADDED, HEADS - 1); };
  auto query_channel = [&](int query_pass) { return (query_pass * THREADS + thread) % PADDED; };
{% for i in range(query_passes) %}
  const auto finish_query{{ i }} = query({{ query_indices(i) }});
{% endfor %}
{% if sums %}
  // A fused norm needs a sum over each head. Every warp leaves its part: first the key's, then each query pass's.
  __shared__ f32 parts[{{ sums_per_warp }} * WARPS];
  {% if sums_key %}
  const f32 key_part = over_warp(select(0.0f, key_term(b, kv, new_channel), thread < D));
  {% endif %}
  {% for i in range(query_passes) if sums_query %}
  const f32 part{{ i }} = over_warp(select(0.0f, query_term({{ query_indices(i) }}), query_channel({{ i }}) < D));
  {% endfor %}
  if (thread % 32 == 0) {
  {% if sums_key %}
    parts[thread / 32] = key_part;
  {% endif %}
  {% for i in range(query_passes) if sums_query %}
    parts[{{ loop.index }} * WARPS + thread / 32] = part{{ i }};
  {% endfor %}
  }
  __syncthreads();
  auto head_sum = [&](int first) {
    f32 sum = 0.0f;
#pragma unroll
    for (int piece = 0; piece < WARPS_PER_HEAD; piece++) sum += parts[first + piece];
    return sum;
  };
{% endif %}
{% for i in range(query_passes) %}
  if ({{ i }} * THREADS + thread < HEADS * PADDED && query_channel({{ i }}) < D)
    queries[query_head({{ i }})][query_channel({{ i }})] =
  {% if sums_query %}
        finish_query{{ i }}(head_sum(WARPS + query_head({{ i }}) * WARPS_PER_HEAD));
  {% else %}
        finish_query{{ i }}();
  {% endif %}
{% endfor %}
  if (thread < D) {
    const T new_key = T(finish_key({% if sums_key %}head_sum(0){% endif %})),
            new_value = T(finish_value());
    new_kv[0][0][thread] = new_key,
    new_kv[0][1][thread] = new_value;
{% if not geometry.shares_kv %}
    if (split == 0 && head_tile == 0 && num_cached < length)
  {% if paged %}
      keys[size_t(key_row(b, kv, num_cached)) * D + thread] = new_key,
      values[size_t(value_row(b, kv, num_cached)) * D + thread] = new_value;
  {% else %}
      key_rows[num_cached * D + thread] = new_key,
      value_rows[num_cached * D + thread] = new_value;
  {% endif %}
{% endif %}
  }
  __syncthreads();
