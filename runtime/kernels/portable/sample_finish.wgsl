// Ends a step, in one workgroup. It takes each row's best token from best_scores and best_tokens, which are
// [row, split] and compared in float32. It makes that token the next input, reports it to the host in ring[step, row],
// and moves the past length forward. A row without a finite logit reports -1.
{% from "portable/macros.wgsl" import arg_max %}
  {{ shared("scores", "f32", threads) }}
  {{ shared("tokens", "i32", threads) }}
  for (var row = 0; row < ROWS; row++) {
    let best = best_scores[row * {{ num_splits }} + min(thread, {{ last_split }})];
    let token = best_tokens[row * {{ num_splits }} + min(thread, {{ last_split }})];
{{ arg_max(threads) }}
    if (thread == 0) {
      next_tokens[row] = max(tokens[0], 0);
      ring[TOTAL % {{ ring_steps }} * ROWS + row] = tokens[0];
    }
    workgroupBarrier();
  }
  if (thread == 0) { lengths[0] = TOTAL; }
