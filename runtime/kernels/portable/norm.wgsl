// RMS or layer norm of element(row, column) in float32; put applies the gain and the bias. `lanes` invocations own a row.
{% from "portable/macros.wgsl" import across %}
  {{ shared("scratch", "f32", threads) }}
  let wanted = group * {{ threads // lanes }} + thread / {{ lanes }};
  let row = min(wanted, ROWS - 1);
  var mean = 0.0f;
{% if centered %}
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) { mean += element(row, column); }
{{ across("mean", "{0} + {1}", "scratch", lanes, cuda) }}
  mean = mean / f32(WIDTH);
{% endif %}
  var squares = 0.0f;
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) {
    let x = element(row, column) - mean;
    squares += x * x;
  }
{{ across("squares", "{0} + {1}", "scratch", lanes, cuda) }}
  let scale = 1.0f / sqrt(squares / f32(WIDTH) + {{ epsilon | f32 }});
  if (wanted >= ROWS) { return; }
  for (var column = thread % {{ lanes }}; column < WIDTH; column += {{ lanes }}) {
    put(row, column, (element(row, column) - mean) * scale);
  }
