// Latent attention in float32, on any device. A workgroup's 16 queries share every row that it loads.
// Four invocations (lanes) score a key against all queries, which pass through workgroup memory 128 channels at a time.
// For the softmax an invocation owns one query and four keys, and for the values one channel of each chunk.
{% from "portable/macros.wgsl" import score, HIDDEN, FLOOR %}
{% from "portable/latent_macros.wgsl" import take_work, token_of, head_of, exists, output_row, output_scale %}
  {{ shared("queries", "vec4f", 512) }}
  {{ shared("weights", "f32", 1024) }}
  {{ shared("parts", "f32", 256) }}
  {{ shared("factors", "f32", 16) }}
  {{ shared("tile_rows", "i32", 64) }}
{{ take_work(tiling, splits) }}
  let lane = thread % 4;
  let own_query = thread % 16;
  let s = {{ token_of(tiling, "own_query") }};
  let h = {{ head_of(geometry, tiling, "own_query") }};
  let low = first_key(b, s);
  let high = end_key(b, s);
  var max_score = {{ FLOOR }};
  var weight_sum = 0.0f;
{% for query in range(16) %}
{% for chunk in value_chunks %}
  var sum{{ query }}_{{ loop.index0 }} = 0.0f;
{% endfor %}
{% endfor %}

  for (var start = begin; start < end; start += {{ 64 * splits }}) {
{% if listed %}
    let t = entry(b, min(start + thread / 4, end - 1));
{% else %}
    let t = min(start + thread / 4, end - 1);
{% endif %}
{% for query in range(16) %}
    var dot{{ query }} = 0.0f;
{% endfor %}
{% for run in runs %}
{% set j = loop.index0 %}
    for (var base = 0; base < {{ run.width }}; base += 128) {
      workgroupBarrier();
      for (var i = thread; i < 512; i += 256) {
        let token = {{ token_of(tiling, "i / 32") }};
        let head = {{ head_of(geometry, tiling, "i / 32") }};
        let d = min(base + i % 32 * 4, {{ run.width - 4 }});
        queries[i] = vec4f(query{{ j }}(b, token, head, d), query{{ j }}(b, token, head, d + 1),
                           query{{ j }}(b, token, head, d + 2), query{{ j }}(b, token, head, d + 3));
      }
      workgroupBarrier();
      for (var i = lane; i < 32 && base + 4 * i < {{ run.width }}; i += 4) {
        let d = base + 4 * i;
        let key = vec4f(row{{ j }}(b, t, d), row{{ j }}(b, t, d + 1), row{{ j }}(b, t, d + 2), row{{ j }}(b, t, d + 3));
{% for query in range(16) %}
        dot{{ query }} += dot(key, queries[{{ 32 * query }} + i]);
{% endfor %}
      }
    }
{% endfor %}

    // The lanes add up their dot products, one after another. weights is [keys, queries].
    if (lane == 0) { tile_rows[thread / 4] = t; }
    for (var turn = 0; turn < 4; turn++) {
      if (lane == turn) {
{% for query in range(16) %}
        weights[thread / 4 * 16 + {{ query }}] =
          dot{{ query }} + select(weights[thread / 4 * 16 + {{ query }}], 0.0f, turn == 0);
{% endfor %}
      }
      workgroupBarrier();
    }

    // The online softmax. Each invocation keeps its query's maximum, and its own part of the weights' sum.
{% for i in range(4) %}
    let slot{{ i }} = start + thread / 16 + {{ 16 * i }};
    let score{{ i }} = select(
      {{ HIDDEN }},
      {{ score("weights[thread + %d]" % (256 * i), geometry, has_bias, "b, h, s, min(slot%d, end - 1)" % i) }},
      slot{{ i }} >= low && slot{{ i }} < high);
{% endfor %}
    parts[thread] = max(max(score0, score1), max(score2, score3));
    workgroupBarrier();
    var new_max = max_score;
{% for part in range(0, 256, 16) %}
    new_max = max(new_max, parts[{{ part }} + own_query]);
{% endfor %}
    let factor = exp(max_score - new_max);
    if (thread < 16) { factors[thread] = factor; }
    max_score = new_max;
    weight_sum *= factor;
{% for i in range(4) %}
    let weight{{ i }} = exp(score{{ i }} - new_max);
    weights[thread + {{ 256 * i }}] = weight{{ i }};
    weight_sum += weight{{ i }};
{% endfor %}
    workgroupBarrier();

    // Rescale the sums so far, and add the tile's weighted values.
{% for query in range(16) %}
{% for chunk in value_chunks %}
    sum{{ query }}_{{ loop.index0 }} *= factors[{{ query }}];
{% endfor %}
{% endfor %}
    for (var key = 0; key < 64 && start + key < end; key += 4) {
{% for i in range(4) %}
{% for chunk in value_chunks %}
      let value{{ i }}_{{ loop.index0 }} =
        row{{ chunk.run }}(b, tile_rows[key + {{ i }}], {{ chunk.start }} + min(thread, {{ chunk.size - 1 }}));
{% endfor %}
{% endfor %}
{% for i in range(4) %}
{% for query in range(16) %}
{% for chunk in value_chunks %}
      sum{{ query }}_{{ loop.index0 }} += value{{ i }}_{{ loop.index0 }} * weights[16 * key + {{ 16 * i + query }}];
{% endfor %}
{% endfor %}
{% endfor %}
    }
  }

  parts[thread] = weight_sum;
  workgroupBarrier();
  if (thread < 16 && {{ exists(geometry, tiling, "thread") }}) {
{% for part in range(16, 256, 16) %}
    weight_sum += parts[{{ part }} + thread];
{% endfor %}
{% if is_split %}
    let at = ({{ output_row(geometry, tiling, "thread") }} * {{ splits }} + split) * {{ partial_size }};
    partials[at + {{ value_size }}] = max_score;
    partials[at + {{ value_size + 1 }}] = weight_sum;
{% else %}
{{ output_scale(has_sink, "max_score", "weight_sum", "h") }}
    factors[thread] = scale;
{% endif %}
  }
  workgroupBarrier();
{% for query in range(16) %}
  if ({{ exists(geometry, tiling, query) }}) {
    let at = {{ output_row(geometry, tiling, query) }};
{% for chunk in value_chunks %}
    if (thread < {{ chunk.size }}) {
{% if is_split %}
      partials[(at * {{ splits }} + split) * {{ partial_size }} + {{ chunk.channel }} + thread] =
        sum{{ query }}_{{ loop.index0 }};
{% else %}
      out[at * {{ geometry.head_size }} + {{ chunk.channel }} + thread] =
        {{ out_type }}(sum{{ query }}_{{ loop.index0 }} * factors[{{ query }}]);
{% endif %}
    }
{% endfor %}
  }
{% endfor %}
