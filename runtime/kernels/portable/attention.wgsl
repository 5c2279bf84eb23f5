// Tiled prefill attention for any head size and type, in float32.
// The queries and the output are [batch, sequence, heads, head size]; keys and values are [batch, kv heads, capacity,
// head size]. A workgroup owns 32 queries of one head and walks the keys 32 at a time, with an online softmax. Channels
// pass through workgroup memory 32 at a time, in vectors of four, so it needs 14 KiB whatever the head size.
// An invocation owns 4 queries by 4 keys, 8 apart, and then those queries by one vector of channels.
{% from "portable/macros.wgsl" import score, first_key, quad, HIDDEN, FLOOR %}
{% set ZEROS = "vec4f(0.0f, 0.0f, 0.0f, 0.0f)" %}
{# Channels `d` to `d + 3` of a row of an array, as zeros where the head ends. The caller's body is the row. #}
{% macro from_array(array, d) %}
  {% set index %}({{ caller() }}) * {{ head_vectors }} + min({{ d }}, {{ last_vector_channel }}) / 4{% endset %}
  {% if has_partial_chunk -%}
    select({{ ZEROS }}, {{ quad(array, index, cuda) }}, {{ d }} < {{ geometry.head_size }})
  {%- else -%}
    {{ quad(array, index, cuda) }}
  {%- endif %}
{% endmacro %}
{# The same from a function. The caller's body is its arguments before the channel. #}
{% macro from_function(name, d) -%}
  vec4f(
  {% for c in range(4) %}
        select(0.0f, {{ name }}({{ caller() }}, min({{ d }} + {{ c }}, {{ last_channel }})),
               {{ d }} + {{ c }} < {{ geometry.head_size }}){% if not loop.last %},
  {% endif %}
  {% endfor %})
{%- endmacro %}
{# Those channels of the invocation's query `i`. #}
{% macro query_vector(i, d) %}
  {% if in_vectors %}
    {% call from_array("queries", d) -%}
      (b * SEQUENCE + s{{ i }}) * {{ steps.queries }} + {{ steps.first_query }} + h
    {%- endcall %}
  {% else %}
    {% call from_function("query", d) %}b, s{{ i }}, h{% endcall %}
  {% endif %}
{% endmacro %}
{# Those channels of the key or the value in the invocation's row `i` of the KV cache. #}
{% macro cache_vector(i, d, array, capacity, function) %}
  {% if has_rows %}
    {% call from_array(array, d) %}{{ function }}_row(b, kv, t{{ i }}){% endcall %}
  {% elif in_vectors %}
    {% call from_array(array, d) %}(b * {{ geometry.kv_heads }} + kv) * {{ capacity }} + t{{ i }}{% endcall %}
  {% else %}
    {% call from_function(function, d) %}b, kv, t{{ i }}{% endcall %}
  {% endif %}
{% endmacro %}
{# The score of the invocation's query `i` and key `j`. #}
{% macro masked_score(i, j) %}
  {% set dot %}dot{{ i }}{{ j }}{% endset %}
  {% set bias_indices %}b, h, s{{ i }}, min(key_index{{ j }}, length - 1){% endset %}
          select({{ HIDDEN }}, {{ score(dot, geometry, has_bias, bias_indices) }}, visible{{ j }})
{%- endmacro %}
  {{ shared("query_tile", "vec4f", tile_vectors) }}
  {{ shared("key_tile", "vec4f", tile_vectors) }}
  {{ shared("weights", "vec4f", tile_vectors) }}
  {{ shared("factors", "f32", 32) }}
  let h = group % {{ geometry.heads }};
  let b = group / {{ geometry.heads }} % BATCH;
  // The workgroups with most keys start first.
  let first_query = (GROUPS - 1 - group) / ({{ geometry.heads }} * BATCH) * 32;
  let kv = h / {{ geometry.group }};
  let length = total(b);
  let past = length - num_new_tokens(b);
  let x = thread % 8;
  let y = thread / 8;
  var max_score = {{ FLOOR }};  // of query `thread`, in the first 32 invocations
  var weight_sum = 0.0f;
{% if has_sink %}
  max_score = sink(h);
  weight_sum = 1.0f;
{% endif %}
{% for chunk in chunks %}
  {% for i in range(4) %}
  var out{{ chunk.index }}_{{ i }} = {{ ZEROS }};
  {% endfor %}
{% endfor %}
{% if geometry.causal %}
  let end = as_uniform(thread, min(past + first_query + 32, length));
{% else %}
  let end = as_uniform(thread, length);
{% endif %}
  let begin = as_uniform(thread, {{ first_key(geometry, "min(past + first_query, length - 1)") }});
  for (var start = begin; start < end; start += 32) {
    // Queries times keys.
{% for i in range(4) %}
  {% for j in range(4) %}
    var dot{{ i }}{{ j }} = 0.0f;
    dot{{ i }}{{ j }} = 0.0f;
  {% endfor %}
    let s{{ i }} = min(first_query + y + {{ 8 * i }}, SEQUENCE - 1);
    let t{{ i }} = min(start + y + {{ 8 * i }}, length - 1);
{% endfor %}
    for (var base = 0; base < {{ geometry.head_size }}; base += 32) {
      let d = base + 4 * x;
{% for i in range(4) %}
      let query{{ i }} = {{ query_vector(i, "d") }};
      let key{{ i }} = {{ cache_vector(i, "d", array="keys", capacity="KEY_CAPACITY", function="key") }};
{% endfor %}
{% for i in range(4) %}
      query_tile[(y + {{ 8 * i }}) * 9 + x] = query{{ i }};
      key_tile[(y + {{ 8 * i }}) * 9 + x] = key{{ i }};
{% endfor %}
      workgroupBarrier();
{% for vector in range(chunk_vectors) %}
      {
  {% for i in range(4) %}
        let q{{ i }} = query_tile[(y + {{ 8 * i }}) * 9 + {{ vector }}];
        let k{{ i }} = key_tile[(x + {{ 8 * i }}) * 9 + {{ vector }}];
  {% endfor %}
  {% for i in range(4) %}
    {% for j in range(4) %}
        dot{{ i }}{{ j }} = fma(q{{ i }}.x, k{{ j }}.x, fma(q{{ i }}.y, k{{ j }}.y,
                fma(q{{ i }}.z, k{{ j }}.z, fma(q{{ i }}.w, k{{ j }}.w, dot{{ i }}{{ j }}))));
    {% endfor %}
  {% endfor %}
      }
{% endfor %}
      workgroupBarrier();
    }

    // The masked scores go to `weights`.
{% for i in range(4) %}
    {
      let position = min(past + s{{ i }}, length - 1);
  {% for j in range(4) %}
      let key_index{{ j }} = start + x + {{ 8 * j }};
      let visible{{ j }} = key_index{{ j }} >= {{ first_key(geometry, "position") }}
    {% if geometry.causal %}
          && key_index{{ j }} <= position;
    {% else %}
          && key_index{{ j }} < length;
    {% endif %}
  {% endfor %}
      weights[(y + {{ 8 * i }}) * 9 + x] = vec4f(
{{ masked_score(i, 0) }},
{{ masked_score(i, 1) }},
{{ masked_score(i, 2) }},
{{ masked_score(i, 3) }});
    }
{% endfor %}
    workgroupBarrier();

    // The online softmax, with one invocation for each query.
    if (thread < 32) {
      var new_max = max_score;
{% for vector in range(8) %}
      {
        let w = weights[thread * 9 + {{ vector }}];
        new_max = max(max(new_max, max(w.x, w.y)), max(w.z, w.w));
      }
{% endfor %}
      factors[thread] = exp(max_score - new_max);
      weight_sum *= exp(max_score - new_max);
      max_score = new_max;
{% for vector in range(8) %}
      {
        let w = weights[thread * 9 + {{ vector }}];
        let p = vec4f(exp(w.x - max_score), exp(w.y - max_score), exp(w.z - max_score), exp(w.w - max_score));
        weights[thread * 9 + {{ vector }}] = p;
        weight_sum += (p.x + p.y) + (p.z + p.w);
      }
{% endfor %}
    }

    // Weights times values. The values reuse the tiles of the keys and of the queries in turn.
{% for chunk in chunks %}
  {% set d %}4 * x + {{ chunk.first_channel }}{% endset %}
    {
  {% for i in range(4) %}
      {{ chunk.tile }}[(y + {{ 8 * i }}) * 9 + x] =
          {{ cache_vector(i, d, array="values", capacity="VALUE_CAPACITY", function="value") }};
  {% endfor %}
      workgroupBarrier();
  {% for i in range(4) %}
      out{{ chunk.index }}_{{ i }} = factors[y + {{ 8 * i }}] * out{{ chunk.index }}_{{ i }};
  {% endfor %}
      for (var pair = 0; pair < 8; pair += 2) {
  {% for step in range(2) %}
        {
    {% for i in range(4) %}
          let p{{ i }} = weights[(y + {{ 8 * i }}) * 9 + pair + {{ step }}];
          let v{{ i }} = {{ chunk.tile }}[(pair + {{ step + 8 * i }}) * 9 + x];
    {% endfor %}
    {% for i in range(4) %}
          out{{ chunk.index }}_{{ i }} += p{{ i }}.x * v0;
          out{{ chunk.index }}_{{ i }} += p{{ i }}.y * v1;
          out{{ chunk.index }}_{{ i }} += p{{ i }}.z * v2;
          out{{ chunk.index }}_{{ i }} += p{{ i }}.w * v3;
    {% endfor %}
        }
  {% endfor %}
      }
    }
{% endfor %}
    workgroupBarrier();
  }

  // Divide by the softmax denominator, and store.
  if (thread < 32) { factors[thread] = select(0.0f, 1.0f / weight_sum, weight_sum > 0.0f); }
  workgroupBarrier();
{% for i in range(4) %}
  if (first_query + y + {{ 8 * i }} < SEQUENCE) {
  {% for chunk in chunks %}
    {% for component in chunk.components %}
    if (4 * x < {{ component.limit }}) {
      put(b, first_query + y + {{ 8 * i }}, h, 4 * x + {{ component.offset }},
          out{{ chunk.index }}_{{ i }}.{{ component.name }} * factors[y + {{ 8 * i }}]);
    }
    {% endfor %}
  {% endfor %}
  }
{% endfor %}
