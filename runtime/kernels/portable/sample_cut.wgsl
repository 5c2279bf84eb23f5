// The least logit(row, token) that top-k and then top-p keep, as an ordered integer. A workgroup owns a row, and finds
// the cut bit by bit from the top, so no sort is needed. Equal logits are kept or dropped together.
{% from "portable/macros.wgsl" import across %}
{% macro ordered(x) %}select(~to_bits({{ x }}), to_bits({{ x }}) | 0x80000000u, to_bits({{ x }}) < 0x80000000u){% endmacro %}
{% macro total_from(cut, weight) %}
    amount = 0.0f;
    for (var token = thread; token < VOCABULARY; token += {{ threads }}) {
      let x = logit(group, token);
      if ({{ ordered("x") }} >= {{ cut }}) { amount += {{ weight }}; }
    }
{{ across("amount", "{0} + {1}", "scratch", threads) }}
{% endmacro %}
{% macro raise_cut(weight) %}
    var found = 0u;
    for (var bit = 31; bit >= {{ 32 - bits }}; bit--) {
      let trial = found | (1u << u32(bit));
{{ total_from("max(trial, cut)", weight) }}
      if (amount >= wanted) { found = trial; }
    }
    cut = max(cut, found);
{% endmacro %}
  {{ shared("scratch", "f32", threads) }}
  var cut = 0u;
  var amount = 0.0f;
  if (top_k() > 0.0f) {
    let wanted = top_k();
{{ raise_cut("1.0f") }}
  }
  if (top_p() < 1.0f) {
    var peak = logit(group, 0);
    for (var token = thread; token < VOCABULARY; token += {{ threads }}) { peak = max(peak, logit(group, token)); }
{{ across("peak", "max({0}, {1})", "scratch", threads) }}
    let sharpness = 1.0f / temperature();
{{ total_from("cut", "exp((x - peak) * sharpness)") }}
    let wanted = top_p() * amount;
{{ raise_cut("exp((x - peak) * sharpness)") }}
  }
  if (thread == 0) { cuts[group] = i32(cut); }
