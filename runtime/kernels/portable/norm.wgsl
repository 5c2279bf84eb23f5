// RMS or layer norm of each row of element(row, column), accumulated in float32. put applies the gain and the bias.
// A workgroup owns one row or several, and a run of its invocations shares each.
{% from "portable/macros.wgsl" import row_statistics, put_normalized %}
  {{ shared("scratch", "f32", threads) }}
  // Invocations past the last row repeat it, because every one must reach the barriers.
  let own_row = group * {{ rows_per_group }} + thread / {{ lanes }};
  let row = min(own_row, ROWS - 1);
{{ row_statistics("element", "WIDTH", lanes, centered, epsilon, cuda) }}
  if (own_row >= ROWS) { return; }
{{ put_normalized("put", "element", "WIDTH", lanes) }}
