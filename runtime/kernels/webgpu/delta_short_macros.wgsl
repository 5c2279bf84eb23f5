{# Moves a chunk's queries and then its keys into `tiles`, as rows of `row_vectors` vectors that are `pitch` apart.
   In each of `passes` an invocation takes one vector of each. Channels past the head's end are zeros.
   With `in_arrays` they are loaded as they lie in memory, and converted only as they are stored; `in_words` says
   that they lie there as pairs of float16. #}

{% macro four_channels(function, token, vector, geometry, in_arrays) -%}
{% if in_arrays %}
  {% set vectors = geometry.key_size // 4 %}
  {{ function }}_vectors[({{ token }} * {{ geometry.key_heads }} + h / {{ geometry.group }}) * {{ vectors }}
      + min({{ vector }}, {{ vectors - 1 }})]
{%- else %}
  vec4f(
  {% for c in range(4) %}
    {% set d = "%s * 4 + %d" % (vector, c) %}
      select(0.0f, {{ function }}({{ token }}, h / {{ geometry.group }}, min({{ d }}, {{ geometry.key_size - 1 }})),
             {{ d }} < {{ geometry.key_size }}){{ "," if c < 3 else ")" }}
  {% endfor %}
{% endif %}
{%- endmacro %}

{% macro own_vector(offset, row_vectors) %}i32(u32(thread + {{ offset }}) % {{ row_vectors }}u){% endmacro %}

{# `declare` is `let`, `var`, or nothing to assign. A token past the `end` repeats the last. #}
{% macro load_tiles(declare, start, geometry, row_vectors, passes, in_arrays) %}
{% for offset in passes %}
{% set token = "min(%s + i32(u32(thread + %d) / %du), end - 1)" % (start, offset, row_vectors) %}
{% set vector = own_vector(offset, row_vectors) %}
  {{ declare }} query{{ offset }} = {{ four_channels("query", token, vector, geometry, in_arrays) }};
  {{ declare }} key{{ offset }} = {{ four_channels("key", token, vector, geometry, in_arrays) }};
{% endfor %}
{% endmacro %}

{% macro converted(name, in_words) -%}
  vec4f({% if in_words %}unpack2x16float({{ name }}.x), unpack2x16float({{ name }}.y){% else %}{{ name }}{% endif %})
{%- endmacro %}

{% macro store_tiles(chunk, geometry, row_vectors, pitch, passes, in_words) %}
{% for offset in passes %}
  if (thread < {{ chunk * row_vectors - offset }}) {
    let at = thread + {{ offset }} + (thread + {{ offset }}) / {{ row_vectors }} * {{ pitch - row_vectors }};
    let is_within = 4 * {{ own_vector(offset, row_vectors) }} < {{ geometry.key_size }};
    tiles[at] = select(vec4f(), {{ converted("query%d" % offset, in_words) }}, is_within);
    tiles[at + {{ chunk * pitch }}] = select(vec4f(), {{ converted("key%d" % offset, in_words) }}, is_within);
  }
{% endfor %}
{% endmacro %}
