// For top-k and top-p: the count and the mass of each split's tokens, by their gap below the row's best score.
// Both go to summaries, which is [row, split, field], as 256 bins and then the sums of their 16 runs of 16.
// A workgroup owns a split, and an invocation writes a bin. Bins are accumulated in integers, and runs in float32.
{% import "portable/sampler_macros.wgsl" as sampler %}
  {{ shared("tallies", "atomic<u32>", 256) }}
  {{ shared("high_words", "atomic<u32>", 256) }}
  {{ shared("low_words", "atomic<u32>", 256) }}
  {{ shared("bin_counts", "f32", 256) }}
  {{ shared("bin_masses", "f32", 256) }}
  if (ACTIVE == 0) { return; }
{{ sampler.locate(max_rows, num_splits, num_splits, summary) }}
{{ sampler.load_settings(setting_words) }}
  if (top_k == 0 && top_p >= 1.0f) { return; }
  atomicStore(&tallies[thread], 0u);
  atomicStore(&high_words[thread], 0u);
  atomicStore(&low_words[thread], 0u);
{{ sampler.load_top_score(shared, summary, num_splits) }}
  {% call sampler.each_token(threads, num_splits, cuda) %}
{{ sampler.load_score("id") }}
    if (key == 0u) { continue; }
    let gap = {{ sampler.gap_below_top("score") }};
    let bin = {{ sampler.bin_of("gap") }};
    if (top_k > 0) { atomicAdd(&tallies[bin], 1u); }
    if (top_p < 1.0f) {
{{ sampler.to_fixed_point(sampler.mass_of("gap")) }}
{{ sampler.add_fixed_point("bin", "high", "low") }}
    }
  {% endcall %}
  workgroupBarrier();

  let own = group * {{ summary.words }};
  bin_counts[thread] = f32(atomicLoad(&tallies[thread]));
  bin_masses[thread] = {{ sampler.from_fixed_point("thread") }};
  summaries[own + {{ summary.bin_counts }} + thread] = i32(to_bits(bin_counts[thread]));
  summaries[own + {{ summary.bin_masses }} + thread] = i32(to_bits(bin_masses[thread]));
  workgroupBarrier();
  if (thread < 16) {
{{ sampler.sum_of_16("run_count", "bin_counts", "thread * 16") }}
{{ sampler.sum_of_16("run_mass", "bin_masses", "thread * 16") }}
    summaries[own + {{ summary.bin_counts }} + 256 + thread] = i32(to_bits(run_count));
    summaries[own + {{ summary.bin_masses }} + 256 + thread] = i32(to_bits(run_mass));
  }
