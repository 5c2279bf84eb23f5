// RMS or layer norm of each row of element(row, column), accumulated in float32. put applies the gain and the bias.
// A workgroup owns one row or several, and a run of its invocations shares each.
{% from "portable/macros.wgsl" import add, all_reduce %}
  {{ shared("scratch", "f32", threads) }}
  // Invocations past the last row repeat it, because every one must reach the barriers.
  let own_row = group * {{ rows_per_group }} + thread / {{ lanes }};
  let row = min(own_row, ROWS - 1);
  var mean = 0.0f;
{% if centered %}
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) {
    mean += element(row, column);
  }
{{ all_reduce("mean", add, lanes, shuffles=cuda) }}
  mean = mean / f32(WIDTH);
{% endif %}
  var squares = 0.0f;
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) {
    let x = element(row, column) - mean;
    squares += x * x;
  }
{{ all_reduce("squares", add, lanes, shuffles=cuda) }}
  let scale = 1.0f / sqrt(squares / f32(WIDTH) + {{ epsilon | f32 }});
  if (own_row >= ROWS) { return; }
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) {
    put(row, column, (element(row, column) - mean) * scale);
  }
