// Tiled attention for any head size and type: query(b, s, h, d) against key and value(b, kv head, t, d), in float32.
// A workgroup owns 32 queries of one head and walks the keys 32 at a time, keeping a running softmax. Channels pass
// through workgroup memory 32 at a time, so it needs 13 KiB whatever the head size. An invocation owns 4 x 4 of a tile.
{% from "portable/macros.wgsl" import score, first_key, HIDDEN, FLOOR %}
{% set chunks = (g.head_size + 31) // 32 %}
  {{ shared("near", "f32", 32 * 33) }}{{ shared("far", "f32", 32 * 33) }}{{ shared("weights", "f32", 32 * 33) }}{{ shared("factors", "f32", 32) }}
  let h = group % {{ g.heads }};
  let b = group / {{ g.heads }} % BATCH;
  let top = group / ({{ g.heads }} * BATCH) * 32;
  let kv = h / {{ g.group }};
  let keys = total(b);
  let past = keys - fresh(b);
  let x = thread % 8;
  let y = thread / 8;
  let channel = thread % 32;
  var peak = {{ FLOOR }};  // of query `thread`, in the first 32 invocations
  var mass = 0.0f;
{% if has_sink %}
  peak = sink(h);
  mass = 1.0f;
{% endif %}
{% for c in range(chunks) %}{% for i in range(4) %}
  {% for j in range(4) %}var out{{ c }}_{{ i }}{{ j }} = 0.0f; {% endfor %}

{% endfor %}{% endfor %}
  let end = {{ "min(past + top + 32, keys)" if g.causal else "keys" }};
  for (var start = {{ first_key(g, "min(past + top, keys - 1)") }}; start < end; start += 32) {
{% for i in range(4) %}
    {% for j in range(4) %}var dot{{ i }}{{ j }} = 0.0f; dot{{ i }}{{ j }} = 0.0f; {% endfor %}

{% endfor %}
    for (var base = 0; base < {{ g.head_size }}; base += 32) {
      let d = min(base + channel, {{ g.head_size - 1 }});
      for (var first = thread / 32; first < 32; first += 8) {
{% for step in range(0, 8, 2) %}
        near[(first + {{ step }}) * 33 + channel] = select(0.0f, query(b, min(top + first + {{ step }}, SEQUENCE - 1), h, d), base + channel < {{ g.head_size }});
        far[(first + {{ step }}) * 33 + channel] = key(b, kv, min(start + first + {{ step }}, keys - 1), d);
{% endfor %}
      }
      workgroupBarrier();
      for (var e = 0; e < {{ [32, (g.head_size + 3) // 4 * 4] | min }}; e += 4) {
{% for step in range(4) %}
        {
{% for i in range(4) %}
          let q{{ i }} = near[(y * 4 + {{ i }}) * 33 + e + {{ step }}];
          let k{{ i }} = far[(x + {{ 8 * i }}) * 33 + e + {{ step }}];
{% endfor %}
{% for i in range(4) %}
          {% for j in range(4) %}dot{{ i }}{{ j }} += q{{ i }} * k{{ j }}; {% endfor %}

{% endfor %}
        }
{% endfor %}
      }
      workgroupBarrier();
    }
{% for i in range(4) %}{% for j in range(4) %}
    {
      let s = min(top + y * 4 + {{ i }}, SEQUENCE - 1);
      let position = min(past + s, keys - 1);
      let t = start + x + {{ 8 * j }};
      let seen = t >= {{ first_key(g, "position") }} && t {{ "<= position" if g.causal else "< keys" }};
      weights[(y * 4 + {{ i }}) * 33 + x + {{ 8 * j }}] = select({{ HIDDEN }}, {{ score("dot%d%d" % (i, j), g, has_bias, "b, h, s, min(t, keys - 1)") }}, seen);
    }
{% endfor %}{% endfor %}
    workgroupBarrier();
    if (thread < 32) {
      var higher = peak;
{% for t in range(32) %}
      higher = max(higher, weights[thread * 33 + {{ t }}]);
{% endfor %}
      factors[thread] = exp(peak - higher);
      mass *= factors[thread];
      peak = higher;
{% for t in range(32) %}
      { let weight = exp(weights[thread * 33 + {{ t }}] - peak); weights[thread * 33 + {{ t }}] = weight; mass += weight; }
{% endfor %}
    }
{% for c in range(chunks) %}
    for (var first = thread / 32; first < 32; first += 8) {
{% for step in range(0, 8, 2) %}
      far[(first + {{ step }}) * 33 + channel] = value(b, kv, min(start + first + {{ step }}, keys - 1), min({{ 32 * c }} + channel, {{ g.head_size - 1 }}));
{% endfor %}
    }
    workgroupBarrier();
{% for i in range(4) %}
    {% for j in range(4) %}out{{ c }}_{{ i }}{{ j }} *= factors[y * 4 + {{ i }}]; {% endfor %}

{% endfor %}
    for (var t = 0; t < 32; t += 2) {
{% for step in range(2) %}
      {
{% for i in range(4) %}
        let p{{ i }} = weights[(y * 4 + {{ i }}) * 33 + t + {{ step }}];
        let v{{ i }} = far[(t + {{ step }}) * 33 + x + {{ 8 * i }}];
{% endfor %}
{% for i in range(4) %}
        {% for j in range(4) %}out{{ c }}_{{ i }}{{ j }} += p{{ i }} * v{{ j }}; {% endfor %}

{% endfor %}
      }
{% endfor %}
    }
    workgroupBarrier();
{% endfor %}
  }
  if (thread < 32) { factors[thread] = select(0.0f, 1.0f / mass, mass > 0.0f); }
  workgroupBarrier();
{% for i in range(4) %}
  if (top + y * 4 + {{ i }} < SEQUENCE) {
{% for c in range(chunks) %}{% for j in range(4) if 32 * c + 8 * j < g.head_size %}
    if (x < {{ g.head_size - 32 * c - 8 * j }}) { put(b, top + y * 4 + {{ i }}, h, x + {{ 32 * c + 8 * j }}, out{{ c }}_{{ i }}{{ j }} * factors[y * 4 + {{ i }}]); }
{% endfor %}{% endfor %}
  }
{% endfor %}
