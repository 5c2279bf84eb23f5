// Combines the splits of a split attention in a fixed order, in float32. An invocation owns one channel of one head.
// partials is [batch, heads, splits, head size + 2]: the weighted values, the maximum score and the sum of the weights.
// Only the splits that had a tile of keys have written their rows.
{% from "portable/macros.wgsl" import first_key, FLOOR %}
  let i = group * {{ threads }} + thread;
  if (i >= BATCH * {{ channels_per_request }}) { return; }
  let d = i % {{ head_size }};
  let h = i / {{ head_size }} % {{ geometry.heads }};
  let b = i / {{ channels_per_request }};
  let num_keys = total(b);
  let used_splits = min((num_keys - {{ first_key(geometry, "num_keys - 1") }} + 63) / 64, {{ splits }});
{% if has_sink %}
  var max_score = sink(h);
  var weight_sum = 1.0f;
{% else %}
  var max_score = {{ FLOOR }};
  var weight_sum = 0.0f;
{% endif %}
  var sum = 0.0f;
  for (var split = 0; split < used_splits; split += {{ unrolled_splits }}) {
    var new_max = max_score;
{% for j in range(unrolled_splits) %}
    let row{{ j }} =
      ((b * {{ geometry.heads }} + h) * {{ splits }} + min(split + {{ j }}, used_splits - 1)) * {{ partial_size }};
    let sum{{ j }} = partials[row{{ j }} + d];
    let max_score{{ j }} = partials[row{{ j }} + {{ max_score_column }}];
    let weight_sum{{ j }} = partials[row{{ j }} + {{ weight_sum_column }}];
    new_max = max(new_max, max_score{{ j }});
{% endfor %}
    sum *= exp(max_score - new_max);
    weight_sum *= exp(max_score - new_max);
    max_score = new_max;
{% for j in range(unrolled_splits) %}
    let factor{{ j }} = select(0.0f, exp(max_score{{ j }} - max_score), split + {{ j }} < used_splits);
    sum += sum{{ j }} * factor{{ j }};
    weight_sum += weight_sum{{ j }} * factor{{ j }};
{% endfor %}
  }
  put(b, 0, h, d, select(0.0f, sum / weight_sum, weight_sum > 0.0f));
