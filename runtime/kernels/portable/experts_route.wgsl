// Picks each token's experts from score(token, expert), and calls put(token, slot, expert, weight) for each, best
// first.
// A workgroup owns a token. An invocation ranks an expert by counting those that beat it, and the higher-numbered wins
// a tie. Weights are computed in float32.
{% from "portable/macros.wgsl" import ordered_bits %}
{% set experts = geometry.experts %}
  {{ shared("keys", "u32", experts) }}
  {{ shared("ranked", "f32", experts) }}
  {{ shared("picked", "i32", geometry.top_k) }}
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    let given = score(group, expert);
    let value = select(given, 0.0f, given == 0.0f);  // the two zeros tie
    keys[expert] = {{ ordered_bits("value") }};
  }
  workgroupBarrier();
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    let key = keys[expert];
    var rank = 0;
    for (var other = 0; other < {{ experts }}; other++) {
      let rival = keys[other];
      rank += i32(rival > key) + (i32(rival == key) & i32(other > expert));
    }
    ranked[rank] = {{ "router_weight" if geometry.has_router_weights else "score" }}(group, expert);
    if (rank < {{ geometry.top_k }}) { picked[rank] = expert; }
  }
  workgroupBarrier();

{% macro term(rank) -%}
  {% if geometry.has_router_weights %}ranked[{{ rank }}]{% else %}exp(ranked[{{ rank }}] - ranked[0]){% endif %}
{%- endmacro %}
  for (var slot = thread; slot < {{ geometry.top_k }}; slot += {{ threads }}) {
    var weight = {{ term("slot") }};
{% if summed %}
    var total = 0.0f;
    for (var rank = 0; rank < {{ summed }}; rank++) { total += {{ term("rank") }}; }
    weight = select(weight / total, 0.0f, total == 0.0f);
{% endif %}
    put(group, slot, integer(picked[slot]), weight);
  }
