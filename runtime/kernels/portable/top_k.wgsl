// The KEPT best of each short row of element(row, column), in order. An invocation owns an element and counts those that beat
// it, so ties go to the lower column as ONNX asks. NaN counts as the greatest.
  let i = group * {{ threads }} + thread;
  if (i >= ROWS * WIDTH) { return; }
  let row = i / WIDTH;
  let own = i - row * WIDTH;
  let x = element(row, own);
  var rank = 0;
  for (var column = 0; column < WIDTH && rank < KEPT; column++) {
    let y = element(row, column);
    let x_nan = is_nan(f32(x));
    let y_nan = is_nan(f32(y));
    let tied = select(y == x, x_nan && y_nan, x_nan || y_nan);
    let greater = select(y > x, y_nan, x_nan || y_nan);
    rank += i32(select({{ "greater" if largest else "!greater" }}, column {{ ">" if last else "<" }} own, tied));
  }
  if (rank < KEPT) { put(row, rank, own); }
