// finish(batch * M + row, column, sum over k of left(batch, row, k) * right(batch, k, column)), summed in float32.
// A workgroup owns `height` x `width` results, and an invocation one or four squares of 4 x 4. With `splits`, a batch is
// a slice of K. A tile holds four rows in a vector, at places that vary with k to avoid bank conflicts. The next tile
// is loaded while this one is multiplied, by units of 4 rows x 4 of K.
{% from "portable/macros.wgsl" import quad %}
{% set squares, depth = (2, 16) if height == 128 else (1, 32) %}
{% set quads, across, down = depth // 4, width // 4, height // 4 %}
{% set left_units, units = down * quads, (down + across) * quads %}
{% set passes = (units + threads - 1) // threads %}
  {{ shared("tiles", "vec4f", depth * (down + across)) }}
  let wide = (N + {{ width - 1 }}) / {{ width }};
  let high = (M + {{ height - 1 }}) / {{ height }};
  let batch = group / (wide * high);
  let top = group % high * {{ height }};
  let side = group / high % wide * {{ width }};
  let share = (K + {{ depth * splits - 1 }}) / {{ depth * splits }} * {{ depth }};
  let begin = {{ "batch * share" if splits > 1 else "0" }};
  let end = min(begin + share, K);
  let x = thread % {{ across // squares }};
  let y = thread / {{ across // squares }};
{% for i in range(4 * squares) %}
  {% for j in range(squares) %}var sum{{ i }}_{{ j }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f); {% endfor %}

{% endfor %}
{% for p in range(passes) %}
  {% for r in range(4) %}var next{{ p }}_{{ r }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f); {% endfor %}

{% endfor %}
{% macro each_unit() %}
{% for p in range(passes) %}{% for name, low, high in (("left", 0, left_units), ("right", left_units, units)) if low < (p + 1) * threads and high > p * threads %}
    if (thread >= {{ low - p * threads }} && thread < {{ high - p * threads }}) {
      let four = (thread + {{ p * threads - low }}) / {{ quads }};
      let step = thread % {{ quads }};
{{ caller(p, name) }}
    }
{% endfor %}{% endfor %}
{% endmacro %}
{% macro moved(four, step, count) %}({{ four }} ^ ({{ step }} * {{ 8 // quads }} % {{ [count, 8] | min }})){% endmacro %}
  for (var start = begin - {{ depth }}; start < end; start += {{ depth }}) {
    if (start >= begin) {
{% call(p, name) each_unit() %}
{% for c in "xyzw" %}
      tiles[(4 * step + {{ loop.index0 }}) * {{ down + across }} + {{ moved("four", "step", down) if name == "left" else "%d + %s" % (down, moved("four", "step", across)) }}] = vec4f({% for r in range(4) %}next{{ p }}_{{ r }}.{{ c }}{{ "" if loop.last else ", " }}{% endfor %});
{% endfor %}
{% endcall %}
    }
    workgroupBarrier();
    if (start + {{ depth }} < end) {
{% call(p, name) each_unit() %}
      let k = start + {{ depth }} + 4 * step;
{% for r in range(4) %}
      let at{{ r }} = {{ "min(top + 4 * four + %d, M - 1)" % r if name == "left" else "min(side + 4 * four + %d, N - 1)" % r }};
{% if name ~ "_rows" in in_vectors %}
      next{{ p }}_{{ r }} = select(vec4f(0.0f, 0.0f, 0.0f, 0.0f), {{ quad(name ~ "_rows", "((at%d + %d) * K + min(k, K - 4)) / 4" % (r, shift if name == "right" else 0), cuda) }}, k < K);
{% else %}
      next{{ p }}_{{ r }} = vec4f({% for c in range(4) %}select(0.0f, {{ name }}(batch, {{ "at%d, min(k + %d, K - 1)" % (r, c) if name == "left" else "min(k + %d, K - 1), at%d" % (c, r) }}), k + {{ c }} < K){{ "" if loop.last else ", " }}{% endfor %});
{% endif %}
{% endfor %}
{% endcall %}
    }
    if (start >= begin && top + 4 * y < M) {
      for (var step = 0; step < {{ quads }}; step++) {
{% for k in range(4) %}
        {
{% for j in range(squares) %}
          let a{{ j }} = tiles[(4 * step + {{ k }}) * {{ down + across }} + {{ moved("y", "step", down) }} + {{ 16 * j }}];
          let b{{ j }} = tiles[(4 * step + {{ k }}) * {{ down + across }} + {{ moved("x", "step", across) }} + {{ down + 16 * j }}];
{% endfor %}
{% for i in range(4 * squares) %}
          {% for j in range(squares) %}sum{{ i }}_{{ j }} += a{{ i // 4 }}.{{ "xyzw"[i % 4] }} * b{{ j }}; {% endfor %}

{% endfor %}
        }
{% endfor %}
      }
    }
    workgroupBarrier();
  }
{% for i in range(4 * squares) %}
  if (top + 4 * y + {{ i // 4 * 64 + i % 4 }} < M) {
{% for j in range(4 * squares) %}
    if (side + 4 * x + {{ j // 4 * 64 + j % 4 }} < N) { finish(batch * M + top + 4 * y + {{ i // 4 * 64 + i % 4 }}, side + 4 * x + {{ j // 4 * 64 + j % 4 }}, sum{{ i }}_{{ j // 4 }}.{{ "xyzw"[j % 4] }}); }
{% endfor %}
  }
{% endfor %}
