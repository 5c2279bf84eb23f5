// One query a request against a share of its cache, in float32. A workgroup owns every `splits`-th tile of 64 keys of
// one key head, and reads them once for all heads of the group. Four invocations score a key; for the values, an
// invocation owns channels over a slice of the tile. partials is [batch, heads, splits, head size + 2]: the weighted
// values, the greatest score and the total weight. merge_splits.wgsl joins them, unless this kernel `finishes` itself.
// With `listed`, the keys are those that entry(b, slot) names. With `appends`, the newest key's owner stores it first.
{% from "portable/macros.wgsl" import score, first_key, head_sums, summed, HIDDEN, FLOOR %}
{% set size, heads = g.head_size, range(g.group) %}
{% set across = 64 if size <= 64 else 128 if size <= 128 else 256 %}
{% set slices, chunks = 256 // across, range((size + across - 1) // across) %}
{% set at_once = 16 if size <= 64 or size > 256 else 32 %}{% set early = size <= 128 %}
{% set unroll = [(size + 3) // 4, 32] | min %}
{% macro request_values(first) %}
{% for j in range(at_once) %}{% for c in chunks %}
    let v{{ j }}_{{ c }} = value(b, kv, {{ ("places[%s + %d]" if listed else "min(start + %s + %d, keys - 1)") % (first, j) }}, min(channel + {{ across * c }}, {{ size - 1 }}));
{% endfor %}{% endfor %}
{% endmacro %}
  {{ shared("queries", "f32", g.group * size) }}{{ shared("weights", "f32", g.group * 65 + 32 * appends) }}{{ shared("factors", "f32", g.group) }}{{ shared("places", "i32", 64) if listed else "" }}
  let split = group % {{ splits }};
  let kv = group / {{ splits }} % {{ g.kv_heads }};
  let b = group / {{ splits * g.kv_heads }};
  let keys = total(b);
  let low = {{ first_key(g, "keys - 1") }};
  let lane = thread % 4;
  let channel = thread % {{ across }};
  let slice = thread / {{ across }} * {{ 64 // slices }};
{% if not finishes %}
  if (low + split * 64 >= keys) { return; }
{% endif %}
{{ head_sums(sums, "weights", threads, size, g.group, ("query", "b, kv * %d + head" % g.group), ("append", "b, kv")) }}
{% for first in range(0, g.group * size, 256) %}
  let at{{ first }} = min(thread + {{ first }}, {{ g.group * size - 1 }});
  let query{{ first }} = query(b, kv * {{ g.group }} + at{{ first }} / {{ size }}, at{{ first }} % {{ size }}{{ summed(sums, "query", "weights", "at%d / %d" % (first, size)) }});
{% endfor %}
{% if appends %}
  if ((keys - 1 - low) / 64 % {{ splits }} == split) {
    for (var d = thread; d < {{ size }}; d += 256) { append(b, kv, d{{ summed(sums, "append", "weights", g.group) }}); }
  }
  storageBarrier();
{% endif %}
  var peak = {{ FLOOR }};  // of head `thread` of the group
  var mass = 0.0f;
{% if finishes and has_sink %}
  peak = max(peak, sink(kv * {{ g.group }} + thread % {{ g.group }}));
  mass = f32(peak > {{ FLOOR }});
{% endif %}
{% for first in range(0, g.group * size, 256) %}
  if (thread < {{ g.group * size - first }}) { queries[at{{ first }}] = query{{ first }}; }
{% endfor %}
{% for m in heads %}
  var dot{{ m }} = 0.0f;{% for c in chunks %} var out{{ m }}_{{ c }} = 0.0f;{% endfor %}

{% endfor %}
  for (var start = low + split * 64; start < keys; start += {{ 64 * splits }}) {
{% if listed %}
    let t = entry(b, min(start + thread / 4, keys - 1));
    if (lane == 0) { places[thread / 4] = t; }
{% else %}
    let t = min(start + thread / 4, keys - 1);
{% endif %}
    workgroupBarrier();
{{ request_values("slice") if early else "" }}
    {% for m in heads %}dot{{ m }} = 0.0f; {% endfor %}

    for (var base = 0; base < {{ size }}; base += {{ 4 * unroll }}) {
{% for step in range(unroll) %}
      let d{{ step }} = min(base + lane + {{ 4 * step }}, {{ size - 1 }});
      let k{{ step }} = select(0.0f, key(b, kv, t, d{{ step }}), {{ "base + lane < %d" % (size - 4 * step) if size % (4 * unroll) else "true" }});
{% endfor %}
{% for step in range(unroll) %}
      {% for m in heads %}dot{{ m }} += k{{ step }} * queries[{{ m * size }} + d{{ step }}]; {% endfor %}

{% endfor %}
    }
{% if shuffles %}
{% for m in heads %}
    dot{{ m }} += subgroupShuffleXor(dot{{ m }}, 1u); dot{{ m }} += subgroupShuffleXor(dot{{ m }}, 2u);
{% endfor %}
{% else %}
{% for turn in (3, 2, 1) %}
    if (lane == {{ turn }}) { {% for m in heads %}weights[{{ m * 65 }} + thread / 4] {{ "=" if turn == 3 else "+=" }} dot{{ m }}; {% endfor %}}
    workgroupBarrier();
{% endfor %}
{% endif %}
    if (lane == 0) {
{% for m in heads %}
{% if not shuffles %}
      dot{{ m }} += weights[{{ m * 65 }} + thread / 4];
{% endif %}
      weights[{{ m * 65 }} + thread / 4] = select({{ HIDDEN }}, {{ score("dot%d" % m, g, has_bias, "b, kv * %d + %d, 0, t" % (g.group, m)) }}, start + thread / 4 < keys);
{% endfor %}
    }
    workgroupBarrier();
    if (thread < {{ g.group }}) {
      var higher = peak;
{% for i in range(0, 64, 4) %}
      higher = max(higher, max(max(weights[thread * 65 + {{ i }}], weights[thread * 65 + {{ i + 1 }}]), max(weights[thread * 65 + {{ i + 2 }}], weights[thread * 65 + {{ i + 3 }}])));
{% endfor %}
      factors[thread] = exp(peak - higher);
      weights[thread * 65 + 64] = higher;
      peak = higher;
    }
    workgroupBarrier();
    for (var m = thread / 64; m < {{ g.group }}; m += 4) { weights[m * 65 + thread % 64] = exp(weights[m * 65 + thread % 64] - weights[m * 65 + 64]); }
    workgroupBarrier();
    if (thread < {{ g.group }}) {
      mass *= factors[thread];
{% for i in range(0, 64, 4) %}
      mass += (weights[thread * 65 + {{ i }}] + weights[thread * 65 + {{ i + 1 }}]) + (weights[thread * 65 + {{ i + 2 }}] + weights[thread * 65 + {{ i + 3 }}]);
{% endfor %}
    }
    {% for m in heads %}{% for c in chunks %}out{{ m }}_{{ c }} *= factors[{{ m }}]; {% endfor %}{% endfor %}

    {{ "{ let i = slice;" if early else "for (var i = 0; i < 64; i += %d) {" % at_once }}
{{ "" if early else request_values("i") }}
{% for j in range(at_once) %}
      {% for m in heads %}{% for c in chunks %}out{{ m }}_{{ c }} += v{{ j }}_{{ c }} * weights[{{ m * 65 + j }} + i]; {% endfor %}{% endfor %}

{% endfor %}
    }
    workgroupBarrier();
  }
{% for turn in range(slices - 1, 0, -1) %}
{% if loop.first %}
  workgroupBarrier();
{% endif %}
  if (thread / {{ across }} == {{ turn }} && channel < {{ size }}) { {% for m in heads %}queries[{{ m * size }} + channel] {{ "=" if turn == slices - 1 else "+=" }} out{{ m }}_0; {% endfor %}}
  workgroupBarrier();
{% endfor %}
{% if finishes %}
  if (thread < {{ g.group }}) { factors[thread] = select(0.0f, 1.0f / mass, mass > 0.0f); }
  workgroupBarrier();
{% else %}
  let row = (b * {{ g.heads }} + kv * {{ g.group }}) * {{ splits }} + split;
  if (thread < {{ g.group }}) {
    partials[(row + thread * {{ splits }}) * {{ size + 2 }} + {{ size }}] = peak;
    partials[(row + thread * {{ splits }}) * {{ size + 2 }} + {{ size + 1 }}] = mass;
  }
{% endif %}
{% for m in heads %}{% for c in chunks %}
{% set sum = "out%d_%d" % (m, c) ~ (" + queries[%d + thread]" % (m * size) if slices > 1 else "") %}
  if (thread < {{ size - across * c }}) {
{% if finishes %}
    put(b, 0, kv * {{ g.group }} + {{ m }}, thread + {{ across * c }}, ({{ sum }}) * factors[{{ m }}]);
{% else %}
    partials[(row + {{ m * splits }}) * {{ size + 2 }} + thread + {{ across * c }}] = {{ sum }};
{% endif %}
  }
{% endfor %}{% endfor %}
