// Running sums along each row of element(row, column), in float32 or integers.
// An invocation owns a short row. A workgroup owns a long one, and each of its invocations a stretch of it.
  var total = {{ type }}(0);
{% if serial %}
  let row = group * {{ threads }} + thread;
  if (row >= ROWS) { return; }
  let begin = 0;
  let end = WIDTH;
{% else %}
  {{ shared("totals", type, threads) }}
  let row = group;
  let begin = thread * ((WIDTH + {{ threads - 1 }}) / {{ threads }});
  let end = min(begin + (WIDTH + {{ threads - 1 }}) / {{ threads }}, WIDTH);
  for (var done = begin; done < end; done++) { total += element(row, {{ column }}); }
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
    put(row, {{ column }}, {{ "total" if exclusive else "next" }});
    total = next;
  }
