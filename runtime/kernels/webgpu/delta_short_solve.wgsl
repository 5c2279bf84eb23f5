// The part of the chunked delta rule that needs no state, in float32. A workgroup owns one chunk of one head.
// An invocation relates a token t to a token s that is no later. With D[t, s] the decay from after s to after t, one
// triangle of invocations gives scale D (q[t] . k[s]) and the other beta D (k[t] . k[s]). Those on the diagonal also
// give each token's own factors. All go to the chunk's row of `put_factor`: see FactorLayout.
{% from "webgpu/delta_short_macros.wgsl" import load_tiles, store_tiles %}
  {{ shared("tiles", "vec4f", 2 * chunk * pitch) }}
  {{ shared("log_decays", "f32", chunk) }}
  let h = group % {{ geometry.heads }};
  let own_chunk = group / {{ geometry.heads }} % CHUNKS;
  let b = group / {{ geometry.heads }} / CHUNKS;
  let start = first(b) + own_chunk * {{ chunk }};
  let end = first(b + 1);
  if (as_uniform(thread, end - start) <= 0) { return; }
  let down = min(thread / {{ chunk }}, {{ chunk - 1 }});
  let across = thread % {{ chunk }};
  let is_score = across <= down;
  let t = max(down, across);
  let s = min(down, across);

  // A token past the end decays nothing and writes nothing.
{{ load_tiles("let", "start", geometry, row_vectors, passes, in_arrays) }}
{% if geometry.delta %}
  let own_beta = select(0.0f, beta(min(start + t, end - 1), h, 0), start + t < end);
{% else %}
  let own_beta = f32(start + t < end);
{% endif %}
{% if geometry.gated %}
  if (down == 0) { log_decays[t] = select(0.0f, max(decay(min(start + t, end - 1), h, 0), -100.0f), start + t < end); }
{% else %}
  if (down == 0) { log_decays[t] = 0.0f; }
{% endif %}
{{ store_tiles(chunk, geometry, row_vectors, pitch, passes, in_words) }}
  workgroupBarrier();
  if (thread >= {{ chunk * chunk }}) { return; }

  let own_row = select({{ chunk }} + t, t, is_score) * {{ pitch }};
  let key_row = ({{ chunk }} + s) * {{ pitch }};
  var products = vec4f();
  var own_squares = vec4f();
  var key_squares = vec4f();
  for (var i = 0; i < {{ row_vectors }}; i += 4) {
{% for j in range(4) %}
    let own{{ j }} = tiles[own_row + i + {{ j }}];
    let key_of_s{{ j }} = tiles[key_row + i + {{ j }}];
    products += own{{ j }} * key_of_s{{ j }};
{% if geometry.qk_l2_norm %}
    own_squares += own{{ j }} * own{{ j }};
    key_squares += key_of_s{{ j }} * key_of_s{{ j }};
{% endif %}
{% endfor %}
  }
{% if geometry.qk_l2_norm %}
  let own_scale = 1.0f / sqrt(dot(own_squares, vec4f(1.0f)) + 1e-12f);
  let key_scale = 1.0f / sqrt(dot(key_squares, vec4f(1.0f)) + 1e-12f);
{% else %}
  let own_scale = 1.0f;
  let key_scale = 1.0f;
{% endif %}
  let weight = own_scale * select(own_beta, {{ geometry.scale | f32 }}, is_score);

  var since_s = 0.0f;
  var since_start = 0.0f;
  var until_end = 0.0f;
{% for i in range(chunk) %}
  since_s += select(0.0f, log_decays[{{ i }}], s < {{ i }} && {{ i }} <= t);
  since_start += select(0.0f, log_decays[{{ i }}], {{ i }} <= t);
  until_end += select(0.0f, log_decays[{{ i }}], {{ i }} > t);
{% endfor %}
  let row = ((first(b) / {{ chunk }} + b + own_chunk) * {{ geometry.heads }} + h) * {{ layout.size }};
  let relation = select({{ layout.overlaps }}, {{ layout.scores }}, is_score) + t * {{ chunk }} + s;
  put_factor(row + relation, weight * exp(since_s) * key_scale * dot(products, vec4f(1.0f)));
  if (s == t) {
    let kept = exp(since_start);
    put_factor(row + {{ layout.on_value }} + t, own_beta);
    put_factor(row + {{ layout.on_recalled }} + t, own_beta * key_scale * kept);
    put_factor(row + {{ layout.on_read }} + t, weight * kept);
    put_factor(row + {{ layout.on_delta }} + t, exp(until_end) * key_scale);
    if (t == {{ chunk - 1 }}) { put_factor(row + {{ layout.on_state }}, kept); }
  }
