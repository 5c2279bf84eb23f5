// Joins the partials of split_decode.wgsl in a fixed order, in float32. An invocation owns a channel of a head.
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
  for (var split = 0; split < used; split++) {
    let row = ((b * {{ g.heads }} + h) * {{ splits }} + split) * {{ g.head_size + 2 }};
    let higher = max(peak, partials[row + {{ g.head_size }}]);
    let ours = exp(peak - higher);
    let theirs = exp(partials[row + {{ g.head_size }}] - higher);
    sum = sum * ours + partials[row + d] * theirs;
    mass = mass * ours + partials[row + {{ g.head_size + 1 }}] * theirs;
    peak = higher;
  }
  put(b, 0, h, d, select(0.0f, sum / mass, mass > 0.0f));
