// The K best of each short row of element(row, column), in order. They are compared in their own type.
// An invocation owns an element, and finds its rank by counting those that beat it. NaN counts as the greatest.
// Ties go to the lower column as ONNX asks, unless the node selects the last index.
  let i = group * {{ threads }} + thread;
  if (i >= ROWS * WIDTH) { return; }
  let row = i / WIDTH;
  let own_column = i - row * WIDTH;
  let x = element(row, own_column);
  var rank = 0;
  for (var column = 0; column < WIDTH && rank < K; column++) {
    let y = element(row, column);
    let x_nan = is_nan(f32(x));
    let y_nan = is_nan(f32(y));
    let tied = select(y == x, x_nan && y_nan, x_nan || y_nan);
    let greater = select(y > x, y_nan, x_nan || y_nan);
    rank += i32(select({{ wins_by_value }}, {{ wins_tie }}, tied));
  }
  if (rank < K) { put(row, rank, own_column); }
