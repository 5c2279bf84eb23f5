// Reduces each row of element(row, column) to put(row, total), accumulating in float32 or in integers.
// An invocation owns a short row. A run of a workgroup's invocations shares a long one.
{% from "portable/macros.wgsl" import all_reduce %}
{% if serial %}
  let row = group * {{ threads }} + thread;
  if (row >= ROWS) { return; }
  var total = {{ initial_total }};
  for (var column = 0; column < WIDTH; column += 1) {
    total = {{ next_total }};
  }
{% else %}
  {{ shared("scratch", type, threads) }}
  // Invocations past the last row repeat it, because every one must reach the barriers.
  let own_row = group * {{ rows_per_group }} + thread / {{ lanes }};
  let row = min(own_row, ROWS - 1);
  var total = {{ initial_total }};
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) {
    total = {{ next_total }};
  }
{{ all_reduce("total", combine.format, lanes, shuffles=cuda) }}
  if (thread % {{ lanes }} > 0 || own_row >= ROWS) { return; }
{% endif %}
  put(row, total);
