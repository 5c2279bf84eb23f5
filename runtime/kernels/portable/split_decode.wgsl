// Attention of one query for each request over one split of its KV cache, accumulated in float32.
// A workgroup owns every `splits`-th tile of 64 keys of one KV head, and reads them once for all query heads of the
// group. Four invocations (lanes) score a key. For the values, an invocation owns channels over a slice of the tile.
// partials is [batch, heads, splits, head size + 2]: the weighted values, the maximum score and the sum of the weights.
// merge_splits.wgsl combines them, unless this kernel `finishes` the output itself.
// With `listed`, the keys are those that entry(b, slot) names. With `appends`, the newest key's owner stores it first.
{% from "portable/macros.wgsl" import score, first_key, head_sums, summed, HIDDEN, FLOOR %}
{# Load the invocation's channels of `values_in_flight` values, from key `first` of the tile on. #}
{% macro load_values(first) %}
{% for j in range(values_in_flight) %}
{% for chunk in channel_chunks %}
    let v{{ j }}_{{ chunk.number }} = value(
{% if listed %}
      b, kv, tile_rows[{{ first }} + {{ j }}],
{% else %}
      b, kv, min(start + {{ first }} + {{ j }}, num_keys - 1),
{% endif %}
      min(channel + {{ chunk.start }}, {{ last_channel }}));
{% endfor %}
{% endfor %}
{% endmacro %}
{# One output channel, summed over all slices and not yet normalized. #}
{% macro weighted_sum(head, chunk) -%}
  out{{ head.number }}_{{ chunk.number }}
  {%- if is_sliced %} + queries[{{ head.query_start }} + thread]{% endif %}
{%- endmacro %}
  {{ shared("queries", "f32", query_channels) }}
  {{ shared("weights", "f32", weights_size) }}
  {{ shared("factors", "f32", group_size) }}
{% if listed %}
  {{ shared("tile_rows", "i32", 64) }}
{% endif %}
  let split = group % {{ splits }};
  let kv = group / {{ splits }} % {{ geometry.kv_heads }};
  let b = group / {{ workgroups_per_request }};
  var num_keys = {{ "total(b)" if finishes else "as_uniform(thread, total(b))" }};
  var low = {{ first_key(geometry, "num_keys - 1") }};
  let lane = thread % 4;
  let channel = thread % {{ channel_threads }};
  let slice = thread / {{ channel_threads }} * {{ slice_keys }};
{% if not finishes %}
  if (low + split * 64 >= num_keys) { return; }
{% endif %}

  // Load the group's queries, and store the new token if this workgroup will read it.
{{ head_sums(sums, "weights", threads, head_size, group_size, ("query", query_head_indices), ("append", "b, kv")) }}
{% for load in query_loads %}
  let at{{ load.start }} = min(thread + {{ load.start }}, {{ last_query_channel }});
  let query{{ load.start }} = query(
    b, kv * {{ group_size }} + at{{ load.start }} / {{ head_size }},
    at{{ load.start }} % {{ head_size }}{{ summed(sums, "query", "weights", load.head) }});
{% endfor %}
{% if appends %}
  if ((num_keys - 1 - low) / 64 % {{ splits }} == split) {
    for (var d = thread; d < {{ head_size }}; d += 256) {
      append(b, kv, d{{ summed(sums, "append", "weights", group_size) }});
    }
  }
  storageBarrier();
{% endif %}

  // Invocation `thread` keeps the online softmax of head `thread` of the group.
  var max_score = {{ FLOOR }};
  var weight_sum = 0.0f;
{% if finishes and has_sink %}
  max_score = max(max_score, sink(kv * {{ group_size }} + thread % {{ group_size }}));
  weight_sum = f32(max_score > {{ FLOOR }});
{% endif %}
{% for load in query_loads %}
  if (thread < {{ load.remaining }}) { queries[at{{ load.start }}] = query{{ load.start }}; }
{% endfor %}
{% for head in group_heads %}
  var {{ head.dot }} = 0.0f;
{% for chunk in channel_chunks %}
  var out{{ head.number }}_{{ chunk.number }} = 0.0f;
{% endfor %}
{% endfor %}

{% if finishes %}
  // Only now, so that the loads above did not wait for this one.
  num_keys = as_uniform(thread, num_keys);
  low = {{ first_key(geometry, "num_keys - 1") }};
{% endif %}
  for (var start = low + split * 64; start < num_keys; start += {{ tile_stride }}) {
{% if listed %}
    let t = entry(b, min(start + thread / 4, num_keys - 1));
    if (lane == 0) { tile_rows[thread / 4] = t; }
{% else %}
    let t = min(start + thread / 4, num_keys - 1);
{% endif %}
    workgroupBarrier();
{% if is_sliced %}
{{ load_values("slice") }}
{% endif %}

    // Score key t. Each of its lanes takes every fourth channel.
{% for head in group_heads %}
    {{ head.dot }} = 0.0f;
{% endfor %}
    for (var base = 0; base < {{ head_size }}; base += {{ unrolled_channels }}) {
{% for load in key_loads %}
      let d{{ load.number }} = min(base + lane + {{ load.offset }}, {{ last_channel }});
      let k{{ load.number }} = select(0.0f, key(b, kv, t, d{{ load.number }}), {{ load.in_range }});
{% endfor %}
{% for load in key_loads %}
{% for head in group_heads %}
      {{ head.dot }} += k{{ load.number }} * queries[{{ head.query_start }} + d{{ load.number }}];
{% endfor %}
{% endfor %}
    }
{% if shuffles %}
{% for head in group_heads %}
    {{ head.dot }} += subgroupShuffleXor({{ head.dot }}, 1u);
    {{ head.dot }} += subgroupShuffleXor({{ head.dot }}, 2u);
{% endfor %}
{% else %}
{% for step in lane_reduction %}
    if (lane == {{ step.owner }}) {
{% for head in group_heads %}
      weights[{{ head.weights_start }} + thread / 4] {{ step.operator }} {{ head.dot }};
{% endfor %}
    }
    workgroupBarrier();
{% endfor %}
{% endif %}
    if (lane == 0) {
{% for head in group_heads %}
{% if not shuffles %}
      {{ head.dot }} += weights[{{ head.weights_start }} + thread / 4];
{% endif %}
      weights[{{ head.weights_start }} + thread / 4] = select(
        {{ HIDDEN }}, {{ score(head.dot, geometry, has_bias, head.bias_indices) }}, start + thread / 4 < num_keys);
{% endfor %}
    }
    workgroupBarrier();

    // Turn the scores into weights. A head's row of `weights` has 64 of them, and then its new maximum.
    if (thread < {{ group_size }}) {
      var new_max = max_score;
{% for i in range(0, 64, 4) %}
      new_max = max(new_max, max(max(weights[thread * 65 + {{ i }}], weights[thread * 65 + {{ i + 1 }}]),
                                 max(weights[thread * 65 + {{ i + 2 }}], weights[thread * 65 + {{ i + 3 }}])));
{% endfor %}
      factors[thread] = exp(max_score - new_max);
      weights[thread * 65 + 64] = new_max;
      max_score = new_max;
    }
    workgroupBarrier();
    for (var m = thread / 64; m < {{ group_size }}; m += 4) {
      weights[m * 65 + thread % 64] = exp(weights[m * 65 + thread % 64] - weights[m * 65 + 64]);
    }
    workgroupBarrier();
    if (thread < {{ group_size }}) {
      weight_sum *= factors[thread];
{% for i in range(0, 64, 4) %}
      weight_sum += (weights[thread * 65 + {{ i }}] + weights[thread * 65 + {{ i + 1 }}])
                  + (weights[thread * 65 + {{ i + 2 }}] + weights[thread * 65 + {{ i + 3 }}]);
{% endfor %}
    }

    // Rescale the sums so far, and add the tile's weighted values.
{% for head in group_heads %}
{% for chunk in channel_chunks %}
    out{{ head.number }}_{{ chunk.number }} *= factors[{{ head.number }}];
{% endfor %}
{% endfor %}
{% if is_sliced %}
    {
      let i = slice;
{% else %}
    for (var i = 0; i < 64; i += {{ values_in_flight }}) {
{{ load_values("i") }}
{% endif %}
{% for j in range(values_in_flight) %}
{% for head in group_heads %}
{% for chunk in channel_chunks %}
      out{{ head.number }}_{{ chunk.number }} +=
        v{{ j }}_{{ chunk.number }} * weights[{{ head.weights_start + j }} + i];
{% endfor %}
{% endfor %}
{% endfor %}
    }
    workgroupBarrier();
  }
{% if is_sliced %}

  // Add up the slices after the first. The queries are no longer needed, so their memory holds the sums.
  workgroupBarrier();
{% for step in slice_reduction %}
  if (thread / {{ channel_threads }} == {{ step.owner }} && channel < {{ head_size }}) {
{% for head in group_heads %}
    queries[{{ head.query_start }} + channel] {{ step.operator }} out{{ head.number }}_0;
{% endfor %}
  }
  workgroupBarrier();
{% endfor %}
{% endif %}

{% if finishes %}
  if (thread < {{ group_size }}) { factors[thread] = select(0.0f, 1.0f / weight_sum, weight_sum > 0.0f); }
  workgroupBarrier();
{% else %}
  let row = (b * {{ geometry.heads }} + kv * {{ group_size }}) * {{ splits }} + split;
  if (thread < {{ group_size }}) {
    partials[(row + thread * {{ splits }}) * {{ partial_size }} + {{ max_score_column }}] = max_score;
    partials[(row + thread * {{ splits }}) * {{ partial_size }} + {{ weight_sum_column }}] = weight_sum;
  }
{% endif %}
{% for head in group_heads %}
{% for chunk in channel_chunks %}
  if (thread < {{ chunk.remaining }}) {
{% if finishes %}
    put(b, 0, kv * {{ group_size }} + {{ head.number }}, thread + {{ chunk.start }},
        ({{ weighted_sum(head, chunk) }}) * factors[{{ head.number }}]);
{% else %}
    partials[(row + {{ head.partials_row }}) * {{ partial_size }} + thread + {{ chunk.start }}] =
      {{ weighted_sum(head, chunk) }};
{% endif %}
  }
{% endfor %}
{% endfor %}
