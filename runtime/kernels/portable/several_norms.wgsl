// Several norms of a few rows each, as norm.wgsl computes them. A workgroup owns one row of one of them.
{% from "portable/macros.wgsl" import row_statistics, put_normalized %}
  {{ shared("scratch", "f32", threads) }}
{% for part in parts %}
{% set element = "element%d" % loop.index0 %}
  if (group >= {{ part.first_group }} && group < {{ part.first_group + part.rows }}) {
    let row = group - {{ part.first_group }};
{{ row_statistics(element, part.width, threads, part.centered, part.epsilon, cuda) }}
{{ put_normalized("put%d" % loop.index0, element, part.width, threads) }}
  }
{% endfor %}
