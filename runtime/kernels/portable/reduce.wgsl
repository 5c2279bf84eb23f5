// Reduces each row of element(row, column) in float32 or integers. An invocation owns a short row, a workgroup a long one.
{% from "portable/macros.wgsl" import across %}
{% if serial %}
  let row = group * {{ threads }} + thread;
  if (row >= ROWS) { return; }
{% else %}
  {{ shared("scratch", type, threads) }}
  let row = group;
{% endif %}
  var total = {{ type }}({{ "element(row, 0)" if start is none else start }});
  for (var column = {{ 0 if serial else "thread" }}; column < WIDTH; column += {{ 1 if serial else threads }}) {
    total = {{ combine.format("total", type ~ "(element(row, column))") }};
  }
{% if not serial %}
{{ across("total", combine, "scratch", threads) }}
  if (thread > 0) { return; }
{% endif %}
  put(row, total);
