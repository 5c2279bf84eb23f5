// Decode attention: rotates each request's new token, appends it, and attends, in one launch and in float32.
// keys and values are [batch, kv heads, capacity, D]. A block owns every SPLITS-th tile of one KV head, and reads it
// once for HEADS query heads. partials is [tokens, heads, SPLITS, D + 2]: the weighted sum of values, the maximum score
// and the softmax denominator. The block that finishes last merges them, always in the same order.
// With several new tokens, each one's query heads count as further heads of the group, and see the keys up to its own.
{% from "portable/macros.wgsl" import first_key, FLOOR %}
{% from main_loop import define_load_tile, attend %}
{% from "cuda/decode_listed.cu" import prefetch_rows, look_up_row %}
{# Merges partial results into `results`. It loads `batch` rows at once, of which the first `count` are real. `row` is
   the address of row j. #}
{% macro merge(batch, count, row, load) %}
    float2 stats[{{ batch }}],
           pairs[{{ batch }}][OUTPUTS / 2];
    f32 new_max = merged_max;
#pragma unroll
    for (int j = 0; j < {{ batch }}; j++) {
      stats[j] = {{ load }}((const float2*)({{ row }} + D)),
      new_max = max(new_max, stats[j].x);
#pragma unroll
      for (int i = 0; i < OUTPUTS / 2; i++) pairs[j][i] = {{ load }}((const float2*)({{ row }} + d) + i);
    }
    const f32 rescale = __expf(merged_max - new_max);
    weight *= rescale,
    merged_max = new_max{% for i in range(outputs_per_thread) %},
    results[{{ i }}] *= rescale{% endfor %};
#pragma unroll
    for (int j = 0; j < {{ batch }}; j++) {
      const f32 factor = j < {{ count }} ? __expf(stats[j].x - merged_max) : 0.0f;
      weight += factor * stats[j].y;
#pragma unroll
      for (int i = 0; i < OUTPUTS / 2; i++)
        results[2 * i] += factor * pairs[j][i].x,
        results[2 * i + 1] += factor * pairs[j][i].y;
    }
{% endmacro %}
  using T = {{ keys_type }};
  constexpr int D = {{ geometry.head_size }},
                GROUP = {{ geometry.group }},
                HEAD_TILES = {{ head_tiles }},
                HEADS = {{ heads_per_block }};
  constexpr int THREADS = {{ threads }},
                WARPS = THREADS / 32,
                TILE = {{ tile_keys }},
                SPLITS = {{ splits }};
  if (group >= GROUPS) return;
{% if listed %}
  const int split = (group + SPLITS) % (SPLITS + 1),  // the first block of the heads validates
            head_block = group / (SPLITS + 1),
{% else %}
  const int split = group % SPLITS,
            head_block = group / SPLITS,  // the same for all blocks that serve the same heads of a request
{% endif %}
            head_tile = head_block % HEAD_TILES;
  const int kv = head_block / HEAD_TILES % {{ geometry.kv_heads }},
            b = head_block / (HEAD_TILES * {{ geometry.kv_heads }});
{% if tokens == 1 %}
  const int first_head = kv * GROUP + head_tile * HEADS,
            heads = min(HEADS, GROUP - head_tile * HEADS);
  auto head_of = [&](int i) { return first_head + i; };
  auto token_of = [](int) { return 0; };
{% else %}
  const int heads = min(HEADS, GROUP * SEQUENCE - head_tile * HEADS);
  auto head_of = [&](int i) { return kv * GROUP + (head_tile * HEADS + i) % GROUP; };
  auto token_of = [&](int i) { return (head_tile * HEADS + i) / GROUP; };
  if (heads <= 0) return;
{% endif %}
  constexpr int KEY_PITCH = {{ steps.keys }} * D,  // from a token's channels to the next one's
                VALUE_PITCH = {{ steps.values }} * D;
{% if listed and prefetches_rows %}
{{ prefetch_rows() }}
{% elif has_rows and not paged %}
  const T* const key_rows = keys + size_t(key_row(b, kv, 0)) * D;
  const T* const value_rows = values + size_t(value_row(b, kv, 0)) * D;
{% elif not paged and not listed %}
  auto* const key_rows = keys + size_t(b * {{ geometry.kv_heads }} + kv) * KEY_CAPACITY * D;
  auto* const value_rows = values + size_t(b * {{ geometry.kv_heads }} + kv) * VALUE_CAPACITY * D;
{% endif %}
{% if not loads_cache_early %}
  wait_for_inputs();
{% endif %}
{% if listed %}
{{ look_up_row(check.window) }}
{% endif %}
  const int length = total(b),
            num_cached = length - num_new_tokens(b),
            first_visible = {{ first_key(geometry, "length - 1" if tokens == 1 else "own_end(b, 0) - 1") }};
  // Where the keys end that the block's query i sees.
{% if tokens == 1 %}
  auto end_of = [&](int) { return length; };
{% else %}
  auto end_of = [&](int i) { return own_end(b, token_of(i)); };
{% endif %}
{% if paged and uses_tensor_cores %}
  const int low = first_visible - first_visible % 16;  // so that the keys of a warp lie in one page
{% else %}
  const int low = first_visible;
{% endif %}
  const int active_splits = max(min((length - low + TILE - 1) / TILE, SPLITS), 1);
{% if listed %}
  const int arrivals = active_splits + 1;
  if (split == SPLITS) {
    // The indices are staged in shared memory, with all their loads in flight together.
    extern __shared__ int staged[];
    u32* const seen = (u32*)staged + {{ indices_per_thread }} * THREADS;
    int own[{{ indices_per_thread }}];
#pragma unroll
    for (int i = 0; i < {{ indices_per_thread }}; i++)
      own[i] = index(0, max(min(i * THREADS + thread, SELECTED - 1), 0));
#pragma unroll
    for (int i = 0; i < {{ indices_per_thread }}; i++) staged[i * THREADS + thread] = own[i];
    auto index = [&](int, int slot) { return staged[slot]; };
    const int group = 0;
{% include "portable/sparse_check.wgsl" %}

  } else if (split >= active_splits) {
    return;
  }
{% else %}
  const int arrivals = active_splits;
  if (split >= active_splits) return;
{% endif %}

{{ define_load_tile(keys_type, paged) }}
  load_tile(low + split * TILE);
{% if loads_cache_early %}
  wait_for_inputs();
{% endif %}

{% include "cuda/decode_new_token.cu" if tokens == 1 else "cuda/decode_new_tokens.cu" %}

  // Attend to this split's tiles. Each warp leaves a row for each head, laid out as those of partials.
  __shared__ __align__(8) f32 warps[WARPS][HEADS][D + 2];
{{ attend(geometry, has_bias, tokens) }}
  __syncthreads();

  // Merge the warps. From here a thread owns OUTPUTS channels of one head.
  constexpr int OUTPUTS = {{ outputs_per_thread }};
  const bool has_output = OUTPUTS * thread < heads * D;
  const int own_head = min(OUTPUTS * thread / D, heads - 1),
            d = OUTPUTS * thread % D;
{% for i in range(outputs_per_thread) %}
  const auto finish_put{{ i }} = put(b, token_of(own_head), head_of(own_head), d + {{ i }});
{% endfor %}
  f32 merged_max = {{ FLOOR }},
      results[OUTPUTS] = {},
      weight = 0.0f;
  if (has_output) {
{{ merge(batch="WARPS", count="WARPS", row="warps[j][own_head]", load="*") }}
  }

  // Merge the splits. Each block stores its rows and draws a ticket, and only the one with the last ticket goes on.
  if (arrivals > 1) {
    const int own_token = {{ "b" if tokens == 1 else "b * SEQUENCE + token_of(own_head)" }};
    f32* const rows = partials + (own_token * {{ geometry.heads }} + head_of(own_head)) * SPLITS * (D + 2);
    if (has_output{% if listed %} && split < SPLITS{% endif %}) {
#pragma unroll
      for (int i = 0; i < OUTPUTS; i += 2)
        *(float2*)(rows + split * (D + 2) + d + i) = make_float2(results[i], results[i + 1]);
      if (d == 0) *(float2*)(rows + split * (D + 2) + D) = make_float2(merged_max, weight);
    }
    __syncthreads();
    int ticket = 0;
    if (thread == 0)  // the last increment wraps around, which leaves the counter at zero for the next launch
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(ticket) : "l"(tickets + head_block), "r"(arrivals - 1) : "memory");
    if (!__syncthreads_or(thread == 0 && ticket == arrivals - 1) || !has_output) return;
{% if listed %}
    const bool is_valid = __ldcg(candidates + 1) % 16 == {{ check.status.VALID.value }};
{% endif %}
    merged_max = {{ FLOOR }},
    weight = {% for i in range(outputs_per_thread) %}results[{{ i }}] = {% endfor %}0.0f;
    constexpr int MERGE_BATCH = SPLITS < 16 ? SPLITS : 16;
    for (int base = 0; base < active_splits; base += MERGE_BATCH) {
{{ merge(batch="MERGE_BATCH", count="active_splits - base",
         row="rows + min(base + j, active_splits - 1) * (D + 2)", load="__ldcg") }}
    }
{% if listed %}
    if (!is_valid)
      merged_max = {{ FLOOR }},
      weight = {% for i in range(outputs_per_thread) %}results[{{ i }}] = {% endfor %}0.0f;
{% endif %}
  }

  if (!has_output) return;
  f32 output_scale = 1.0f;
{% if has_sink %}
  const f32 sink_logit = sink(head_of(own_head)),
            new_max = max(merged_max, sink_logit);
  output_scale = __expf(merged_max - new_max),
  weight = weight * output_scale + __expf(sink_logit - new_max);
{% endif %}
  output_scale = weight > 0.0f ? output_scale / weight : 0.0f;
{% for i in range(outputs_per_thread) %}
  finish_put{{ i }}(results[{{ i }}] * output_scale);
{% endfor %}
