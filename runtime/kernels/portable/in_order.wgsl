// Updates that may fall on one element. An invocation owns a lane, which no other touches, and applies its updates in order.
  let lane = group * {{ threads }} + thread;
  if (lane >= LANES) { return; }
  for (var turn = 0; turn < TURNS; turn++) { update(lane, turn); }
