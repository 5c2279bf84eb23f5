// Softmax of element(row, column) in float32. A workgroup owns a row.
{% from "portable/macros.wgsl" import across %}
  {{ shared("scratch", "f32", threads) }}
  var peak = element(group, 0);
  for (var column = thread; column < WIDTH; column += {{ threads }}) { peak = max(peak, element(group, column)); }
{{ across("peak", "max({0}, {1})", "scratch", threads) }}
  var total = 0.0f;
{% if log %}
  // The terms that equal 1 are counted apart, so that the logarithm keeps a remainder far below 1.
  var ones = 0.0f;
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    let below = element(group, column) - peak;
    if (below == 0.0f) { ones += 1.0f; } else { total += exp(below); }
  }
{{ across("ones", "{0} + {1}", "scratch", threads) }}
{{ across("total", "{0} + {1}", "scratch", threads) }}
  let rest = total + (ones - 1.0f);
  let logarithm = select(log(1.0f + rest), rest * (1.0f - rest * (0.5f - rest / 3.0f)), abs(rest) < 0.01f);
{% else %}
  for (var column = thread; column < WIDTH; column += {{ threads }}) { total += exp(element(group, column) - peak); }
{{ across("total", "{0} + {1}", "scratch", threads) }}
{% endif %}
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    let shifted = element(group, column) - peak;
    put(group, column, {{ "shifted - logarithm" if log else "exp(shifted) / total" }});
  }
