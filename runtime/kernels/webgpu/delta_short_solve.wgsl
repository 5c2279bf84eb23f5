// The part of the chunked delta rule that needs no state, in float32. A workgroup owns one chunk of one head.
// Invocation (t, s) relates token t to token s. With D[t, s] the decay from after s to after t, the chunk's row of
// `put_factor` gets beta D (k[t] . k[s]) and scale D (q[t] . k[s]), then each token's own factors: see FactorLayout.
{% from "webgpu/delta_short_macros.wgsl" import load_tiles, store_tiles %}
  {{ shared("queries", "vec4f", chunk * pitch) }}
  {{ shared("keys", "vec4f", chunk * pitch) }}
  {{ shared("log_decays", "f32", chunk) }}
  let h = group % {{ geometry.heads }};
  let own_chunk = group / {{ geometry.heads }} % CHUNKS;
  let b = group / {{ geometry.heads }} / CHUNKS;
  let start = first(b) + own_chunk * {{ chunk }};
  let end = first(b + 1);
  if (as_uniform(thread, end - start) <= 0) { return; }
  let t = min(thread / {{ chunk }}, {{ chunk - 1 }});
  let s = thread % {{ chunk }};

  // A token past the end decays nothing and writes nothing.
{{ load_tiles("let", "start", geometry, row_vectors, passes) }}
{% if geometry.delta %}
  let own_beta = select(0.0f, beta(min(start + t, end - 1), h, 0), start + t < end);
{% else %}
  let own_beta = f32(start + t < end);
{% endif %}
{% if geometry.gated %}
  if (t == 0) { log_decays[s] = select(0.0f, max(decay(min(start + s, end - 1), h, 0), -100.0f), start + s < end); }
{% else %}
  if (t == 0) { log_decays[s] = 0.0f; }
{% endif %}
{{ store_tiles(chunk, row_vectors, pitch, passes) }}
  workgroupBarrier();
  if (thread >= {{ chunk * chunk }}) { return; }

  var overlap = 0.0f;
  var score = 0.0f;
  var squares = vec4f(0.0f, 0.0f, 0.0f, 0.0f);  // of q[t], k[t] and k[s]
  for (var i = 0; i < {{ row_vectors }}; i++) {
    let own_query = queries[t * {{ pitch }} + i];
    let own_key = keys[t * {{ pitch }} + i];
    let other_key = keys[s * {{ pitch }} + i];
    overlap += dot(own_key, other_key);
    score += dot(own_query, other_key);
{% if geometry.qk_l2_norm %}
    squares += vec4f(dot(own_query, own_query), dot(own_key, own_key), dot(other_key, other_key), 0.0f);
{% endif %}
  }
{% if geometry.qk_l2_norm %}
  let query_scale = {{ geometry.scale | f32 }} / sqrt(squares.x + 1e-12f);
  let key_scale = 1.0f / sqrt(squares.y + 1e-12f);
  let other_scale = 1.0f / sqrt(squares.z + 1e-12f);
{% else %}
  let query_scale = {{ geometry.scale | f32 }};
  let key_scale = 1.0f;
  let other_scale = 1.0f;
{% endif %}

  var since_other = 0.0f;
  var since_start = 0.0f;
  for (var i = 0; i <= t; i++) {
    since_other += select(0.0f, log_decays[i], i > s);
    since_start += log_decays[i];
  }
  let carried = exp(since_other) * other_scale;
  let kept = exp(since_start);
  let row = ((first(b) / {{ chunk }} + b + own_chunk) * {{ geometry.heads }} + h) * {{ layout.size }};
  put_factor(row + {{ layout.overlaps }} + thread, own_beta * key_scale * carried * overlap);
  put_factor(row + {{ layout.scores }} + thread, select(0.0f, query_scale * carried * score, s <= t));
  if (s == 0) {
    put_factor(row + {{ layout.on_value }} + t, own_beta);
    put_factor(row + {{ layout.on_recalled }} + t, own_beta * key_scale * kept);
    put_factor(row + {{ layout.on_read }} + t, query_scale * kept);
  }
  if (t == {{ chunk - 1 }}) {
    put_factor(row + {{ layout.on_delta }} + s, carried);
    if (s == 0) { put_factor(row + {{ layout.on_state }}, kept); }
  }
