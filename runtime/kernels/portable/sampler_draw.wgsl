// Draws from the tokens of each split that are certainly kept, and lists those in the bins where the cut may lie.
// The draw goes to summaries, which is [row, split, field]. `undecided` is [row, split, (keys, tokens), entry].
// Its entries are in any order. A split with too many has a key for each of its tokens, which is 0 if not listed.
// A workgroup owns a split. Each finds the same bins, by adding the splits' histograms in float32 in a fixed order.
{% from "portable/macros.wgsl" import arg_max %}
{% import "portable/sampler_macros.wgsl" as sampler %}
  {{ shared("scores", "u32", threads) }}
  {{ shared("tokens", "i32", threads) }}
  {{ shared("partial_counts", "f32", 256) }}
  {{ shared("partial_masses", "f32", 256) }}
  {{ shared("merged_counts", "f32", 16) }}
  {{ shared("merged_masses", "f32", 16) }}
  {{ shared("num_listed", "atomic<u32>", 1) }}
  {{ shared("best_listed", "atomic<u32>", 1) }}
  if (ACTIVE == 0) { return; }
{{ sampler.locate(max_rows, num_splits, num_splits, summary) }}
{{ sampler.load_settings(setting_words) }}
  if (temperature == 0.0f) { return; }
  if (thread == 0) {
    atomicStore(&num_listed[0], 0u);
    atomicStore(&best_listed[0], 0u);
  }
{{ sampler.load_top_score(shared, summary, num_splits) }}

  // Stage 0 finds the bin of the k-th token, and stage 1 the bin in which the mass reaches p. The mass that top-k
  // keeps is not known yet, so stage 1 takes that of the bins before the k-th token's, and may stop early.
  var first_bin = 256;
  var last_bin = 256;
  var count_before = 0.0f;
  var mass_before = 0.0f;
  var row_mass = 0.0f;
  for (var stage = i32(top_k == 0); stage <= i32(top_p < 1.0f); stage++) {
    var goal = select(top_p * mass_before, f32(top_k), stage == 0);
    var found = 0;
    count_before = 0.0f;
    mass_before = 0.0f;
    // Level 0 chooses one of the 16 runs, and level 1 one of its bins.
    for (var level = 0; level < 2; level++) {
      let item = select(found * 16, 256, level == 0) + thread % 16;
      var count = 0.0f;
      var mass = 0.0f;
      for (var split = thread / 16; split < {{ num_splits }}; split += 16) {
        let record = row_summaries + split * {{ summary.words }};
        count += from_bits(u32(summaries[record + {{ summary.bin_counts }} + item]));
        mass += from_bits(u32(summaries[record + {{ summary.bin_masses }} + item]));
      }
      partial_counts[thread] = count;
      partial_masses[thread] = mass;
      workgroupBarrier();
      if (thread < 16) {
{{ sampler.sum_of_16("merged_count", "partial_counts", "thread", 16) }}
{{ sampler.sum_of_16("merged_mass", "partial_masses", "thread", 16) }}
        merged_counts[thread] = merged_count;
        merged_masses[thread] = merged_mass;
      }
      workgroupBarrier();
      if (top_k == 0 && level == 0) {
{{ sampler.sum_of_16("total", "merged_masses", 0) }}
        row_mass = total;
        goal = top_p * total;
      }
      goal = max(goal, {{ sampler.LEAST_GOAL }});
      // The last one that holds anything, and has less than the goal before it.
      let start = found * 16;
      found = start;
      count = count_before;
      mass = mass_before;
      for (var i = 0; i < 16; i++) {
        let held = select(merged_masses[i], merged_counts[i], stage == 0);
        if (held > 0.0f && select(mass, count, stage == 0) < goal) {
          found = start + i;
          count_before = count;
          mass_before = mass;
        }
        count += merged_counts[i];
        mass += merged_masses[i];
      }
    }
    last_bin = select(max(last_bin, found), found, last_bin == 256);
    first_bin = found;
  }

{{ sampler.start_noise() }}
  let own_list = group * {{ tokens_per_split }};
  var best = 0u;
  var token = -1;
  var own_best_listed = 0u;
  {% call sampler.each_token(threads, num_splits, cuda) %}
{{ sampler.load_score("id") }}
    let gap = {{ sampler.gap_below_top("score") }};
    let bin = {{ sampler.bin_of("gap") }};
    if (key == 0u || bin > last_bin) { continue; }
    if (bin >= first_bin) {
      let entry = i32(atomicAdd(&num_listed[0], 1u));
      if (entry < {{ list_capacity }}) {
        undecided[own_list + entry] = i32(key);
        undecided[own_list + {{ list_capacity }} + entry] = id;
      }
    }
    if (gap > max_gap) { continue; }
{{ sampler.add_noise("id", "gap") }}
    if (bin >= first_bin) {
      own_best_listed = max(own_best_listed, noisy_key);
    } else if (noisy_key > best) {
      best = noisy_key;
      token = id;
    }
  {% endcall %}
  if (own_best_listed != 0u) { atomicMax(&best_listed[0], own_best_listed); }
{{ arg_max(threads) }}
  if (thread == 0) {
    let own = group * {{ summary.words }};
    summaries[own + {{ summary.drawn_key }}] = i32(scores[0]);
    summaries[own + {{ summary.drawn_token }}] = tokens[0];
    summaries[own + {{ summary.num_undecided }}] = i32(atomicLoad(&num_listed[0]));
    summaries[own + {{ summary.undecided_key }}] = i32(atomicLoad(&best_listed[0]));
    summaries[own + {{ summary.kept_count }}] = i32(count_before);
    summaries[own + {{ summary.kept_mass }}] = i32(to_bits(mass_before));
    summaries[own + {{ summary.row_mass }}] = i32(to_bits(row_mass));
  }

  storageBarrier();
  if (atomicLoad(&num_listed[0]) <= {{ list_capacity }}u) { return; }
  for (var entry = thread; entry < {{ tokens_per_split }}; entry += {{ threads }}) {
    let place = {{ sampler.token_at("own_split", "entry", threads, num_splits) }};
    let id = min(place, VOCABULARY - 1);
    let raw = logit(row, id);
{{ sampler.load_score("id") }}
    let bin = {{ sampler.bin_of(sampler.gap_below_top("score")) }};
    undecided[own_list + entry] = i32(select(0u, key, place < VOCABULARY && bin >= first_bin && bin <= last_bin));
  }
