// A few rows x[M, k] times weight[n, k], summed in float32, with an RMS norm of x when there is a gain.
// `lanes` invocations own `each` columns of every part, and one takes `step` of k at a time: an element, a vector, or 16
// bytes of levels that share scale(column, k) and zero(column, k).
{% from "portable/macros.wgsl" import quad %}
{% set owned = each * parts | length %}{% set slots = owned + (epsilon is not none) %}{% set chunks = k // step %}
{% set stored = lanes // 4 if shuffles else lanes %}
  {{ shared("sums", "f32", threads * slots) }}
  let lane = thread % {{ lanes }};
  let first = (group * {{ threads // lanes }} + thread / {{ lanes }}) * {{ each }};
{% for c in range(owned) %}
  let column{{ c }} = min(first + {{ c // parts | length }}, {{ columns - 1 }}) + {{ parts[c % parts | length] }};
{% endfor %}
{% for m in range(max_rows) %}
  {% for slot in range(slots) %}var sum{{ m }}_{{ slot }} = 0.0f; {% endfor %}

{% endfor %}
  for (var base = lane; base < {{ chunks }}; base += {{ lanes * unroll }}) {
{% for u in range(unroll) %}
    let at{{ u }} = min(base + {{ u * lanes }}, {{ chunks - 1 }});
{% for c in range(owned) %}
{% set place = "column%d * %d + at%d" % (c, chunks, u) %}
{% if bits %}
    let words{{ c }} = {{ ("((const int4*)weight)[%s]" if cuda else "weight[%s]") % place }};
    let scale{{ c }} = scale(column{{ c }}, at0 * {{ step }});
    let zero{{ c }} = zero(column{{ c }}, at0 * {{ step }});
{% else %}
    let w{{ u }}_{{ c }} = {{ quad("weight", place, cuda) if step == 4 else "weight(column%d, at%d)" % (c, u) }};
{% endif %}
{% endfor %}{% endfor %}
{% for u in range(unroll) %}{% for run in range((step + 3) // 4) %}
    {{ "if (base + %d < %d) " % (u * lanes, chunks) if u and chunks % (lanes * unroll) else "" }}{
{% set index = "at%d * %d + %d" % (u, step // 4, run) %}
{% for c in range(owned) if bits %}
      let w0_{{ c }} = vec4f({% for j in range(4 * run, 4 * run + 4) %}f32((u32(words{{ c }}.{{ "xyzw"[j * bits // 32] }}) >> {{ j * bits % 32 }}u) & {{ 2 ** bits - 1 }}u) - zero{{ c }}{{ "" if loop.last else ", " }}{% endfor %});
{% endfor %}
{% for m in range(max_rows) %}
      let x{{ m }} = {{ quad("x", "min(%d, M - 1) * %d + %s" % (m, k // 4, index), cuda) if step > 1 else "x(min(%d, M - 1), at%d)" % (m, u) }};
      let y{{ m }} = x{{ m }}{{ " * " ~ quad("gain", index, cuda) if epsilon is not none else "" }};
{% for c in range(owned) %}
      sum{{ m }}_{{ c }} += {{ ("dot(y%d, w%d_%d)" if step > 1 else "y%d * w%d_%d") % (m, u, c) }}{{ " * scale%d" % c if bits else "" }};
{% endfor %}
{% if epsilon is not none %}
      sum{{ m }}_{{ owned }} += dot(x{{ m }}, x{{ m }});
{% endif %}
{% endfor %}
    }
{% endfor %}{% endfor %}
  }
{% for m in range(max_rows) %}
{% for slot in range(slots) %}
{% for distance in (1, 2) if shuffles %}
  sum{{ m }}_{{ slot }} += subgroupShuffleXor(sum{{ m }}_{{ slot }}, {{ distance }}u);
{% endfor %}
  sums[{{ slot * threads }} + thread] = sum{{ m }}_{{ slot }};
{% endfor %}
  workgroupBarrier();
  if (lane < {{ each }} && first + lane < {{ columns }} && {{ m }} < M) {
{% macro total(slot) %}{% for j in range(0, lanes, lanes // stored) %}{{ " + " if j else "" }}sums[({{ slot }}) * {{ threads }} + thread - lane + {{ j }}]{% endfor %}{% endmacro %}
    let factor = {{ "1.0f" if epsilon is none else "1.0f / sqrt((%s) / %s + %s)" % (total(owned), k | f32, epsilon | f32) }};
    finish({{ m }}, first + lane{% for part in parts %}, ({{ total("lane * %d + %d" % (parts | length, loop.index0)) }}) * factor{% endfor %});
  }
{% if not loop.last %}
  workgroupBarrier();
{% endif %}
{% endfor %}
