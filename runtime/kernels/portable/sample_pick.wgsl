// The best token of each split of a row of logit(row, token), written to best_scores and best_tokens as [row, split].
// A workgroup owns a split, and compares in float32. Sampling adds Gumbel noise, which turns an argmax into a draw
// from the softmax; runtime/generation/sampling.py computes the same noise.
{% from "portable/macros.wgsl" import arg_max, hash, ordered_bits %}
  {{ shared("scores", "f32", threads) }}
  {{ shared("tokens", "i32", threads) }}
  let row = group / {{ num_splits }};
  let noise_scale = temperature();
  var stream = u32(seed(row)) + u32(position(row)) * 0x9e3779b9u;
{{ hash("stream") }}
  var best = -3.4e38f;
  var token = -1;
  for (var i = group % {{ num_splits }} * {{ threads }} + thread; i < VOCABULARY; i += {{ threads_per_row }}) {
    var score = logit(row, i);
{% if filtered %}
    let kept = {{ ordered_bits("score") }} >= u32(cuts[row]);
{% endif %}
    if (noise_scale > 0.0f) {
      var noise = u32(i);
{{ hash("noise") }}
      noise = noise ^ stream;
{{ hash("noise") }}
      score = score - noise_scale * log(max(-log((f32(noise >> 9u) + 0.5f) / 8388608.0f), 5e-8f));
    }
    if ({% if filtered %}kept && {% endif %}!is_nan(score) && score > best) {
      best = score;
      token = i;
    }
  }
{{ arg_max(threads) }}
  if (thread == 0) {
    best_scores[group] = scores[0];
    best_tokens[group] = tokens[0];
  }
