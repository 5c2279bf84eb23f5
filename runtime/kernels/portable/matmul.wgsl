// epilogue(batch * M + row, column, sum over k of left(batch, row, k) * right(batch, k, column)), summed in float32.
// A workgroup owns a tile of results, and an invocation one or four squares of 4 x 4. With splits, a batch is a slice
// of K. Shared memory holds four rows in a vector, at places that vary with k to avoid bank conflicts. The operands'
// next tiles are loaded into registers while these are multiplied, in units of 4 rows x 4 of K.
{% from "portable/macros.wgsl" import quad %}
{# The place of an operand's vector among those of one k. #}
{% macro swizzled(vector, period) %}({{ vector }} ^ (step * {{ swizzle_stride }} % {{ period }})){% endmacro %}
{# Runs its body in the threads of a load. A thread's unit is rows 4 * four onward, at 4 * step of the tile's K. #}
{% macro with_unit(load) %}
      if (thread >= {{ load.first_thread }} && thread < {{ load.end_thread }}) {
        let four = (thread + {{ load.thread_to_unit }}) / {{ depth_vectors }};
        let step = thread % {{ depth_vectors }};
{{ caller() }}
      }
{% endmacro %}
{% macro vector_index(load, row) %}((at{{ row }} + {{ load.first_row }}) * K + min(k, K - 4)) / 4{% endmacro %}
  {{ shared("tiles", "vec4f", shared_vectors) }}
  // The results are `wide` x `high` tiles.
  let wide = (N + {{ tile.width - 1 }}) / {{ tile.width }};
  let high = (M + {{ tile.height - 1 }}) / {{ tile.height }};
  let batch = group / (wide * high);
  let first_row = group % high * {{ tile.height }};
  let first_column = group / high % wide * {{ tile.width }};
  let slice_size = (K + {{ depth_of_all_splits - 1 }}) / {{ depth_of_all_splits }} * {{ depth }};
{% if is_split %}
  let begin = batch * slice_size;
{% else %}
  let begin = 0;
{% endif %}
  let end = min(begin + slice_size, K);
  let x = thread % {{ threads_across }};
  let y = thread / {{ threads_across }};
{% for row in lines %}
{% for square in squares %}
  var sum{{ row.index }}_{{ square.index }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
{% endfor %}
{% endfor %}
{% for pass_index in range(passes) %}
{% for row in range(4) %}
  var next{{ pass_index }}_{{ row }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
{% endfor %}
{% endfor %}

  // The first iteration only loads.
  for (var start = begin - {{ depth }}; start < end; start += {{ depth }}) {
    // Transpose the loaded units into shared memory.
    if (start >= begin) {
{% for load in loads %}
{% call with_unit(load) %}
{% for component in "xyzw" %}
{% if load.is_left %}
        tiles[(4 * step + {{ loop.index0 }}) * {{ vectors_per_k }}
              + {{ swizzled("four", left_swizzle_period) }}] =
{% else %}
        tiles[(4 * step + {{ loop.index0 }}) * {{ vectors_per_k }}
              + {{ left_vectors }} + {{ swizzled("four", right_swizzle_period) }}] =
{% endif %}
          vec4f(next{{ load.pass_index }}_0.{{ component }}, next{{ load.pass_index }}_1.{{ component }},
                next{{ load.pass_index }}_2.{{ component }}, next{{ load.pass_index }}_3.{{ component }});
{% endfor %}
{% endcall %}
{% endfor %}
    }
    workgroupBarrier();

    // Load the next units. Rows past the end repeat the last, and K past the end is zero.
    if (start + {{ depth }} < end) {
{% for load in loads %}
{% call with_unit(load) %}
        let k = start + {{ depth }} + 4 * step;
{% for row in range(4) %}
{% if load.is_left %}
        let at{{ row }} = min(first_row + 4 * four + {{ row }}, M - 1);
{% else %}
        let at{{ row }} = min(first_column + 4 * four + {{ row }}, N - 1);
{% endif %}
{% if load.array %}
        next{{ load.pass_index }}_{{ row }} =
          select(vec4f(0.0f, 0.0f, 0.0f, 0.0f), {{ quad(load.array, vector_index(load, row), cuda) }}, k < K);
{% else %}
        next{{ load.pass_index }}_{{ row }} = vec4f(
{% for i in range(4) %}
{% if load.is_left %}
          select(0.0f, left(batch, at{{ row }}, min(k + {{ i }}, K - 1)),
{% else %}
          select(0.0f, right(batch, min(k + {{ i }}, K - 1), at{{ row }}),
{% endif %}
                 k + {{ i }} < K){% if not loop.last %},{% endif +%}
{% endfor %}
        );
{% endif %}
{% endfor %}
{% endcall %}
{% endfor %}
    }

    // Multiply what is in shared memory.
    if (start >= begin && first_row + 4 * y < M) {
      for (var step = 0; step < {{ depth_vectors }}; step++) {
{% for k in range(4) %}
        {
{% for square in squares %}
          let a{{ square.index }} = tiles[(4 * step + {{ k }}) * {{ vectors_per_k }}
            + {{ swizzled("y", left_swizzle_period) }} + {{ square.left_offset }}];
          let b{{ square.index }} = tiles[(4 * step + {{ k }}) * {{ vectors_per_k }}
            + {{ swizzled("x", right_swizzle_period) }} + {{ square.right_offset }}];
{% endfor %}
{% for row in lines %}
{% for square in squares %}
          sum{{ row.index }}_{{ square.index }} += a{{ row.square }}.{{ row.component }} * b{{ square.index }};
{% endfor %}
{% endfor %}
        }
{% endfor %}
      }
    }
    workgroupBarrier();
  }

{% for row in lines %}
  if (first_row + 4 * y + {{ row.offset }} < M) {
{% for column in lines %}
    if (first_column + 4 * x + {{ column.offset }} < N) {
      epilogue(batch * M + first_row + 4 * y + {{ row.offset }}, first_column + 4 * x + {{ column.offset }},
               sum{{ row.index }}_{{ column.square }}.{{ column.component }});
    }
{% endfor %}
  }
{% endfor %}
