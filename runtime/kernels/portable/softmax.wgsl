// Softmax of element(row, column) in float32. A workgroup owns a row.
{% from "portable/macros.wgsl" import across %}
  {{ shared("scratch", "f32", threads) }}
  var peak = element(group, 0);
  for (var column = thread; column < WIDTH; column += {{ threads }}) { peak = max(peak, element(group, column)); }
{{ across("peak", "max({0}, {1})", "scratch", threads) }}
  var total = 0.0f;
  for (var column = thread; column < WIDTH; column += {{ threads }}) { total += exp(element(group, column) - peak); }
{{ across("total", "{0} + {1}", "scratch", threads) }}
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    let shifted = element(group, column) - peak;
    put(group, column, {{ "shifted - log(total)" if log else "exp(shifted) / total" }});
  }
