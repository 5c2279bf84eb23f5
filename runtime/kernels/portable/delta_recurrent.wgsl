// The delta rule token by token, in float32. The state is [request, head, value channel, key channel].
// A workgroup owns some value channels (columns) of one head. A few invocations (lanes) share each column and keep its
// state in registers for the whole request, so the past and the present may be one buffer. Queries, keys, values and
// gates pass through workgroup memory, a stage of several tokens at a time.
{% from "portable/macros.wgsl" import head_sums, summed %}
{% macro as_vectors(array) -%}
  {% if cuda %}((float4*){{ array }}){% else %}{{ array }}{% endif %}
{%- endmacro %}
  {{ shared("queries", "f32", key_tile_size) }}
  {{ shared("keys", "f32", key_tile_size) }}
  {{ shared("values", "f32", value_tile_size) }}
  {{ shared("decays", "f32", decay_tile_size) }}
  {{ shared("betas", "f32", staged_tokens) }}
{% if sums %}
  {{ shared("partial_sums", "f32", 64) }}
{% endif %}
{% if not use_subgroups %}
  {{ shared("scratch", "f32", scratch_size) }}
{% endif %}
  let lane = thread % {{ lanes }};
  let first_column = group % {{ groups_per_head }} * {{ columns }};
  let h = group / {{ groups_per_head }} % {{ geometry.heads }};
  let b = group / {{ groups_per_request }};
  let in_range = first_column + thread / {{ lanes }} < {{ geometry.value_size }};
  let column = min(first_column + thread / {{ lanes }}, {{ last_value_channel }});
  let row = ((b * {{ geometry.heads }} + h) * {{ geometry.value_size }} + column) * {{ accesses_per_row }} + lane;

  // Load the state.
{% for access in state_accesses %}
  {% for register in access.registers %}
  var state{{ register.channel }} = 0.0f;
  {% endfor %}
  {% if has_past %}
  if (in_range && lane < {{ access.active_lanes }}) {
    {% if vectorized %}
    let four = {{ as_vectors(past_array) }}[row + {{ access.offset }}];
      {% for register in access.registers %}
    state{{ register.channel }} = four.{{ register.component }};
      {% endfor %}
    {% else %}
    state{{ access.offset }} = load_past(row + {{ access.offset }});
    {% endif %}
  }
  {% endif %}
{% endfor %}

