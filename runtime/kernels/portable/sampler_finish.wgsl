// Chooses the token from summaries, which is [row, split, field], and from sampler_draw's lists in `undecided`.
// It writes the token to `drawn` and, with its log-probabilities, to `result`. That of a lone row goes into `counts`.
// One workgroup owns a row. The cut is accumulated in integers, and the softmax's sum in float32.
{% from "portable/macros.wgsl" import add, all_reduce, arg_max %}
{% import "portable/sampler_macros.wgsl" as sampler %}
  {{ shared("scores", "u32", threads) }}
  {{ shared("tokens", "i32", threads) }}
  {{ shared("scratch", "f32", threads) }}
  {{ shared("high_words", "atomic<u32>", 256) }}
  {{ shared("low_words", "atomic<u32>", 256) }}
  {{ shared("runs", "f32", 16) }}
  {{ shared("best_listed", "atomic<u32>", 1) }}
  if (ACTIVE == 0) { return; }
{{ sampler.locate(max_rows, 1, num_splits, summary) }}
{{ sampler.load_settings(setting_words) }}
  let record = row * {{ record_words }};
  let has_split = thread < {{ num_splits }};
  let own = row_summaries + min(thread, {{ num_splits - 1 }}) * {{ summary.words }};
  if (thread == 0) { atomicStore(&best_listed[0], 0u); }
  var best = u32(summaries[own + {{ summary.top_key }}]);
  var token = summaries[own + {{ summary.top_token }}];
{{ arg_max(threads) }}
  let top_key = scores[0];
  let is_valid = top_key != 0u && top_key != {{ sampler.INVALID }};
  var chosen = tokens[0];

  if (temperature > 0.0f) {
    best = u32(summaries[own + {{ summary.drawn_key }}]);
    token = summaries[own + {{ summary.drawn_token }}];
    if (has_split) { atomicMax(&best_listed[0], u32(summaries[own + {{ summary.undecided_key }}])); }
    workgroupBarrier();
{{ arg_max(threads) }}
    chosen = tokens[0];
  }

  if (top_k > 0 || top_p < 1.0f) {
    best = scores[0];
    token = chosen;
    // The exact cut matters only if an undecided token would win. Otherwise the lists count as empty.
    let split = thread / {{ lanes_per_split }};
    let own_list = (row * {{ num_splits }} + split) * {{ tokens_per_split }};
    let lane = thread % {{ lanes_per_split }};
    var num_entries = 0;
    if (is_valid && split < {{ num_splits }} && atomicLoad(&best_listed[0]) >= best) {
      num_entries = summaries[row_summaries + split * {{ summary.words }} + {{ summary.num_undecided }}];
    }
    let has_every_key = num_entries > {{ list_capacity }};
    if (has_every_key) { num_entries = {{ tokens_per_split }}; }
    let top_score = {{ sampler.value_of("top_key") }};
    let kept_mass = from_bits(u32(summaries[row_summaries + {{ summary.kept_mass }}]));
    let last_shift = select(0, {{ last_raw_shift }}, biased == 0 && penalised == 0);

    // A radix select, a byte at a time: by count in stage 0, and then by mass in stage 1. Bin 0 has the best keys.
    var cut = 1u;
    for (var stage = i32(top_k == 0); stage <= i32(top_p < 1.0f); stage++) {
      var goal = f32(top_k - summaries[row_summaries + {{ summary.kept_count }}]);
      var prefix = 0u;
      for (var shift = 24; shift >= last_shift; shift -= 8) {
        atomicStore(&high_words[thread], 0u);
        atomicStore(&low_words[thread], 0u);
        workgroupBarrier();
        // Close keys share their first bytes, so an invocation adds up neighbours in one bin before it adds to that.
        var open_bin = 0u;
        var open_high = 0u;
        var open_low = 0u;
        for (var entry = lane; entry < num_entries; entry += {{ lanes_per_split }}) {
          let key = u32(undecided[own_list + entry]);
          if (key < cut || ((key ^ prefix) >> u32(shift)) > 255u) { continue; }
          let bin = (~key >> u32(shift)) & 255u;
          if (bin != open_bin) {
            if ((open_high | open_low) != 0u) {
{{ sampler.add_fixed_point("open_bin", "open_high", "open_low") }}
            }
            open_bin = bin;
            open_high = 0u;
            open_low = 0u;
          }
          let gap = {{ sampler.gap_below_top(sampler.value_of("key")) }};
          let weight = select({{ sampler.mass_of("gap") }}, 1.0f, stage == 0);
{{ sampler.to_fixed_point("weight") }}
          open_low += low;
          open_high += high + u32(open_low < low);
        }
        if ((open_high | open_low) != 0u) {
{{ sampler.add_fixed_point("open_bin", "open_high", "open_low") }}
        }
        workgroupBarrier();
        scratch[thread] = {{ sampler.from_fixed_point("thread") }};
        workgroupBarrier();
        if (thread < 16) {
{{ sampler.sum_of_16("run", "scratch", "thread * 16") }}
          runs[thread] = run;
        }
        workgroupBarrier();
        if (stage == 1 && shift == 24) {
{{ sampler.sum_of_16("listed_mass", "runs", 0) }}
          let row_mass = from_bits(u32(summaries[row_summaries + {{ summary.row_mass }}]));
          goal = select(row_mass, kept_mass + listed_mass, top_k > 0);
          goal = top_p * goal - kept_mass;
        }
        var found = 0;
{{ sampler.descend("runs") }}
{{ sampler.descend("scratch") }}
        prefix |= u32(255 - found) << u32(shift);
      }
      cut = max(cut, prefix);
    }

{{ sampler.start_noise() }}
    for (var entry = lane; entry < num_entries; entry += {{ lanes_per_split }}) {
      let key = u32(undecided[own_list + entry]);
      let gap = {{ sampler.gap_below_top(sampler.value_of("key")) }};
      if (key < cut || gap > max_gap) { continue; }
      var id = {{ sampler.token_at("split", "entry", threads, num_splits) }};
      if (!has_every_key) { id = undecided[own_list + {{ list_capacity }} + entry]; }
{{ sampler.add_noise("id", "gap") }}
      if (noisy_key > best || (noisy_key == best && id < token)) {
        best = noisy_key;
        token = id;
      }
    }
    workgroupBarrier();
{{ arg_max(threads) }}
    chosen = tokens[0];
  }

  chosen = select(-1, chosen, is_valid);
  if (thread == 0) {
    result[record + {{ reported.token }}] = chosen;
{% if max_rows > 1 %}
    drawn[row] = chosen;
{% else %}
    drawn[0] = max(chosen, 0);
    if (penalised != 0 && chosen >= 0) { counts[chosen] += 2; }
    afterwards();
{% endif %}
  }
  if (logprobs < 0) { return; }

  // Merge the splits' sorted lists of raw logits. The first round also finds the maximum, and with it the softmax.
  var taken = 0;
  var raw_top = 0.0f;
  var log_total = 0.0f;
  for (var rank = 0; rank < max(logprobs, 1); rank++) {
    best = select(0u, u32(summaries[own + {{ summary.raw_keys }} + taken]), has_split);
    token = select(-1, summaries[own + {{ summary.raw_tokens }} + taken], has_split);
    workgroupBarrier();
{{ arg_max(threads) }}
    let raw_key = scores[0];
    let raw = {{ sampler.value_of("raw_key") }};
    if (token == tokens[0]) { taken++; }
    if (rank == 0) {
      raw_top = raw;
      var total = 0.0f;
      if (best != 0u) {
        let split_top = {{ sampler.value_of("best") }};
        total = from_bits(u32(summaries[own + {{ summary.raw_mass }}])) * exp(max(split_top - raw_top, -80.0f));
      }
{{ all_reduce("total", add, threads) }}
      log_total = log(total);
    }
    if (thread == 0) {
      result[record + {{ reported.top_tokens }} + rank] = tokens[0];
      result[record + {{ reported.top_logprobs }} + rank] = i32(to_bits((raw - raw_top) - log_total));
    }
  }
  if (thread == 0) {
    result[record + {{ reported.logprob }}] = i32(to_bits((logit(row, max(chosen, 0)) - raw_top) - log_total));
  }
