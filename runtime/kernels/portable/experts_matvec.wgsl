// A tile of a few rows of x times their expert's weight, summed in float32. See experts_macros.wgsl for the layout.
// A workgroup owns some columns of a tile. Each group of lanes owns two columns of the weight, and shares their chunks:
// the gate and the up of one result, or else two results. put(position, column, finish(expert, column, sums)) stores
// it.
{% import "portable/experts_macros.wgsl" as experts %}
{% set owned = 2 // layout.parts %}
{% macro total(slot) %}
{% for other in range(0, lanes, 4 if shuffles else 1) %}
{% if other %} + {% endif %}sums[({{ slot }}) * {{ threads }} + thread - lane + {{ other }}]
{%- endfor %}
{% endmacro %}
  {{ shared("sums", "f32", 2 * threads) }}
{{ experts.take_tile(layout, tile_rows, tile_columns) }}
  let lane = thread % {{ lanes }};
  let first_column = left + thread / {{ lanes }} * {{ owned }};
{% for slot in range(2) %}
  let column{{ slot }} = min(first_column + {{ slot % owned }}, {{ layout.columns - 1 }});
{% endfor %}
{% for row in range(tile_rows) %}
  let source{{ row }} = x_row(start + min({{ row }}, rows - 1));
  var sum{{ row }}_0 = 0.0f;
  var sum{{ row }}_1 = 0.0f;
{% endfor %}

  for (var base = lane; base < {{ layout.chunks }}; base += {{ lanes * unroll }}) {
    // All of an iteration's weights are requested before the first is used.
{% for load in range(unroll) %}
    let at{{ load }} = min(base + {{ load * lanes }}, {{ layout.chunks - 1 }});
{% for slot in range(2) %}
{{ experts.load_chunk(layout, "w%d_%d" % (load, slot), slot // owned, "column%d" % slot, "at%d" % load, cuda) -}}
{% endfor %}
{% endfor %}
{% for load in range(unroll) %}
{% for quad in range(layout.chunk_quads) %}
{% if layout.chunks % (lanes * unroll) and load %}
    if (base + {{ load * lanes }} < {{ layout.chunks }})
{% endif %}
    {
      let index = at{{ load }} * {{ layout.chunk_quads }} + {{ quad }};
      let factors0 = {{ experts.chunk_quad(layout, "w%d_0" % load, quad) }};
      let factors1 = {{ experts.chunk_quad(layout, "w%d_1" % load, quad) }};
{% for row in range(tile_rows) %}
      {% if row %}if ({{ row }} < rows) {% endif %}{
        let inputs = {{ experts.x_quad(layout, "source%d" % row, "index", cuda) }};
        sum{{ row }}_0 += dot(inputs, factors0);
        sum{{ row }}_1 += dot(inputs, factors1);
      }
{% endfor %}
    }
{% endfor %}
{% endfor %}
  }

  // Row by row, the lanes' sums meet in shared memory, and one lane finishes each result.
{% for row in range(tile_rows) %}
{% if row %}
  if (rows == {{ row }}) { return; }
  workgroupBarrier();
{% endif %}
{% for slot in range(2) %}
{% if shuffles %}
  sum{{ row }}_{{ slot }} += subgroupShuffleXor(sum{{ row }}_{{ slot }}, 1u);
  sum{{ row }}_{{ slot }} += subgroupShuffleXor(sum{{ row }}_{{ slot }}, 2u);
{% endif %}
  sums[{{ slot * threads }} + thread] = sum{{ row }}_{{ slot }};
{% endfor %}
  workgroupBarrier();
  if (lane < {{ owned }} && first_column + lane < {{ layout.columns }}) {
    put(start + {{ row }}, first_column + lane, finish(expert, first_column + lane
      {%- for part in range(layout.parts) %}, {{ total("lane + %d" % part) }}{% endfor %}));
  }
{% endfor %}
