// Reduces each row of element(row, column) in float32 or integers. An invocation owns a short row, and `lanes` of them a long one.
{% from "portable/macros.wgsl" import across %}
{% if serial %}
  let row = group * {{ threads }} + thread;
  if (row >= ROWS) { return; }
{% else %}
  {{ shared("scratch", type, threads) }}
  let wanted = group * {{ threads // lanes }} + thread / {{ lanes }};
  let row = min(wanted, ROWS - 1);
{% endif %}
  var total = {{ type }}({{ "element(row, 0)" if start is none else start }});
  for (var column = {{ 0 if serial else "thread %% %d" % lanes }}; column < WIDTH; column += {{ 1 if serial else lanes }}) {
    total = {{ combine.format("total", type ~ "(element(row, column))") }};
  }
{% if not serial %}
{{ across("total", combine, "scratch", lanes, cuda) }}
  if (thread % {{ lanes }} > 0 || wanted >= ROWS) { return; }
{% endif %}
  put(row, total);
