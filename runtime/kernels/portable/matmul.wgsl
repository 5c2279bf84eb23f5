// epilogue(batch * M + row, column, sum over k of left(batch, row, k) * right(batch, k, column)), summed in float32.
// A workgroup owns a tile of results. With splits, a batch is a slice of K. 32 invocations share a block of the tile,
// in which each owns every fourth row and every eighth column. Shared memory holds vectors of four along K, as
// [step along K, the left's rows and then the right's columns], with neighbouring rows swapped against bank conflicts.
// The next vectors are loaded while these are multiplied, and are converted or dequantized only as they are stored.
// With two stages, they are stored into one while slower invocations still read the other.
{% from "portable/macros.wgsl" import quad %}
{% set ZEROS = "vec4f(0.0f, 0.0f, 0.0f, 0.0f)" %}
{# Starts the invocation's loads of the vectors from `start` on. Rows and K past their ends repeat the last. #}
{% macro load_vectors(start, declare) %}
    let k_of_{{ start }} = {{ start }} + 4 * own_step;
    let vector_of_{{ start }} = min({{ start }} / 4 + own_step, K / 4 - 1);
{% for load in loads %}
{% set k = "k_of_" ~ start %}
{% set line = "line_" ~ load.name %}
{% set vector = "vector_of_" ~ start %}
{% set line_start = "(%s + %d) * (K / %d)" % (line, load.first_row, load.per_item) %}
{% set index = "u32(%s) + u32(%s) / %du" % (line_start, vector, load.per_item // 4) %}
{% if load.level_bits %}
    {{ declare }}{{ load.name }} = u32({{ load.array }}[{{ index }}]);
    {{ declare }}{{ load.name }}_scale = scale({{ line }}, 4 * {{ vector }});
    {{ declare }}{{ load.name }}_zero = zero_point({{ line }}, 4 * {{ vector }});
{% elif load.array and cuda %}
    {{ declare }}{{ load.name }} = {{ quad(load.array, index, cuda) }};
{% elif load.array %}
    {{ declare }}{{ load.name }} = {{ load.array }}[{{ index }}];
{% else %}
{% for i in range(4) %}
{% if load.is_left %}
    {{ declare }}{{ load.name }}_{{ i }} = left(batch, {{ line }}, min({{ k }} + {{ i }}, K - 1));
{% else %}
    {{ declare }}{{ load.name }}_{{ i }} = right(batch, min({{ k }} + {{ i }}, K - 1), {{ line }});
{% endif %}
{% endfor %}
{% endif %}
{% endfor %}
{% endmacro %}
{% macro is_within(k) %}K % {{ depth }} == 0 || {{ k }} < K{% endmacro %}
{# A loaded vector in float32, with zeros where K has ended. #}
{% macro converted(load) %}
{% if load.level_bits %}
      select({{ ZEROS }}, {{ load.name }}_scale * vec4f(
{% for i in range(4) %}
{% set shift = "u32(4 * own_step %% %d + %d) * %du" % (load.per_item, i, load.level_bits) %}
        f32(({{ load.name }} >> ({{ shift }})) & {{ 2 ** load.level_bits - 1 }}u)
          - {{ load.name }}_zero{% if not loop.last %},{% endif +%}
{% endfor %}
      ), {{ is_within("k") }})
{%- elif load.array %}
      select({{ ZEROS }}, {{ load.name if cuda else "vec4f(%s)" % load.name }}, {{ is_within("k") }})
{%- else %}
      vec4f(
{% for i in range(4) %}
        select(0.0f, {{ load.name }}_{{ i }}, {{ is_within("k + %d" % i) }}){% if not loop.last %},{% endif +%}
{% endfor %}
      )
{%- endif %}
{% endmacro %}
{% macro add_product(i, j, c) %}
        sum{{ i }}_{{ j }} = fma(a{{ i }}.{{ c }}, b{{ j }}.{{ c }}, sum{{ i }}_{{ j }});
{%- endmacro %}
{# Down one column and up the next, so that each product shares an operand with the one before. #}
{% macro multiply(step) %}
      {
        let left_at = stage + {{ step }} * {{ lines }} + block_row + (y ^ ({{ step }} % 4));
        let right_at = stage + {{ step }} * {{ lines }} + {{ tile.height }} + block_column + (x ^ ({{ step }} % 4));
{% for i in range(tile.side) %}
        let a{{ i }} = tiles[left_at + {{ 4 * i }}];
{% endfor %}
{% for j in range(0, tile.side, 2) %}
        let b{{ j }} = tiles[right_at + {{ 8 * j }}];
        let b{{ j + 1 }} = tiles[right_at + {{ 8 * j + 8 }}];
{% for c in "xyzw" %}
{% for i in range(tile.side) %}
{{ add_product(i, j, c) }}
{% endfor %}
{% for i in range(tile.side) | reverse %}
{{ add_product(i, j + 1, c) }}
{% endfor %}
{% endfor %}
{% endfor %}
      }
{% endmacro %}
  {{ shared("tiles", "vec4f", stages * steps * lines) }}
  // The results are `wide` x `high` tiles.
  let wide = (N + {{ tile.width - 1 }}) / {{ tile.width }};
  let high = (M + {{ tile.height - 1 }}) / {{ tile.height }};
  let batch = group / (wide * high);
  let first_row = group % high * {{ tile.height }};
  let first_column = group / high % wide * {{ tile.width }};
  let slice_size = (K + {{ depth * splits - 1 }}) / {{ depth * splits }} * {{ depth }};
  let begin = {% if splits > 1 %}batch * slice_size{% else %}0{% endif %};
  let end = min(begin + slice_size, K);
  let block_row = thread / {{ 32 * blocks_across }} * {{ 4 * tile.side }};
  let block_column = thread / 32 % {{ blocks_across }} * {{ 8 * tile.side }};
  // Neighbours read the same vectors in pairs, which shared memory serves faster.
  let x = thread / 2 % 8;
  let y = thread % 2 + thread / 16 % 2 * 2;
{% for i in range(tile.side) %}
{% for j in range(tile.side) %}
  var sum{{ i }}_{{ j }} = 0.0f;
{% endfor %}
{% endfor %}

  // What the invocation loads: one step of several lines, which are rows of the left or columns of the right.
  let own_step = thread % {{ steps }};
  let own_line = thread / {{ steps }};
  let own_place = own_step * {{ lines }} + (own_line ^ (own_step % 4));
{% for load in loads %}
{% if load.is_left %}
  let line_{{ load.name }} = min(first_row + own_line + {{ load.first_line }}, M - 1);
{% else %}
  let line_{{ load.name }} = min(first_column + own_line + {{ load.first_line - tile.height }}, N - 1);
{% endif %}
{% endfor %}
{{ load_vectors("begin", "var ") }}
  for (var start = begin; start < end; start += {{ depth }}) {
    let k = start + 4 * own_step;
    let stage = {% if stages > 1 %}start / {{ depth }} % 2 * {{ steps * lines }}{% else %}0{% endif %};
{% for load in loads %}
    tiles[stage + own_place + {{ load.first_line }}] =
{{ converted(load) }};
{% endfor %}
    workgroupBarrier();
    let following = start + {{ depth }};
    // Each branch has the loads, or else a compiler moves them behind the products.
    if (first_row + block_row >= M) {
{{ load_vectors("following", "") }}
    } else {
{{ load_vectors("following", "") }}
{% if is_unrolled %}
{% for step in range(steps) %}
{{ multiply(step) }}
{% endfor %}
{% else %}
      for (var step = 0; step < {{ steps }}; step++)
{{ multiply("step") }}
{% endif %}
    }
{% if stages == 1 %}
    workgroupBarrier();
{% endif %}
  }

{% for i in range(tile.side) %}
  if (first_row + block_row + y + {{ 4 * i }} < M) {
    let row = batch * M + first_row + block_row + y + {{ 4 * i }};
    let column = first_column + block_column + x;
{% for j in range(tile.side) %}
    if (column + {{ 8 * j }} < N) { epilogue(row, column + {{ 8 * j }}, sum{{ i }}_{{ j }}); }
{% endfor %}
  }
{% endfor %}
