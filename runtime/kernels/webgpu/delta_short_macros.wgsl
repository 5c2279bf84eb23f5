{# Moves a chunk's queries and keys into workgroup memory, as rows of `row_vectors` vectors that are `pitch` apart.
   In each of `passes` an invocation takes one vector of each. Channels past the head's end are zeros. #}

{% macro four_channels(function, token, vector, geometry) -%}
  vec4f(
  {% for c in range(4) %}
    {% set d = "%s * 4 + %d" % (vector, c) %}
      select(0.0f, {{ function }}({{ token }}, h / {{ geometry.group }}, min({{ d }}, {{ geometry.key_size - 1 }})),
             {{ d }} < {{ geometry.key_size }}){{ "," if c < 3 else ")" }}
  {% endfor %}
{%- endmacro %}

{# `declare` is `let`, `var`, or nothing to assign. A token past the `end` repeats the last. #}
{% macro load_tiles(declare, start, geometry, row_vectors, passes) %}
{% for offset in passes %}
{% set token = "min(%s + (thread + %d) / %d, end - 1)" % (start, offset, row_vectors) %}
{% set vector = "i32(u32(thread + %d) %% %du)" % (offset, row_vectors) %}
  {{ declare }} query{{ offset }} = {{ four_channels("query", token, vector, geometry) }};
  {{ declare }} key{{ offset }} = {{ four_channels("key", token, vector, geometry) }};
{% endfor %}
{% endmacro %}

{% macro store_tiles(chunk, row_vectors, pitch, passes) %}
{% for offset in passes %}
  if (thread < {{ chunk * row_vectors - offset }}) {
    let at = thread + {{ offset }} + (thread + {{ offset }}) / {{ row_vectors }} * {{ pitch - row_vectors }};
    queries[at] = query{{ offset }};
    keys[at] = key{{ offset }};
  }
{% endfor %}
{% endmacro %}