{% if ragged or cuda %}
  let begin = as_uniform(thread, first(b));
  let end = as_uniform(thread, first(b + 1));
{% else %}
  // These are uniform as they are. Bounds that pass through workgroup memory make the loop slower.
  let begin = b * LENGTH;
  let end = begin + LENGTH;
{% endif %}
  for (var start = begin; start < end; start += {{ staged_tokens }}) {
    let count = min(end - start, {{ staged_tokens }});
{{ head_sums(sums, "partial_sums", threads, geometry.key_size, 1,
             ("query", key_head_indices), ("key", key_head_indices)) }}
    // Stage `count` tokens. Every load is issued before the first is used.
{% for pass in key_passes %}
    let n{{ pass.number }} = start + min((thread + {{ pass.offset }}) / {{ padded_key_size }}, count - 1);
    let d{{ pass.number }} = (thread + {{ pass.offset }}) % {{ padded_key_size }};
    let query{{ pass.number }} = query(
      n{{ pass.number }}, h / {{ geometry.group }}, min(d{{ pass.number }}, {{ last_key_channel }})
      {{- summed(sums, "query", "partial_sums", 0) }});
    let key{{ pass.number }} = key(
      n{{ pass.number }}, h / {{ geometry.group }}, min(d{{ pass.number }}, {{ last_key_channel }})
      {{- summed(sums, "key", "partial_sums", 1) }});
  {% if geometry.per_key %}
    let decay{{ pass.number }} = decay(n{{ pass.number }}, h, min(d{{ pass.number }}, {{ last_key_channel }}));
  {% endif %}
{% endfor %}
{% for pass in value_passes %}
    let value{{ pass.number }} = value(
      start + min((thread + {{ pass.offset }}) / {{ columns }}, count - 1),
      h,
      min(first_column + thread % {{ columns }}, {{ last_value_channel }}));
{% endfor %}
    if ({{ last_thread }} - thread < count) {
      let t = {{ last_thread }} - thread;
{% if not geometry.gated %}
      decays[t] = 1.0f;
{% elif not geometry.per_key %}
      decays[t] = exp(decay(start + t, h, 0));
{% endif %}
{% if geometry.delta %}
      betas[t] = beta(start + t, h, 0);
{% else %}
      betas[t] = 1.0f;
{% endif %}
    }
{% for pass in key_passes %}
    if (thread < {{ pass.active_threads }}) {
      queries[thread + {{ pass.offset }}] =
        select(0.0f, query{{ pass.number }}, d{{ pass.number }} < {{ geometry.key_size }});
      keys[thread + {{ pass.offset }}] =
        select(0.0f, key{{ pass.number }}, d{{ pass.number }} < {{ geometry.key_size }});
  {% if geometry.per_key %}
      decays[thread + {{ pass.offset }}] = exp(decay{{ pass.number }});
  {% endif %}
    }
{% endfor %}
{% for pass in value_passes %}
    if (thread < {{ pass.active_threads }}) { values[thread + {{ pass.offset }}] = value{{ pass.number }}; }
{% endfor %}
    workgroupBarrier();

    for (var t = 0; t < count; t++) {
      // Decay the state S, and sum read = S q, recalled = S k and overlap = q k.
      let at = t * {{ padded_key_size }} + lane * {{ access_width }};
{% for dot in dot_products %}
      var {{ dot.name }} = 0.0f;
      {{ dot.name }} = 0.0f;
{% endfor %}
{% for register in state_registers %}
      let k{{ register.channel }} = keys[at + {{ register.channel }}];
      let q{{ register.channel }} = queries[at + {{ register.channel }}];
  {% if geometry.per_key %}
      state{{ register.channel }} *= decays[at + {{ register.channel }}];
  {% elif geometry.gated %}
      state{{ register.channel }} *= decays[t];
  {% endif %}
      read += state{{ register.channel }} * q{{ register.channel }};
      recalled += state{{ register.channel }} * k{{ register.channel }};
      overlap += q{{ register.channel }} * k{{ register.channel }};
  {% if geometry.qk_l2_norm %}
      query_squares += q{{ register.channel }} * q{{ register.channel }};
      key_squares += k{{ register.channel }} * k{{ register.channel }};
  {% endif %}
{% endfor %}

      // Add up the lanes' parts.
{% if use_subgroups %}
  {% for dot in dot_products %}
    {% for distance in shuffle_distances %}
      {{ dot.name }} += subgroupShuffleXor({{ dot.name }}, {{ distance }}u);
    {% endfor %}
  {% endfor %}
{% else %}
  {% for dot in dot_products %}
      scratch[{{ dot.scratch_slots.start }} + thread] = {{ dot.name }};
  {% endfor %}
      workgroupBarrier();
  {% for dot in dot_products %}
      {{ dot.name }} = 0.0f{% for slot in dot.scratch_slots %} + scratch[{{ slot }} + thread - lane]{% endfor %};
  {% endfor %}
      workgroupBarrier();
{% endif %}

      // Write the delta into the state. The output is the new state times q, which the sums above already give.
{% if geometry.qk_l2_norm %}
      let query_scale = {{ geometry.scale | f32 }} / sqrt(query_squares + 1e-12f);
      let key_scale = 1.0f / sqrt(key_squares + 1e-12f);
{% else %}
      let query_scale = {{ geometry.scale | f32 }};
      let key_scale = 1.0f;
{% endif %}
{% if geometry.delta %}
      let delta = betas[t] * (values[t * {{ columns }} + thread / {{ lanes }}] - recalled * key_scale);
{% else %}
      let delta = betas[t] * (values[t * {{ columns }} + thread / {{ lanes }}]);
{% endif %}
      let scaled_delta = delta * key_scale;
{% for register in state_registers %}
      state{{ register.channel }} += scaled_delta * k{{ register.channel }};
{% endfor %}
      if (in_range && lane == 0) { put(start + t, h, column, query_scale * (read + scaled_delta * overlap)); }
{% if geometry.capture_capacity %}

      // Record the token's delta, decays and key in the request's row of state_update.
      let position = start + t - begin;
      if (in_range && position < capture_count(b)) {
        let update_row = b * {{ geometry.capture_layout.size }};
        if (lane == 0) {
          store_update(
            update_row + {{ geometry.capture_layout.deltas_start }}
              + (position * {{ geometry.heads }} + h) * {{ geometry.value_size }} + column,
            delta);
        }
  {% if not geometry.per_key %}
        if (column == 0 && lane == 0) { store_update(update_row + position * {{ geometry.heads }} + h, decays[t]); }
  {% endif %}
  {% for register in state_registers %}
        if (column == 0 && lane * {{ access_width }} < {{ register.channels_left }}) {
    {% if geometry.per_key %}
          store_update(
            update_row + (position * {{ geometry.heads }} + h) * {{ geometry.key_size }}
              + lane * {{ access_width }} + {{ register.channel }},
            decays[at + {{ register.channel }}]);
    {% endif %}
          if (h % {{ geometry.group }} == 0) {
            store_update(
              update_row + {{ geometry.capture_layout.keys_start }}
                + (position * {{ geometry.key_heads }} + h / {{ geometry.group }}) * {{ geometry.key_size }}
                + lane * {{ access_width }} + {{ register.channel }},
              k{{ register.channel }} * key_scale);
          }
        }
  {% endfor %}
      }
{% endif %}
    }
    workgroupBarrier();
  }

  // Store the state.
{% for access in state_accesses if stores_state %}
  if (in_range && lane < {{ access.active_lanes }}) {
  {% if vectorized %}
    {{ as_vectors("present") }}[row + {{ access.offset }}] = vec4f(
    {%- for register in access.registers %}state{{ register.channel }}{% if not loop.last %}, {% endif %}{% endfor -%}
    );
  {% else %}
    store_present(row + {{ access.offset }}, state{{ access.offset }});
  {% endif %}
  }
{% endfor %}
