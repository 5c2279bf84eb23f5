// Joins the partials of a split attention in a fixed order, in float32. An invocation owns a channel of a head.
{% from "portable/macros.wgsl" import first_key, FLOOR %}
  let i = group * {{ threads }} + thread;
  if (i >= BATCH * {{ g.heads * g.head_size }}) { return; }
  let d = i % {{ g.head_size }};
  let h = i / {{ g.head_size }} % {{ g.heads }};
  let b = i / {{ g.heads * g.head_size }};
  let keys = total(b);
  let used = min((keys - {{ first_key(g, "keys - 1") }} + 63) / 64, {{ splits }});
  var peak = {{ "sink(h)" if has_sink else FLOOR }};
  var mass = {{ "1.0f" if has_sink else "0.0f" }};
  var sum = 0.0f;
{% set at_once = range(splits if splits <= 20 else 16) %}
  for (var split = 0; split < used; split += {{ at_once | length }}) {
    var higher = peak;
{% for j in at_once %}
    let row{{ j }} = ((b * {{ g.heads }} + h) * {{ splits }} + min(split + {{ j }}, used - 1)) * {{ g.head_size + 2 }};
    let sum{{ j }} = partials[row{{ j }} + d];
    let peak{{ j }} = partials[row{{ j }} + {{ g.head_size }}];
    let mass{{ j }} = partials[row{{ j }} + {{ g.head_size + 1 }}];
    higher = max(higher, peak{{ j }});
{% endfor %}
    sum *= exp(peak - higher);
    mass *= exp(peak - higher);
    peak = higher;
{% for j in at_once %}
    let share{{ j }} = select(0.0f, exp(peak{{ j }} - peak), split + {{ j }} < used);
    sum += sum{{ j }} * share{{ j }};
    mass += mass{{ j }} * share{{ j }};
{% endfor %}
  }
  put(b, 0, h, d, select(0.0f, sum / mass, mass > 0.0f));
