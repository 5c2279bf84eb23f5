// A few rows x[M, k] times weight[n, k], summed in float32, with an RMS norm of x when there is a gain.
// `lanes` invocations own a column of each part. The vector form is WGSL only; CUDA has its own in cuda/matvec.cu.
{% set slots = parts | length + (epsilon is not none) %}
  {{ shared("sums", "f32", threads * slots) }}
  let lane = thread % {{ lanes }};
  let column = group * {{ threads // lanes }} + thread / {{ lanes }};
  let safe = min(column, {{ columns - 1 }});
{% for m in range(most_rows) %}{% for slot in range(slots) %}
  var sum{{ m }}_{{ slot }} = 0.0f;
{% endfor %}{% endfor %}
  for (var k = lane; k < {{ k // 4 if vector else k }}; k += {{ lanes }}) {
{% for part in parts %}
    let w{{ loop.index0 }} = {% if vector %}vec4f(weight[(safe + {{ part }}) * {{ k // 4 }} + k]){{ " * vec4f(gain[k])" if epsilon is not none else "" }}{% else %}weight(safe + {{ part }}, k){% endif %};
{% endfor %}
{% for m in range(most_rows) %}
    let x{{ m }} = {% if vector %}vec4f(x[min({{ m }}, M - 1) * {{ k // 4 }} + k]){% else %}x(min({{ m }}, M - 1), k){% endif %};
{% for slot in range(slots) %}
{% set other = "w%d" % slot if slot < parts | length else "x%d" % m %}
    sum{{ m }}_{{ slot }} += {{ ("dot(x%d, %s)" if vector else "x%d * %s") % (m, other) }};
{% endfor %}
{% endfor %}
  }
{% for m in range(most_rows) %}
{% for slot in range(slots) %}
  sums[{{ slot * threads }} + thread] = sum{{ m }}_{{ slot }};
{% endfor %}
  workgroupBarrier();
  if (lane == 0 && column < {{ columns }} && {{ m }} < M) {
    for (var other = 1; other < {{ lanes }}; other++) {
{% for slot in range(slots) %}
      sum{{ m }}_{{ slot }} += sums[{{ slot * threads }} + thread + other];
{% endfor %}
    }
    let scale = {{ "1.0f" if epsilon is none else "1.0f / sqrt(sum%d_%d / %s + %s)" % (m, slots - 1, k | f32, epsilon | f32) }};
    finish({{ m }}, column{% for part in parts %}, sum{{ m }}_{{ loop.index0 }} * scale{% endfor %});
  }
{% if not loop.last %}
  workgroupBarrier();
{% endif %}
{% endfor %}
