// finish(batch * M + row, column, sum over k of left(batch, row, k) * right(batch, k, column)), summed in float32.
// A workgroup owns 64 x 64 results, and an invocation 4 x 4 of them.
  {{ shared("lefts", "f32", 16 * 65) }}{{ shared("rights", "f32", 16 * 65) }}
  let across = (N + 63) / 64;
  let down = (M + 63) / 64;
  let batch = group / (across * down);
  let top = group / across % down * 64;
  let side = group % across * 64;
  let x = thread % 16;
  let y = thread / 16;
{% for i in range(4) %}{% for j in range(4) %}
  var sum{{ i }}{{ j }} = 0.0f;
{% endfor %}{% endfor %}
  for (var start = 0; start < K; start += 16) {
    let depth = min(start + x, K - 1);
{% for i in range(4) %}
    lefts[x * 65 + y + {{ 16 * i }}] = select(0.0f, left(batch, min(top + y + {{ 16 * i }}, M - 1), depth), start + x < K);
    rights[x * 65 + y + {{ 16 * i }}] = select(0.0f, right(batch, depth, min(side + y + {{ 16 * i }}, N - 1)), start + x < K);
{% endfor %}
    workgroupBarrier();
    if (top + y < M) {
      for (var k = 0; k < 16; k += 4) {
{% for step in range(4) %}
        {
{% for i in range(4) %}
          let a{{ i }} = lefts[(k + {{ step }}) * 65 + y + {{ 16 * i }}];
          let b{{ i }} = rights[(k + {{ step }}) * 65 + x + {{ 16 * i }}];
{% endfor %}
{% for i in range(4) %}
          {% for j in range(4) %}sum{{ i }}{{ j }} += a{{ i }} * b{{ j }}; {% endfor %}

{% endfor %}
        }
{% endfor %}
      }
    }
    workgroupBarrier();
  }
{% for i in range(4) %}{% for j in range(4) %}
  if (top + y + {{ 16 * i }} < M && side + x + {{ 16 * j }} < N) { finish(batch * M + top + y + {{ 16 * i }}, side + x + {{ 16 * j }}, sum{{ i }}{{ j }}); }
{% endfor %}{% endfor %}
