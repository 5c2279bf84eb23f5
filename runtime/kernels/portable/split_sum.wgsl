// Adds up partial_sum(split * M + row, column) over the splits in their order, in float32, and calls the epilogue with
// one such sum for each part. An invocation owns one call.
{% macro total(part_offset) %}
{% for split in range(splits) %}
    partial_sum({{ split }} * M + row, column + {{ part_offset }}){% if not loop.last %} +{% endif +%}
{% endfor %}
{% endmacro %}
  let row = (group * {{ threads }} + thread) / {{ columns }};
  let column = (group * {{ threads }} + thread) % {{ columns }};
  if (row >= M) { return; }
  epilogue(row, column
{% for part_offset in part_offsets %}
    , {{ total(part_offset) | trim }}
{% endfor %}
  );
