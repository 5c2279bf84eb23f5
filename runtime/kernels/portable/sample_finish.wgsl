// Ends a step, in one workgroup: joins each row's shares, makes the token the next input, reports it to the host in a
// ring of steps, and moves the past forward. A row without a finite logit reports -1.
{% from "portable/macros.wgsl" import arg_max %}
  {{ shared("scores", "f32", threads) }}{{ shared("tokens", "i32", threads) }}
  for (var row = 0; row < ROWS; row++) {
    let best = best_scores[row * {{ shares }} + min(thread, {{ shares - 1 }})];
    let token = best_tokens[row * {{ shares }} + min(thread, {{ shares - 1 }})];
{{ arg_max(threads) }}
    if (thread == 0) {
      next_tokens[row] = max(tokens[0], 0);
      ring[TOTAL % {{ ring_steps }} * ROWS + row] = tokens[0];
    }
    workgroupBarrier();
  }
  if (thread == 0) { lengths[0] = TOTAL; }
