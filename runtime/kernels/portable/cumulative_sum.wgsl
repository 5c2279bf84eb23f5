// Cumulative sums along each row of element(row, column), accumulated in float32 or in integers.
// An invocation owns a short row. A workgroup owns a long one, and each of its invocations a chunk of it.
  var total = {{ type }}(0);
{% if serial %}
  let row = group * {{ threads }} + thread;
  if (row >= ROWS) { return; }
  let begin = 0;
  let end = WIDTH;
{% else %}
  {{ shared("totals", type, threads) }}
  let row = group;
  let begin = thread * ({{ chunk_size }});
  let end = min(begin + {{ chunk_size }}, WIDTH);
  for (var done = begin; done < end; done++) {
    total += element(row, {{ column }});
  }
  // Scan the chunks' totals, and start each chunk from the sum of those before it.
  for (var gap = 1; gap <= {{ threads }}; gap *= 2) {
    workgroupBarrier();
    totals[thread] = total;
    workgroupBarrier();
    if (thread >= gap) { total += totals[thread - gap]; }
  }
  total = select(totals[max(thread - 1, 0)], {{ type }}(0), thread == 0);
{% endif %}
  for (var done = begin; done < end; done++) {
    let next = total + element(row, {{ column }});
{% if exclusive %}
    put(row, {{ column }}, total);
{% else %}
    put(row, {{ column }}, next);
{% endif %}
    total = next;
  }
