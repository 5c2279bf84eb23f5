// Softmax, or its logarithm, of each row of element(row, column), accumulated in float32. A workgroup owns a row.
{% from "portable/macros.wgsl" import add, all_reduce, maximum %}
  {{ shared("scratch", "f32", threads) }}
  var row_max = element(group, 0);
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    row_max = max(row_max, element(group, column));
  }
{{ all_reduce("row_max", maximum, threads) }}
  var total = 0.0f;
{% if log %}
  // The terms that equal 1 are counted apart, so that the logarithm keeps a remainder far below 1.
  var ones = 0.0f;
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    let exponent = element(group, column) - row_max;
    if (exponent == 0.0f) {
      ones += 1.0f;
    } else {
      total += exp(exponent);
    }
  }
{{ all_reduce("ones", add, threads) }}
{{ all_reduce("total", add, threads) }}
  let rest = total + (ones - 1.0f);
  // log(1 + rest), by its series where rest is small.
  let log_total = select(log(1.0f + rest), rest * (1.0f - rest * (0.5f - rest / 3.0f)), abs(rest) < 0.01f);
{% else %}
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    total += exp(element(group, column) - row_max);
  }
{{ all_reduce("total", add, threads) }}
{% endif %}
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
    let shifted = element(group, column) - row_max;
{% if log %}
    put(group, column, shifted - log_total);
{% else %}
    put(group, column, exp(shifted) / total);
{% endif %}
  }
