// The least logit(row, token) that top-k and then top-p keep, written to cuts[row] as an ordered integer.
// A workgroup owns a row, and finds the cut bit by bit from the top, so no sort is needed. Equal logits are kept or
// dropped together. Counts and probabilities are accumulated in float32.
{% from "portable/macros.wgsl" import add, all_reduce, maximum, ordered_bits %}
{# Sets `mass` to the sum of `weight` over the logits x that reach `cut`. #}
{% macro sum_mass(cut, weight) %}
    mass = 0.0f;
    for (var token = thread; token < VOCABULARY; token += {{ threads }}) {
      let x = logit(group, token);
      if ({{ ordered_bits("x") }} >= {{ cut }}) { mass += {{ weight }}; }
    }
{{ all_reduce("mass", add, threads) }}
{% endmacro %}
{# Raises the cut as far as leaves `min_mass` above it. #}
{% macro raise_cut(weight) %}
    var found = 0u;
    for (var bit = 31; bit >= {{ lowest_bit }}; bit--) {
      let trial = found | (1u << u32(bit));
{{ sum_mass("max(trial, cut)", weight) }}
      if (mass >= min_mass) { found = trial; }
    }
    cut = max(cut, found);
{% endmacro %}
  {{ shared("scratch", "f32", threads) }}
  var cut = 0u;
  var mass = 0.0f;
  if (top_k() > 0.0f) {
    let min_mass = top_k();
{{ raise_cut("1.0f") }}
  }
  if (top_p() < 1.0f) {
    var row_max = logit(group, 0);
    for (var token = thread; token < VOCABULARY; token += {{ threads }}) {
      row_max = max(row_max, logit(group, token));
    }
{{ all_reduce("row_max", maximum, threads) }}
    let inverse_temperature = 1.0f / temperature();
{{ sum_mass("cut", "exp((x - row_max) * inverse_temperature)") }}
    let min_mass = top_p() * mass;
{{ raise_cut("exp((x - row_max) * inverse_temperature)") }}
  }
  if (thread == 0) { cuts[group] = i32(cut); }
