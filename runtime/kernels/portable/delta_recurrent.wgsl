// The delta rule token by token, in float32. The state is [request, head, value channel, key channel].
// `lanes` invocations own one value channel and keep its state in registers for the whole request, so the past and
// the present may be one buffer. Queries, keys and gates pass through workgroup memory, `staged` tokens at a time.
{% from "portable/macros.wgsl" import head_sums, summed %}
{% set dk, dv, columns = g.key_size, g.value_size, threads // lanes %}
{% set wide = 4 if vectors else 1 %}
{% set loads = (dk + wide * lanes - 1) // (wide * lanes) %}
{% set padded = loads * wide * lanes %}
{% set own = [] %}{% for load in range(loads) %}{% for i in range(wide) %}{{ own.append(load * wide * lanes + i) or "" }}{% endfor %}{% endfor %}
{% set totals = ["read", "recalled", "overlap"] + (["query_size", "key_size"] if g.normalises else []) %}
{% macro vector(name) %}{{ "((float4*)%s)" % name if cuda else name }}{% endmacro %}
  {{ shared("queries", "f32", staged * padded) }}{{ shared("keys", "f32", staged * padded) }}{{ shared("values", "f32", staged * columns) }}
  {{ shared("decays", "f32", staged * (padded if g.per_key else 1)) }}{{ shared("betas", "f32", staged) }}
  {{ shared("parts", "f32", 64) if sums else "" }}{{ "" if shuffles else shared("scratch", "f32", threads * totals | length) }}
  let lane = thread % {{ lanes }};
  let base = group % {{ (dv + columns - 1) // columns }} * {{ columns }};
  let h = group / {{ (dv + columns - 1) // columns }} % {{ g.heads }};
  let b = group / {{ (dv + columns - 1) // columns * g.heads }};
  let real = base + thread / {{ lanes }} < {{ dv }};
  let column = min(base + thread / {{ lanes }}, {{ dv - 1 }});
  let row = ((b * {{ g.heads }} + h) * {{ dv }} + column) * {{ dk // wide }} + lane;
  let begin = first(b);
  let end = first(b + 1);
{% for load in range(loads) %}
  {% for i in range(wide) %}var s{{ load * wide * lanes + i }} = 0.0f; {% endfor %}

{% if has_state %}
  if (real && lane < {{ dk // wide - load * lanes }}) {
{% if vectors %}
    let four = {{ vector("present" if aliased else "past") }}[row + {{ load * lanes }}];
    {% for i in range(4) %}s{{ load * 4 * lanes + i }} = four.{{ "xyzw"[i] }}; {% endfor %}

{% else %}
    s{{ load * lanes }} = before(row + {{ load * lanes }});
{% endif %}
  }
{% endif %}
{% endfor %}
  for (var start = begin; start < end; start += {{ staged }}) {
    let count = min(end - start, {{ staged }});
{{ head_sums(sums, "parts", threads, dk, 1, ("query", "start, h / %d" % g.group), ("key", "start, h / %d" % g.group)) }}
{# Every load is issued before the first is used. #}
{% set rounds, value_rounds = (staged * padded + threads - 1) // threads, (staged * columns + threads - 1) // threads %}
{% for r in range(rounds) %}
    let n{{ r }} = start + min((thread + {{ r * threads }}) / {{ padded }}, count - 1);
    let d{{ r }} = (thread + {{ r * threads }}) % {{ padded }};
    let query{{ r }} = query(n{{ r }}, h / {{ g.group }}, min(d{{ r }}, {{ dk - 1 }}){{ summed(sums, "query", "parts", 0) }});
    let key{{ r }} = key(n{{ r }}, h / {{ g.group }}, min(d{{ r }}, {{ dk - 1 }}){{ summed(sums, "key", "parts", 1) }});
{% if g.per_key %}
    let decay{{ r }} = decay(n{{ r }}, h, min(d{{ r }}, {{ dk - 1 }}));
{% endif %}
{% endfor %}
{% for r in range(value_rounds) %}
    let value{{ r }} = value(start + min((thread + {{ r * threads }}) / {{ columns }}, count - 1), h, min(base + thread % {{ columns }}, {{ dv - 1 }}));
{% endfor %}
    if ({{ threads - 1 }} - thread < count) {
      let t = {{ threads - 1 }} - thread;
{% if not g.per_key %}
      decays[t] = {{ "exp(decay(start + t, h, 0))" if g.gated else "1.0f" }};
{% endif %}
      betas[t] = {{ "beta(start + t, h, 0)" if g.delta else "1.0f" }};
    }
{% for r in range(rounds) %}
    if (thread < {{ staged * padded - r * threads }}) {
      queries[thread + {{ r * threads }}] = select(0.0f, query{{ r }}, d{{ r }} < {{ dk }});
      keys[thread + {{ r * threads }}] = select(0.0f, key{{ r }}, d{{ r }} < {{ dk }});
{% if g.per_key %}
      decays[thread + {{ r * threads }}] = exp(decay{{ r }});
{% endif %}
    }
{% endfor %}
{% for r in range(value_rounds) %}
    if (thread < {{ staged * columns - r * threads }}) { values[thread + {{ r * threads }}] = value{{ r }}; }
{% endfor %}
    workgroupBarrier();
    for (var t = 0; t < count; t++) {
      let at = t * {{ padded }} + lane * {{ wide }};
      {% for name in totals %}var {{ name }} = 0.0f; {{ name }} = 0.0f; {% endfor %}

{% for d in own %}
      let k{{ d }} = keys[at + {{ d }}];
      let q{{ d }} = queries[at + {{ d }}];
{% if g.gated %}
      s{{ d }} *= decays[{{ "at + %d" % d if g.per_key else "t" }}];
{% endif %}
      read += s{{ d }} * q{{ d }}; recalled += s{{ d }} * k{{ d }}; overlap += q{{ d }} * k{{ d }};
{% if g.normalises %}
      query_size += q{{ d }} * q{{ d }}; key_size += k{{ d }} * k{{ d }};
{% endif %}
{% endfor %}
{% if shuffles %}
{% for name in totals %}{% for distance in (1, 2, 4) if distance < lanes %}
      {{ name }} += subgroupShuffleXor({{ name }}, {{ distance }}u);
{% endfor %}{% endfor %}
{% else %}
{% for name in totals %}
      scratch[{{ loop.index0 * threads }} + thread] = {{ name }};
{% endfor %}
      workgroupBarrier();
{% for name in totals %}{% set slot = loop.index0 %}
      {{ name }} = 0.0f{% for other in range(lanes) %} + scratch[{{ slot * threads + other }} + thread - lane]{% endfor %};
{% endfor %}
      workgroupBarrier();
{% endif %}
      let query_scale = {{ g.scale | f32 }}{{ " / sqrt(query_size + 1e-12f)" if g.normalises else "" }};
      let key_scale = 1.0f{{ " / sqrt(key_size + 1e-12f)" if g.normalises else "" }};
      let delta = betas[t] * (values[t * {{ columns }} + thread / {{ lanes }}]{{ " - recalled * key_scale" if g.delta else "" }});
      let change = delta * key_scale;
      {% for d in own %}s{{ d }} += change * k{{ d }}; {% endfor %}

      if (real && lane == 0) { put(start + t, h, column, query_scale * (read + change * overlap)); }
{% if g.capture %}
{% set widths = g.capture_widths %}
      let turn = start + t - begin;
      if (real && turn < captured(b)) {
        let notes = b * {{ g.capture * widths | sum }};
        if (lane == 0) { note(notes + {{ g.capture * (widths[0] + widths[1]) }} + (turn * {{ g.heads }} + h) * {{ dv }} + column, delta); }
{% if not g.per_key %}
        if (column == 0 && lane == 0) { note(notes + turn * {{ g.heads }} + h, decays[t]); }
{% endif %}
{% for d in own %}
        if (column == 0 && lane * {{ wide }} < {{ dk - d }}) {
{% if g.per_key %}
          note(notes + (turn * {{ g.heads }} + h) * {{ dk }} + lane * {{ wide }} + {{ d }}, decays[at + {{ d }}]);
{% endif %}
          if (h % {{ g.group }} == 0) { note(notes + {{ g.capture * widths[0] }} + (turn * {{ g.key_heads }} + h / {{ g.group }}) * {{ dk }} + lane * {{ wide }} + {{ d }}, k{{ d }} * key_scale); }
        }
{% endfor %}
      }
{% endif %}
    }
    workgroupBarrier();
  }
{% for load in range(loads) %}
  if (real && lane < {{ dk // wide - load * lanes }}) {
{% if vectors %}
    {{ vector("present") }}[row + {{ load * lanes }}] = vec4f({% for i in range(4) %}s{{ load * 4 * lanes + i }}{{ ", " if not loop.last }}{% endfor %});
{% else %}
    keep(row + {{ load * lanes }}, s{{ load * lanes }});
{% endif %}
  }
{% endfor %}
