// Running sums along each row of element(row, column), in float32 or integers. An invocation owns a row.
  let row = group * {{ threads }} + thread;
  if (row >= ROWS) { return; }
  var total = {{ type }}(0);
  for (var done = 0; done < WIDTH; done++) {
    let column = {{ "WIDTH - 1 - done" if reverse else "done" }};
    let next = total + {{ type }}(element(row, column));
    put(row, column, {{ "total" if exclusive else "next" }});
    total = next;
  }
