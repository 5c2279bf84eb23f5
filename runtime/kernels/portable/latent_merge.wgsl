// Combines the splits of latent attention in a fixed order, in float32.
// A workgroup owns some channels of one query. An invocation takes four of them from every `slices`-th split, with all
// its loads in flight together. Only the splits that had a tile of keys have written their rows of partials.
{% from "portable/macros.wgsl" import quad, FLOOR %}
{% from "portable/latent_macros.wgsl" import output_scale %}
  {{ shared("sums", "vec4f", threads) }}
  {{ shared("max_scores", "f32", slices) }}
  {{ shared("weight_sums", "f32", slices) }}
  let query = group / {{ workgroups_per_query }};
  let slice = thread / {{ lanes }};
  let vector = group % {{ workgroups_per_query }} * {{ lanes }} + thread % {{ lanes }};
  let used_splits = min((total(query / {{ geometry.heads }}) + 63) / 64, {{ splits }});
  let last_loaded = {{ splits - 1 if listed else "max(used_splits - 1, 0)" }};  // a list's count is a load too
  var max_score = {{ FLOOR }};
{% for j in range(splits_per_slice) %}
  let at{{ j }} = (query * {{ splits }} + min(slice + {{ j * slices }}, last_loaded)) * {{ row_vectors }};
  let sum{{ j }} = {{ quad("partials", "at%d + min(vector, %d)" % (j, vectors - 1), cuda) }};
  let totals{{ j }} = {{ quad("partials", "at%d + %d" % (j, vectors), cuda) }};
  max_score = select(max_score, max(max_score, totals{{ j }}.x), slice + {{ j * slices }} < used_splits);
{% endfor %}
  var sum = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
  var weight_sum = 0.0f;
{% for j in range(splits_per_slice) %}
  if (slice + {{ j * slices }} < used_splits) {
    sum += exp(totals{{ j }}.x - max_score) * sum{{ j }};
    weight_sum += exp(totals{{ j }}.x - max_score) * totals{{ j }}.y;
  }
{% endfor %}

  // The first slice adds up all of them.
  sums[thread] = sum;
  if (thread % {{ lanes }} == 0) {
    max_scores[slice] = max_score;
    weight_sums[slice] = weight_sum;
  }
  workgroupBarrier();
  if (slice > 0 || vector >= {{ vectors }}) { return; }
{% for other in range(1, slices) %}
  max_score = max(max_score, max_scores[{{ other }}]);
{% endfor %}
  sum = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
  weight_sum = 0.0f;
{% for other in range(slices) %}
  sum += exp(max_scores[{{ other }}] - max_score) * sums[{{ other * lanes }} + thread];
  weight_sum += exp(max_scores[{{ other }}] - max_score) * weight_sums[{{ other }}];
{% endfor %}
{{ output_scale(has_sink, "max_score", "weight_sum", "query %% %d" % geometry.heads) }}
{% for component in "xyzw" %}
  out[query * {{ geometry.head_size }} + 4 * vector + {{ loop.index0 }}] = {{ out_type }}(sum.{{ component }} * scale);
{% endfor %}
