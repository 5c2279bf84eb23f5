{# What the portable matmuls of experts share. Their `weight` is a bank, laid out as [part, expert, column, k]. They go
   along k in quads, which are vectors of four. #}
{% from "portable/macros.wgsl" import quad %}

{# Defines the workgroup's `expert` within the bank, and its `rows` from position `start` on. It leaves if it has none.
   Neighboring workgroups take the same rows and different columns. #}
{% macro take_tile(layout, tile_rows, tile_columns) %}
{% set across = (layout.columns + tile_columns - 1) // tile_columns %}
  let tile = group / {{ across }};
  let left = group % {{ across }} * {{ tile_columns }};
  let expert = tile_expert(tile) - {{ layout.first_expert }};
  let skipped = (tile - first_tile(tile)) * {{ tile_rows }};
  let start = first_position(tile) + skipped;
  let is_in_bank = expert >= 0 && expert < {{ layout.experts }};
  let rows = as_uniform(thread, select(0, min(run_length(tile) - skipped, {{ tile_rows }}), is_in_bank));
  if (rows <= 0) { return; }
{% endmacro %}

{% macro four_calls(function, first_arguments, index) -%}
  vec4f(
  {%- for i in range(4) -%}
    {{ function }}({{ first_arguments }}, 4 * ({{ index }}) + {{ i }}){{ ", " if i < 3 }}
  {%- endfor -%}
  )
{%- endmacro %}

{% macro x_quad(layout, row, index, cuda) -%}
  {% if layout.x_in_vectors -%}
    {{ quad("x", "%s * %d + %s" % (row, layout.quads, index), cuda) }}
  {%- else -%}
    {{ four_calls("x", row, index) }}
  {%- endif %}
{%- endmacro %}

{# Loads chunk `index` of a column into variables that start with `name`. A chunk is a quad, or a word of levels. #}
{% macro load_chunk(layout, name, part, column, index, cuda) %}
{% set offset = "((%d + expert) * %d + %s) * %d + %s"
                % (part * layout.experts, layout.columns, column, layout.chunks, index) %}
{% if layout.level_bits %}
    let {{ name }} = u32(weight[{{ offset }}]);
    let {{ name }}_scale = scale{{ part }}(expert, {{ column }}, ({{ index }}) * {{ 4 * layout.chunk_quads }});
    let {{ name }}_zero = zero_point{{ part }}(expert, {{ column }}, ({{ index }}) * {{ 4 * layout.chunk_quads }});
{% elif layout.weight_in_vectors %}
    let {{ name }} = {{ quad("weight", offset, cuda) }};
{% else %}
    let {{ name }} = {{ four_calls("weight%d" % part, "expert, " ~ column, index) }};
{% endif %}
{% endmacro %}

{# Quad `index` of a chunk that has been loaded. #}
{% macro chunk_quad(layout, name, index) -%}
  {% if layout.level_bits -%}
    {{ name }}_scale * vec4f(
    {% for i in range(4) %}
        f32(({{ name }} >> u32((4 * ({{ index }}) + {{ i }}) * {{ layout.level_bits }})) & {{ layout.level_mask }}u)
          - {{ name }}_zero{{ "," if i < 3 else ")" }}
    {% endfor %}
  {%- else -%}
    {{ name }}
  {%- endif %}
{%- endmacro %}
