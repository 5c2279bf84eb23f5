{# What the sampler's kernels share. runtime/plan/lower/sampler/ has the method and the layouts.

   A score is a logit after the bias and the penalties. Its key is an unsigned integer that sorts as it does. Key 0 is
   a token that cannot be drawn, and INVALID one whose logit is NaN or +inf, so that it reaches the row's maximum. #}
{% from "portable/macros.wgsl" import hash, ordered_bits %}
{% set INVALID = "0xffffffffu" %}
{% set LARGEST = "3.4028234e38f" %}

{# Declares the `row` of logits that the workgroup serves, its `own_split` of that, and where the row's summaries start.
   Row r follows the first r drafted tokens. #}
{% macro locate(rows, groups_per_row, num_splits, summary) %}
  let row = {{ "group / %d" % groups_per_row if rows > 1 else 0 }};
  let own_split = group - row * {{ groups_per_row }};
  let row_summaries = row * {{ num_splits * summary.words }};
{% endmacro %}

{# Declares each setting under its name. They are read-only, so a barrier may depend on them. #}
{% macro load_settings(setting_words) %}
{% for name, is_float in setting_words %}
{% if is_float %}
  let {{ name }} = from_bits(u32(settings[{{ loop.index0 }}]));
{% else %}
  let {{ name }} = settings[{{ loop.index0 }}];
{% endif %}
{% endfor %}
{% endmacro %}

{# Both zeros get one key. #}
{% macro key_of(x) -%}
  select({{ ordered_bits(x) }}, 0x80000000u, to_bits({{ x }}) == 0x80000000u)
{%- endmacro %}

{% macro value_of(key) -%}
  from_bits(select(~{{ key }}, {{ key }} & 0x7fffffffu, {{ key }} >= 0x80000000u))
{%- endmacro %}

{% macro is_minus_infinity(x) %}(to_bits({{ x }}) == 0xff800000u){% endmacro %}

{# It also keeps a compiler from merging two steps, so that every kernel rounds a score alike. #}
{% macro saturated(x) %}min(max({{ x }}, -{{ LARGEST }}), {{ LARGEST }}){% endmacro %}

{# Runs its body for each of this invocation's tokens, with the token's `id` and its `raw` logit. Splits take turns, so
   that each has some of the likely ones. On CUDA eight loads are in flight at once. #}
{% macro each_token(threads, num_splits, cuda) %}
{% set stride = threads * num_splits %}
{% if cuda %}
  for (var first_id = own_split * {{ threads }} + thread; first_id < VOCABULARY; first_id += {{ 8 * stride }}) {
    f32 loaded[8];
#pragma unroll
    for (var load = 0; load < 8; load++) {
      loaded[load] = logit(row, min(first_id + load * {{ stride }}, VOCABULARY - 1));
    }
#pragma unroll
    for (var load = 0; load < 8; load++) {
      let id = first_id + load * {{ stride }};
      let raw = loaded[load];
      if (id >= VOCABULARY) { break; }
{{ caller() }}
    }
  }
{% else %}
  for (var id = own_split * {{ threads }} + thread; id < VOCABULARY; id += {{ stride }}) {
    let raw = logit(row, id);
{{ caller() }}
  }
{% endif %}
{% endmacro %}

{# A split's token number `entry`. The last ones may lie past the vocabulary. #}
{% macro token_at(split, entry, threads, num_splits) -%}
  ({{ entry }} / {{ threads }} * {{ num_splits }} + {{ split }}) * {{ threads }} + {{ entry }} % {{ threads }}
{%- endmacro %}

{# Declares the `score` and the `key` of a token, from its `raw` logit. #}
{% macro load_score(token) %}
    var score = raw;
    var dropped = {{ is_minus_infinity("raw") }};
    if (biased != 0) {
      let offset = bias[{{ token }}];
      dropped = dropped || {{ is_minus_infinity("offset") }};
      score = {{ saturated("score + offset") }};
    }
    if (masked != 0) {
      let word = allowed[row * ((VOCABULARY + 31) / 32) + {{ token }} / 32];
      dropped = dropped || ((u32(word) >> u32({{ token }} % 32)) & 1u) == 0u;
    }
    if (penalised != 0) {
      let seen = counts[{{ token }}] + 2 * times_drafted(row, {{ token }});
      if (seen > 0) {
        score = {{ saturated("select(score / repetition_penalty, score * repetition_penalty, score < 0.0f)") }};
      }
      if (seen > 1) {
        score = {{ saturated("score - " ~ saturated("frequency_penalty * f32(seen / 2)")) }};
        score = {{ saturated("score - presence_penalty") }};
      }
    }
    var key = select({{ key_of("score") }}, 0u, dropped);
    if (is_nan(raw) || to_bits(raw) == 0x7f800000u) { key = {{ INVALID }}; }
{% endmacro %}

{# Declares `top_score`, the greatest of the row. #}
{% macro load_top_score(shared, summary, num_splits) %}
  {{ shared("greatest", "atomic<u32>", 1) }}
  if (thread == 0) { atomicStore(&greatest[0], 0u); }
  workgroupBarrier();
  if (thread < {{ num_splits }}) {
    atomicMax(&greatest[0], u32(summaries[row_summaries + thread * {{ summary.words }} + {{ summary.top_key }}]));
  }
  workgroupBarrier();
  let top_key = atomicLoad(&greatest[0]);
  let top_score = {{ value_of("top_key") }};
{% endmacro %}

{% macro gap_below_top(score) %}min(max(top_score - {{ score }}, 0.0f), {{ LARGEST }}){% endmacro %}

{# One of 256 bins, 16 for each doubling of the gap from 2^-6 to 2^10. A lower score never has an earlier bin. #}
{% macro bin_of(gap) %}i32(min((to_bits({{ gap }} + 0.015625f) - 0x3c800000u) >> 19u, 255u)){% endmacro %}

{# A token's probability, as a share of the likeliest token's. #}
{% macro mass_of(gap) %}exp(-min({{ gap }} / temperature, 80.0f)){% endmacro %}

{# Masses are added in fixed point, in which the order does not matter. A high word counts in 2^-8, and a low word
   in 2^-40. This declares those two words of a mass from 0 to 1. #}
{% macro to_fixed_point(mass) %}
      let scaled = {{ mass }} * 256.0f;
      let high = u32(scaled);
      let low = u32((scaled - floor(scaled)) * 4294967296.0f);
{% endmacro %}

{# Adds to a bin of the workgroup arrays `high_words` and `low_words`. #}
{% macro add_fixed_point(bin, high, low) %}
      {
        let earlier = atomicAdd(&low_words[{{ bin }}], {{ low }});
        let carried = {{ high }} + u32(earlier + {{ low }} < earlier);
        if (carried != 0u) { atomicAdd(&high_words[{{ bin }}], carried); }
      }
{% endmacro %}

{% macro from_fixed_point(bin) -%}
  (f32(atomicLoad(&high_words[{{ bin }}])) + f32(atomicLoad(&low_words[{{ bin }}])) / 4294967296.0f) / 256.0f
{%- endmacro %}

{# Declares `name` as the sum of 16 elements of a workgroup array. #}
{% macro sum_of_16(name, array, first, step=1) %}
      var {{ name }} = 0.0f;
      for (var i = 0; i < 16; i++) { {{ name }} += {{ array }}[{{ first }} + i * {{ step }}]; }
{% endmacro %}

{# A goal so small that only the first bin that holds anything has less before it. #}
{% set LEAST_GOAL = "1e-30f" %}

{# Appends a hexadecimal digit to `found`. Of the 16 weights that start at 16 times `found`, it takes the last that is
   not zero and has less than `goal` before it. What lies before that one comes off the goal. #}
{% macro descend(weights) %}
        {
          let start = found * 16;
          var left = max(goal, {{ LEAST_GOAL }});
          found = start;
          for (var i = 0; i < 16; i++) {
            if ({{ weights }}[start + i] > 0.0f && left > 0.0f) {
              found = start + i;
              goal = left;
            }
            left -= {{ weights }}[start + i];
          }
        }
{% endmacro %}

{# Declares `stream`, from which the noise of this step follows. #}
{% macro start_noise() %}
      var stream = u32(seed) + u32(POSITION + row) * 0x9e3779b9u;
{{ hash("stream") }}
{% endmacro %}

{# Declares `noisy_key`, of a token's score plus its Gumbel noise. The greatest is a draw from the softmax. The winners
   have a uniform number near 1, where a device's logarithm is coarse, so a series takes its place there. #}
{% macro add_noise(token, gap) %}
      var noise = u32({{ token }});
{{ hash("noise") }}
      noise = noise ^ stream;
{{ hash("noise") }}
      let chance = (f32(noise >> 9u) + 0.5f) / 8388608.0f;
      let rest = (f32(~noise >> 9u) + 0.5f) / 8388608.0f;
      let series = rest * (1.0f + rest * (0.5f + rest * (0.33333334f + rest * 0.25f)));
      let noisy = -{{ gap }} - temperature * log(select(-log(chance), series, rest < 0.03f));
      let noisy_key = {{ key_of("noisy") }};
{% endmacro %}
