// A few rows x[M, heads, k] times weight[heads, k, n], summed in float32 in a fixed order.
// A workgroup owns 64 columns of one head. An invocation takes four of them, and every 16th step along k.
{% from "portable/macros.wgsl" import quad %}
  {{ shared("parts", "f32", 1024) }}
  let vectors_across = {{ geometry.n // 4 }};
  let tiles_across = (vectors_across + 15) / 16;
  let head = group / tiles_across;
  let first_vector = group % tiles_across * 16;
  let vector = min(first_vector + thread % 16, vectors_across - 1);
{% for row in range(geometry.rows) %}
  var sums{{ row }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
{% endfor %}
  for (var base = thread / 16; base < {{ geometry.k }}; base += 128) {
{% for i in range(8) %}
    let k{{ i }} = min(base + {{ 16 * i }}, {{ geometry.k - 1 }});
    let at{{ i }} = (head * {{ geometry.k }} + k{{ i }}) * vectors_across + vector;
    let weights{{ i }} = {{ quad("weight", "at%d" % i, cuda) }};
{% endfor %}
{% for i in range(8) %}
    if (base + {{ 16 * i }} < {{ geometry.k }}) {
{% for row in range(geometry.rows) %}
      sums{{ row }} += x(head, min({{ row }}, M - 1), k{{ i }}) * weights{{ i }};
{% endfor %}
    }
{% endfor %}
  }
{% for row in range(geometry.rows) %}
  workgroupBarrier();
{% for component in "xyzw" %}
  parts[4 * thread + {{ loop.index0 }}] = sums{{ row }}.{{ component }};
{% endfor %}
  workgroupBarrier();
  if (thread < 64 && {{ row }} < M && 4 * first_vector + thread < {{ geometry.n }}) {
    var total = 0.0f;
    for (var slice = 0; slice < 16; slice++) { total += parts[64 * slice + thread]; }
    put({{ row }}, head, 4 * first_vector + thread, total);
  }
{% endfor %}
