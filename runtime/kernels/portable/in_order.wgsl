// Applies updates that may fall on one element. Layouts and types are those of the generated function.
// An invocation owns a lane of updates, whose elements no other lane touches, and applies them in order.
  let lane = group * {{ threads }} + thread;
  if (lane >= LANES) { return; }
  for (var step = 0; step < STEPS; step++) {
    update(lane, step);
  }
