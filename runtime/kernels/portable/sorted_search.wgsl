// For each of NUMBERS rows of each table, how many of its WIDTH columns are is_below(row, column).
// A workgroup owns some rows of one table. It bisects if the table never descends, and otherwise reads all of it.
  {{ shared("descents", "atomic<i32>", 1) }}
  let groups_per_table = (NUMBERS + {{ threads * numbers_per_thread - 1 }}) / {{ threads * numbers_per_thread }};
  let table = group / groups_per_table;
  if (thread == 0) { atomicStore(&descents[0], 0); }
  workgroupBarrier();
  var own_descents = 0;
  for (var column = thread; column < WIDTH; column += {{ threads }}) { own_descents += descends(table, column); }
  if (own_descents > 0) { atomicAdd(&descents[0], own_descents); }
  workgroupBarrier();
  let is_sorted = atomicLoad(&descents[0]) == 0;

  let first = group % groups_per_table * {{ threads * numbers_per_thread }};
  let end = min(first + {{ threads * numbers_per_thread }}, NUMBERS);
  for (var number = first + thread; number < end; number += {{ threads }}) {
    let row = table * NUMBERS + number;
    var count = 0;
    if (is_sorted) {
      var limit = WIDTH;
      while (count < limit) {
        let middle = count + (limit - count) / 2;
        if (i32(is_below(row, middle)) > 0) { count = middle + 1; } else { limit = middle; }
      }
    } else {
      for (var column = 0; column < WIDTH; column++) { count += i32(is_below(row, column)); }
    }
    put(row, integer(count));
  }
