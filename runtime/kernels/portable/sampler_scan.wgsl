// The best score of each split of logit(token), and its token, written to summaries as [row, split, field].
// For log-probabilities it adds the split's likeliest raw logits, in order, and the sum of its softmax.
// A workgroup owns a split. It compares keys, and accumulates in float32.
{% from "portable/macros.wgsl" import add, all_reduce, arg_max %}
{% import "portable/sampler_macros.wgsl" as sampler %}
  {{ shared("scores", "u32", threads) }}
  {{ shared("tokens", "i32", threads) }}
  {{ shared("scratch", "f32", threads) }}
  if (ACTIVE == 0) { return; }
{{ sampler.locate(max_rows, num_splits, num_splits, summary) }}
{{ sampler.load_settings(setting_words) }}
  let own = group * {{ summary.words }};
  var best = 0u;
  var token = -1;
  {% call sampler.each_token(threads, num_splits, cuda) %}
{{ sampler.load_score("id") }}
    if (key > best) {
      best = key;
      token = id;
    }
  {% endcall %}
{{ arg_max(threads) }}
  if (thread == 0) {
    summaries[own + {{ summary.top_key }}] = i32(scores[0]);
    summaries[own + {{ summary.top_token }}] = tokens[0];
  }
  if (logprobs < 0) { return; }

  // Each round takes the best that is left, and only the invocation that offered it looks for another.
  var taken_key = 0xffffffffu;
  var taken_token = -1;
  var raw_top_key = 0u;
  for (var rank = 0; rank < max(logprobs, 1); rank++) {
    if (rank == 0 || token == taken_token) {
      best = 0u;
      token = -1;
      {% call sampler.each_token(threads, num_splits, cuda) %}
        let key = select({{ sampler.key_of("raw") }}, 0u, {{ sampler.is_minus_infinity("raw") }});
        if (key > best && (key < taken_key || (key == taken_key && id > taken_token))) {
          best = key;
          token = id;
        }
      {% endcall %}
    }
    workgroupBarrier();
{{ arg_max(threads) }}
    taken_key = scores[0];
    taken_token = tokens[0];
    raw_top_key = max(raw_top_key, taken_key);
    if (thread == 0) {
      summaries[own + {{ summary.raw_keys }} + rank] = i32(taken_key);
      summaries[own + {{ summary.raw_tokens }} + rank] = taken_token;
    }
  }

  let raw_top = {{ sampler.value_of("raw_top_key") }};
  var total = 0.0f;
  {% call sampler.each_token(threads, num_splits, cuda) %}
    if (!{{ sampler.is_minus_infinity("raw") }}) { total += exp(max(raw - raw_top, -80.0f)); }
  {% endcall %}
{{ all_reduce("total", add, threads) }}
  if (thread == 0) { summaries[own + {{ summary.raw_mass }}] = i32(to_bits(total)); }
