// The best token of one share of a row of logit(row, token). Sampling adds Gumbel noise, which turns an argmax into a
// draw from the softmax; runtime/generation/sampling.py computes the same noise. A workgroup owns a share.
{% from "portable/macros.wgsl" import arg_max %}
{% macro mix(x) %}
      {{ x }} = ({{ x }} ^ ({{ x }} >> 16u)) * 0x7feb352du;
      {{ x }} = ({{ x }} ^ ({{ x }} >> 15u)) * 0x846ca68bu;
      {{ x }} = {{ x }} ^ ({{ x }} >> 16u);
{% endmacro %}
  {{ shared("scores", "f32", threads) }}{{ shared("tokens", "i32", threads) }}
  let row = group / {{ shares }};
  let heat = temperature();
  var stream = u32(seed(row)) + u32(position(row)) * 0x9e3779b9u;
{{ mix("stream") }}
  var best = -3.4e38f;
  var token = -1;
  for (var i = group % {{ shares }} * {{ threads }} + thread; i < VOCABULARY; i += {{ shares * threads }}) {
    var score = logit(row, i);
{% if filtered %}
    let kept = select(~to_bits(score), to_bits(score) | 0x80000000u, to_bits(score) < 0x80000000u) >= u32(cuts[row]);
{% endif %}
    if (heat > 0.0f) {
      var noise = u32(i);
{{ mix("noise") }}
      noise = noise ^ stream;
{{ mix("noise") }}
      score = score - heat * log(max(-log((f32(noise >> 9u) + 0.5f) / 8388608.0f), 5e-8f));
    }
    if ({{ "kept && " if filtered else "" }}!is_nan(score) && score > best) {
      best = score;
      token = i;
    }
  }
{{ arg_max(threads) }}
  if (thread == 0) {
    best_scores[group] = scores[0];
    best_tokens[group] = tokens[0];
  }
