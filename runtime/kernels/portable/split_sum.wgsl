// Sums the slices of a split product in their order, in float32, and finishes it. An invocation owns a result.
  let row = (group * {{ threads }} + thread) / {{ columns }};
  let column = (group * {{ threads }} + thread) % {{ columns }};
  if (row >= M) { return; }
  finish(row, column{% for part in parts %}, {% for split in range(splits) %}{{ " + " if split else "" }}sliced({{ split }} * M + row, column + {{ part }}){% endfor %}{% endfor %});
