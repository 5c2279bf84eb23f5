// A few rows x[M, k] times weight[n, k], summed in float32, with an RMS norm of x when there is a gain.
// A workgroup is groups of lanes. A group owns a few rows and a few columns of every part, and its lanes share k in
// chunks. A chunk is an element, a vector of four, or 16 bytes: of float16, or of levels that share a scale and a
// zero point.
{% from "portable/macros.wgsl" import quad %}
{% macro weight_index(slot, load) %}column{{ slot }} * {{ chunks }} + at{{ load.index }}{% endmacro %}
{% macro k_index(load, vector) %}at{{ load.index }} * {{ chunk_vectors }} + {{ vector }}{% endmacro %}
{% macro x_index(row, index) %}min(first_row + {{ row }}, M - 1) * {{ row_vectors }} + {{ index }}{% endmacro %}
{# Loads a chunk of the column in `slot`. Packed levels are loaded one chunk at a time. #}
{% macro load_weights(slot, load) %}
{% if level_bits %}
{% if cuda %}
    let words{{ slot }} = ((const int4*)weight)[{{ weight_index(slot, load) }}];
{% else %}
    let words{{ slot }} = weight[{{ weight_index(slot, load) }}];
{% endif %}
    let scale{{ slot }} = scale(column{{ slot }}, at0 * {{ chunk_size }});
    let zero{{ slot }} = zero_point(column{{ slot }}, at0 * {{ chunk_size }});
{%- elif in_words %}
    let words{{ load.index }}_{{ slot }} = weight[{{ weight_index(slot, load) }}];
{%- elif in_vectors %}
    let w{{ load.index }}_{{ slot }} = {{ quad("weight", weight_index(slot, load), cuda) }};
{%- else %}
    let w{{ load.index }}_{{ slot }} = weight(column{{ slot }}, at{{ load.index }});
{%- endif %}
{% endmacro %}
{% macro unpack_levels(slot, levels) %}
      let w0_{{ slot }} = vec4f(
{% for level in levels %}
        f32((u32(words{{ slot }}.{{ level.word }}) >> {{ level.shift }}u) & {{ level_mask }}u) - zero{{ slot }}
        {%- if not loop.last %},{% endif +%}
{% endfor %}
      );
{%- endmacro %}
{% macro unpack_halves(slot, load, vector) %}
{% set words = "words%d_%d" % (load.index, slot) %}
      let w{{ load.index }}_{{ slot }} =
        vec4f(unpack2x16float({{ words }}.{{ "xz"[vector] }}), unpack2x16float({{ words }}.{{ "yw"[vector] }}));
{%- endmacro %}
{# Multiplies vector `index` of one row, or an element, with every owned column. #}
{% macro accumulate(row, load, index) %}
{% if in_vectors %}
      let x{{ row }} = {{ quad("x", x_index(row, index), cuda) }};
{% else %}
      let x{{ row }} = x(min(first_row + {{ row }}, M - 1), at{{ load.index }});
{% endif %}
{% if has_norm %}
      let y{{ row }} = x{{ row }} * {{ quad("gain", index, cuda) }};
{% else %}
      let y{{ row }} = x{{ row }};
{% endif %}
{% for column in owned_columns %}
{% if level_bits %}
      sum{{ row }}_{{ column.slot }} += dot(y{{ row }}, w0_{{ column.slot }}) * scale{{ column.slot }};
{% elif in_vectors %}
      sum{{ row }}_{{ column.slot }} += dot(y{{ row }}, w{{ load.index }}_{{ column.slot }});
{% else %}
      sum{{ row }}_{{ column.slot }} += y{{ row }} * w{{ load.index }}_{{ column.slot }};
{% endif %}
{% endfor %}
{% if has_norm %}
      sum{{ row }}_{{ squares_slot }} += dot(x{{ row }}, x{{ row }});
{% endif %}
{% endmacro %}
{% macro part_slot(part) %}lane * {{ num_parts }} + {{ part }}{% endmacro %}
{# The sum of a slot over the group's lanes. #}
{% macro total(slot) %}
{% for other in summed_lanes %}
{% if other %} + {% endif %}sums[({{ slot }}) * {{ threads }} + thread - lane + {{ other }}]
{%- endfor %}
{% endmacro %}
  {{ shared("sums", "f32", shared_sums) }}
  let lane = thread % {{ lanes }};
  let first_row = group % {{ row_blocks }} * {{ max_rows }};
{% if row_blocks > 1 %}
  if (first_row >= M) { return; }
{% endif %}
  let first_column = (group / {{ row_blocks }} * {{ lane_groups }} + thread / {{ lanes }}) * {{ thread_columns }};
{% for column in owned_columns %}
  let column{{ column.slot }} = min(first_column + {{ column.offset }}, {{ columns - 1 }}) + {{ column.part_offset }};
{% endfor %}
{% for row in range(max_rows) %}
{% for _ in slot_starts %}
  var sum{{ row }}_{{ loop.index0 }} = 0.0f;
{% endfor %}
{% endfor %}

  for (var base = lane; base < {{ chunks }}; base += {{ iteration_chunks }}) {
    // All of an iteration's weights are requested before the first is used.
{% for load in chunk_loads %}
    let at{{ load.index }} = min(base + {{ load.offset }}, {{ chunks - 1 }});
{% for column in owned_columns %}
{{ load_weights(column.slot, load) }}
{% endfor %}
{% endfor %}
{% for load in chunk_loads %}
{% for vector in range(chunk_vectors) %}
{% if load.may_overrun %}
    if (base + {{ load.offset }} < {{ chunks }})
{% endif %}
    {
{% if level_bits %}
{% for column in owned_columns %}
{{ unpack_levels(column.slot, packed_levels[vector]) }}
{% endfor %}
{% elif in_words %}
{% for column in owned_columns %}
{{ unpack_halves(column.slot, load, vector) }}
{% endfor %}
{% endif %}
{% for row in range(max_rows) %}
{{ accumulate(row, load, k_index(load, vector)) -}}
{% endfor %}
    }
{% endfor %}
{% endfor %}
  }

  // Row by row, the lanes' sums meet in shared memory, and one lane for each column calls the epilogue.
{% for row in range(max_rows) %}
{% for slot_start in slot_starts %}
{% if shuffles %}
  sum{{ row }}_{{ loop.index0 }} += subgroupShuffleXor(sum{{ row }}_{{ loop.index0 }}, 1u);
  sum{{ row }}_{{ loop.index0 }} += subgroupShuffleXor(sum{{ row }}_{{ loop.index0 }}, 2u);
{% endif %}
  sums[{{ slot_start }} + thread] = sum{{ row }}_{{ loop.index0 }};
{% endfor %}
  workgroupBarrier();
  if (lane < {{ thread_columns }} && first_column + lane < {{ columns }} && first_row + {{ row }} < M) {
{% if has_norm %}
    let factor = 1.0f / sqrt(({{ total(squares_slot) }}) / {{ k | f32 }} + {{ epsilon | f32 }});
{% else %}
    let factor = 1.0f;
{% endif %}
    epilogue(first_row + {{ row }}, first_column + lane
      {%- for part in range(num_parts) %}, ({{ total(part_slot(part)) }}) * factor{% endfor %});
  }
{% if not loop.last %}
  workgroupBarrier();
{% endif %}
{% endfor %}
