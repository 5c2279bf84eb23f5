// Tiled attention for any head size and type: query(b, s, h, d) against key and value(b, kv head, t, d), in float32.
// A workgroup owns 32 queries of one head and walks the keys 32 at a time, keeping a running softmax. Channels pass
// through workgroup memory 32 at a time, in vectors of four, so it needs 14 KiB whatever the head size. An invocation
// owns 4 queries by 4 keys, 8 apart, and then those queries by one vector of channels.
{% from "portable/macros.wgsl" import score, first_key, quad, HIDDEN, FLOOR %}
{% set size, chunks, zeros = g.head_size, (g.head_size + 31) // 32, "vec4f(0.0f, 0.0f, 0.0f, 0.0f)" %}
{# Channels `d` to `d + 3` of a query, a key or a value, as zeros where the head ends. #}
{% macro four(name, row, d) -%}
{% set at = "b, %s, h" % row if name == "query" else "b, kv, %s" % row %}
{% if in_vectors %}
{% set first = "(b * SEQUENCE + %s) * %d + h" % (row, g.heads) if name == "query" else "(b * %d + kv) * %s_CAPACITY + %s" % (g.kv_heads, name | upper, row) %}
{% set vector = quad("queries" if name == "query" else name ~ "s", "(%s) * %d + min(%s, %d) / 4" % (first, size // 4, d, size - 4), cuda) %}
{{- vector if size % 32 == 0 else "select(%s, %s, %s < %d)" % (zeros, vector, d, size) -}}
{% else %}
vec4f({% for c in range(4) %}select(0.0f, {{ name }}({{ at }}, min({{ d }} + {{ c }}, {{ size - 1 }})), {{ d }} + {{ c }} < {{ size }}){{ "" if loop.last else ", " }}{% endfor %})
{%- endif %}
{%- endmacro %}
  {{ shared("near", "vec4f", 32 * 9) }}{{ shared("far", "vec4f", 32 * 9) }}{{ shared("weights", "vec4f", 32 * 9) }}{{ shared("factors", "f32", 32) }}
  let h = group % {{ g.heads }};
  let b = group / {{ g.heads }} % BATCH;
  let top = (GROUPS - 1 - group) / ({{ g.heads }} * BATCH) * 32;  // the workgroups with most keys start first
  let kv = h / {{ g.group }};
  let length = total(b);
  let past = length - fresh(b);
  let x = thread % 8;
  let y = thread / 8;
  var peak = {{ FLOOR }};  // of query `thread`, in the first 32 invocations
  var mass = 0.0f;
{% if has_sink %}
  peak = sink(h);
  mass = 1.0f;
{% endif %}
{% for c in range(chunks) %}
  {% for i in range(4) %}var out{{ c }}_{{ i }} = {{ zeros }}; {% endfor %}

{% endfor %}
  let end = {{ "min(past + top + 32, length)" if g.causal else "length" }};
  for (var start = {{ first_key(g, "min(past + top, length - 1)") }}; start < end; start += 32) {
{% for i in range(4) %}
    {% for j in range(4) %}var dot{{ i }}{{ j }} = 0.0f; dot{{ i }}{{ j }} = 0.0f; {% endfor %}

    let s{{ i }} = min(top + y + {{ 8 * i }}, SEQUENCE - 1);
    let t{{ i }} = min(start + y + {{ 8 * i }}, length - 1);
{% endfor %}
    for (var base = 0; base < {{ size }}; base += 32) {
      let d = base + 4 * x;
{% for i in range(4) %}
      let query{{ i }} = {{ four("query", "s%d" % i, "d") }};
      let key{{ i }} = {{ four("key", "t%d" % i, "d") }};
{% endfor %}
{% for i in range(4) %}
      near[(y + {{ 8 * i }}) * 9 + x] = query{{ i }};
      far[(y + {{ 8 * i }}) * 9 + x] = key{{ i }};
{% endfor %}
      workgroupBarrier();
{% for e in range([8, (size + 3) // 4] | min) %}
      {
        {% for i in range(4) %}let q{{ i }} = near[(y + {{ 8 * i }}) * 9 + {{ e }}]; let k{{ i }} = far[(x + {{ 8 * i }}) * 9 + {{ e }}]; {% endfor %}

{% for i in range(4) %}
        {% for j in range(4) %}dot{{ i }}{{ j }} = {% for c in "xyzw" %}fma(q{{ i }}.{{ c }}, k{{ j }}.{{ c }}, {% endfor %}dot{{ i }}{{ j }})))); {% endfor %}

{% endfor %}
      }
{% endfor %}
      workgroupBarrier();
    }
{% for i in range(4) %}
    {
      let position = min(past + s{{ i }}, length - 1);
{% for j in range(4) %}
      let at{{ j }} = start + x + {{ 8 * j }};
      let seen{{ j }} = at{{ j }} >= {{ first_key(g, "position") }} && at{{ j }} {{ "<= position" if g.causal else "< length" }};
{% endfor %}
      weights[(y + {{ 8 * i }}) * 9 + x] = vec4f({% for j in range(4) %}select({{ HIDDEN }}, {{ score("dot%d%d" % (i, j), g, has_bias, "b, h, s%d, min(at%d, length - 1)" % (i, j)) }}, seen{{ j }}){{ "" if loop.last else ", " }}{% endfor %});
    }
{% endfor %}
    workgroupBarrier();
    if (thread < 32) {
      var higher = peak;
{% for e in range(8) %}
      { let w = weights[thread * 9 + {{ e }}]; higher = max(max(higher, max(w.x, w.y)), max(w.z, w.w)); }
{% endfor %}
      factors[thread] = exp(peak - higher);
      mass *= exp(peak - higher);
      peak = higher;
{% for e in range(8) %}
      {
        let w = weights[thread * 9 + {{ e }}];
        let p = vec4f(exp(w.x - peak), exp(w.y - peak), exp(w.z - peak), exp(w.w - peak));
        weights[thread * 9 + {{ e }}] = p;
        mass += (p.x + p.y) + (p.z + p.w);
      }
{% endfor %}
    }
{% for c in range(chunks) %}
    {
{% set tile = "near" if c % 2 else "far" %}
{% for i in range(4) %}
      {{ tile }}[(y + {{ 8 * i }}) * 9 + x] = {{ four("value", "t%d" % i, "4 * x + %d" % (32 * c)) }};
{% endfor %}
      workgroupBarrier();
      {% for i in range(4) %}out{{ c }}_{{ i }} = factors[y + {{ 8 * i }}] * out{{ c }}_{{ i }}; {% endfor %}

      for (var pair = 0; pair < 8; pair += 2) {
{% for e in range(2) %}
        {
          {% for i in range(4) %}let p{{ i }} = weights[(y + {{ 8 * i }}) * 9 + pair + {{ e }}]; let v{{ i }} = {{ tile }}[(pair + {{ e + 8 * i }}) * 9 + x]; {% endfor %}

{% for i in range(4) %}
          {% for j in range(4) %}out{{ c }}_{{ i }} += p{{ i }}.{{ "xyzw"[j] }} * v{{ j }}; {% endfor %}

{% endfor %}
        }
{% endfor %}
      }
    }
{% endfor %}
    workgroupBarrier();
  }
  if (thread < 32) { factors[thread] = select(0.0f, 1.0f / mass, mass > 0.0f); }
  workgroupBarrier();
{% for i in range(4) %}
  if (top + y + {{ 8 * i }} < SEQUENCE) {
{% for c in range(chunks) %}{% for j in range(4) %}
    if (4 * x < {{ size - 32 * c - j }}) { put(b, top + y + {{ 8 * i }}, h, 4 * x + {{ 32 * c + j }}, out{{ c }}_{{ i }}.{{ "xyzw"[j] }} * factors[y + {{ 8 * i }}]); }
{% endfor %}{% endfor %}
  }
{% endfor %}
