// One query a request against a share of its cache, in float32. A workgroup owns every `splits`-th tile of 64 keys of
// one key head, and reads them once for all heads of the group. partials is [batch, heads, splits, head size + 2]:
// the weighted values, the greatest score and the total weight. merge_splits.wgsl finishes the job, unless this
// kernel `finishes` it. With `listed`, the keys are those that entry(b, slot) names.
{% from "portable/macros.wgsl" import score, first_key, HIDDEN, FLOOR %}
{% set chunks = (g.head_size + 63) // 64 %}
  {{ shared("queries", "f32", g.group * g.head_size) }}{{ shared("weights", "f32", g.group * 65) }}{{ shared("factors", "f32", g.group) }}{{ shared("places", "i32", 64) if listed else "" }}
  let split = group % {{ splits }};
  let kv = group / {{ splits }} % {{ g.kv_heads }};
  let b = group / {{ splits * g.kv_heads }};
  let keys = total(b);
  let first = {{ first_key(g, "keys - 1") }} + split * 64;
{% if not finishes %}
  if (first >= keys) { return; }
{% endif %}
  for (var i = thread; i < {{ g.group * g.head_size }}; i += 64) {
    queries[i] = query(b, 0, kv * {{ g.group }} + i / {{ g.head_size }}, i % {{ g.head_size }});
  }
  var peak = {{ FLOOR }};  // of head `thread` of the group
  var mass = 0.0f;
{% if finishes and has_sink %}
  peak = max(peak, sink(kv * {{ g.group }} + thread % {{ g.group }}));
  mass = f32(peak > {{ FLOOR }});
{% endif %}
{% for m in range(g.group) %}
  var dot{{ m }} = 0.0f;
  {% for c in range(chunks) %}var out{{ m }}_{{ c }} = 0.0f; {% endfor %}

{% endfor %}
  for (var start = first; start < keys; start += {{ 64 * splits }}) {
    workgroupBarrier();
{% if listed %}
    let t = entry(b, min(start + thread, keys - 1));
    places[thread] = t;
{% else %}
    let t = min(start + thread, keys - 1);
{% endif %}
{% for m in range(g.group) %}
    dot{{ m }} = 0.0f;
{% endfor %}
{% set unroll = 4 if g.head_size % 4 == 0 else 1 %}
    for (var d = 0; d < {{ g.head_size }}; d += {{ unroll }}) {
{% for step in range(unroll) %}
      let k{{ step }} = key(b, kv, t, d + {{ step }});
      {% for m in range(g.group) %}dot{{ m }} += k{{ step }} * queries[{{ m * g.head_size + step }} + d]; {% endfor %}

{% endfor %}
    }
{% for m in range(g.group) %}
    weights[{{ m * 65 }} + thread] = select({{ HIDDEN }}, {{ score("dot%d" % m, g, has_bias, "b, kv * %d + %d, 0, t" % (g.group, m)) }}, start + thread < keys);
{% endfor %}
    workgroupBarrier();
    if (thread < {{ g.group }}) {
      var higher = peak;
      for (var i = thread * 65; i < thread * 65 + 64; i += 4) {
        higher = max(max(higher, max(weights[i], weights[i + 1])), max(weights[i + 2], weights[i + 3]));
      }
      factors[thread] = exp(peak - higher);
      mass *= factors[thread];
      peak = higher;
      for (var i = thread * 65; i < thread * 65 + 64; i += 4) {
{% for step in range(4) %}
        weights[i + {{ step }}] = exp(weights[i + {{ step }}] - peak);
        mass += weights[i + {{ step }}];
{% endfor %}
      }
    }
    workgroupBarrier();
{% for m in range(g.group) %}
    {% for c in range(chunks) %}out{{ m }}_{{ c }} *= factors[{{ m }}]; {% endfor %}

{% endfor %}
    for (var i = 0; i < 64; i += 4) {
{% for step in range(4) %}{% for c in range(chunks) %}
      let v{{ step }}_{{ c }} = value(b, kv, {{ ("places[i + %d]" if listed else "min(start + i + %d, keys - 1)") % step }}, min(thread + {{ 64 * c }}, {{ g.head_size - 1 }}));
      {% for m in range(g.group) %}out{{ m }}_{{ c }} += v{{ step }}_{{ c }} * weights[{{ m * 65 + step }} + i]; {% endfor %}

{% endfor %}{% endfor %}
    }
  }
{% if finishes %}
  workgroupBarrier();
  if (thread < {{ g.group }}) { factors[thread] = select(0.0f, 1.0f / mass, mass > 0.0f); }
  workgroupBarrier();
{% for m in range(g.group) %}{% for c in range(chunks) %}
  if (thread < {{ g.head_size - 64 * c }}) { put(b, 0, kv * {{ g.group }} + {{ m }}, thread + {{ 64 * c }}, out{{ m }}_{{ c }} * factors[{{ m }}]); }
{% endfor %}{% endfor %}
{% else %}
  let row = (b * {{ g.heads }} + kv * {{ g.group }}) * {{ splits }} + split;
{% for m in range(g.group) %}{% for c in range(chunks) %}
  if (thread < {{ g.head_size - 64 * c }}) { partials[(row + {{ m * splits }}) * {{ g.head_size + 2 }} + thread + {{ 64 * c }}] = out{{ m }}_{{ c }}; }
{% endfor %}{% endfor %}
  if (thread < {{ g.group }}) {
    partials[(row + thread * {{ splits }}) * {{ g.head_size + 2 }} + {{ g.head_size }}] = peak;
    partials[(row + thread * {{ splits }}) * {{ g.head_size + 2 }} + {{ g.head_size + 1 }}] = mass;
  }
{% endif %}
