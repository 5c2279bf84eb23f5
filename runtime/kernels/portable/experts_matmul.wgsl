// A tile of 32 rows of x times their expert's weight, summed in float32. See experts_macros.wgsl for the layout.
// A workgroup owns 64 columns of the weight: the gates and the ups of 32 results, or else 64 results. It takes 8 quads
// of each row and column at a time through shared memory. An invocation sums 4 rows times 4 columns, which are 16
// apart.
// put(position, column, finish(expert, column, sums)) stores a result.
{% import "portable/experts_macros.wgsl" as experts %}
{% set owned = 4 // layout.parts %}
  {{ shared("x_tile", "vec4f", 32 * 9) }}
  {{ shared("weight_tile", "vec4f", 64 * 9) }}
{{ experts.take_tile(layout, 32, tile_columns) }}
  // What an invocation loads: one quad of every 16th row and column.
  let line = thread / 8;
  let own_quad = thread % 8;
{% for i in range(2) %}
  let source{{ i }} = x_row(start + min(line + {{ 16 * i }}, rows - 1));
{% endfor %}
{% for j in range(owned) %}
  let column{{ j }} = min(left + line + {{ 16 * j }}, {{ layout.columns - 1 }});
{% endfor %}
  // What it sums.
  let first_row = thread / 16 * 4;
  let first_column = thread % 16;
{% for i in range(4) %}
{% for j in range(4) %}
  var sum{{ i }}_{{ j }} = 0.0f;
{% endfor %}
{% endfor %}

  for (var base = 0; base < {{ layout.quads }}; base += 8) {
    let index = min(base + own_quad, {{ layout.quads - 1 }});
{% for j in range(4) %}
{{ experts.load_chunk(layout, "chunk%d" % j, j // owned, "column%d" % (j % owned), "index / %d" % layout.chunk_quads,
                      cuda) -}}
{% endfor %}
{% for i in range(2) %}
    let inputs{{ i }} = {{ experts.x_quad(layout, "source%d" % i, "index", cuda) }};
{% endfor %}
    workgroupBarrier();
{% for i in range(2) %}
    x_tile[(line + {{ 16 * i }}) * 9 + own_quad] = inputs{{ i }};
{% endfor %}
{% for j in range(4) %}
    weight_tile[(line + {{ 16 * j }}) * 9 + own_quad] =
      {{ experts.chunk_quad(layout, "chunk%d" % j, "index %% %d" % layout.chunk_quads) }};
{% endfor %}
    workgroupBarrier();
    let steps = select(0, min({{ layout.quads }} - base, 8), first_row < rows);
    for (var step = 0; step < steps; step++) {
{% for j in range(4) %}
      let factors{{ j }} = weight_tile[(first_column + {{ 16 * j }}) * 9 + step];
{% endfor %}
{% for i in range(4) %}
      let row{{ i }} = x_tile[(first_row + {{ i }}) * 9 + step];
{% for j in range(4) %}
      sum{{ i }}_{{ j }} += dot(row{{ i }}, factors{{ j }});
{% endfor %}
{% endfor %}
    }
  }

{% for j in range(owned) %}
  let result{{ j }} = left + first_column + {{ 16 * j }};
{% for i in range(4) %}
  if (first_row + {{ i }} < rows && result{{ j }} < {{ layout.columns }}) {
    put(start + first_row + {{ i }}, result{{ j }}, finish(expert, result{{ j }}
      {%- for part in range(layout.parts) %}, sum{{ i }}_{{ j + part * owned }}{% endfor %}));
  }
{% endfor %}
{% endfor %}
