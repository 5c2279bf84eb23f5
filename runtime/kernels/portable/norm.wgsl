// RMS or layer norm of element(row, column) in float32; put applies the gain and the bias. A workgroup owns a row.
{% from "portable/macros.wgsl" import across %}
  {{ shared("scratch", "f32", threads) }}
  var mean = 0.0f;
{% if centred %}
  for (var column = thread; column < WIDTH; column += {{ threads }}) { mean += element(group, column); }
{{ across("mean", "{0} + {1}", "scratch", threads) }}
  mean = mean / f32(WIDTH);
{% endif %}
  var squares = 0.0f;
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    let x = element(group, column) - mean;
    squares += x * x;
  }
{{ across("squares", "{0} + {1}", "scratch", threads) }}
  let scale = 1.0f / sqrt(squares / f32(WIDTH) + {{ epsilon | f32 }});
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    put(group, column, (element(group, column) - mean) * scale);
  }
