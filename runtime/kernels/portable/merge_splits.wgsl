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
{# Up to 32 splits are all loaded at once, without waiting to learn how many are used. #}
{% set at_once = range(splits if splits <= 32 else 16) %}
  {{ "{ let split = 0;" if splits <= 32 else "for (var split = 0; split < used; split += 16) {" }}
    var higher = peak;
{% for j in at_once %}
    let row{{ j }} = ((b * {{ g.heads }} + h) * {{ splits }} + min(split + {{ j }}, {{ splits - 1 }})) * {{ g.head_size + 2 }};
    let sum{{ j }} = partials[row{{ j }} + d];
    let peak{{ j }} = partials[row{{ j }} + {{ g.head_size }}];
    let mass{{ j }} = partials[row{{ j }} + {{ g.head_size + 1 }}];
{% endfor %}
{% for j in at_once %}
    higher = select(higher, max(higher, peak{{ j }}), split + {{ j }} < used);
{% endfor %}
    sum *= exp(peak - higher);
    mass *= exp(peak - higher);
    peak = higher;
{% for j in at_once %}
    let share{{ j }} = exp(peak{{ j }} - peak);
    sum += select(0.0f, sum{{ j }} * share{{ j }}, split + {{ j }} < used);
    mass += select(0.0f, mass{{ j }} * share{{ j }}, split + {{ j }} < used);
{% endfor %}
  }
  put(b, 0, h, d, select(0.0f, sum / mass, mass > 0.0f));
