// The columns of the K greatest of each row of element(row, column), in ascending order. A workgroup owns a row.
// The K-th key is found a byte at a time by counting. Prefix sums then place the keys above it, and as many of those
// that equal it as there is room for, from the lowest column on.
{% from "portable/macros.wgsl" import add %}
{% from "portable/top_k_macros.wgsl" import float_key, take_digit %}
{% from "portable/indexer_macros.wgsl" import make_lists, scan %}
{% macro load_key() %}
      let x = element(row, column);
{{ float_key("key", "x") }}
{% endmacro %}
  {{ shared("counts", "atomic<i32>", 256) }}
  {{ shared("sums", "i32", 16) }}
  {{ shared("scanned", "i32", threads) }}
  let row = group;
  let columns = as_uniform(thread, contenders(row));
  if (columns <= K || K == 0) {
    for (var column = thread; column < K; column += {{ threads }}) { put(row, column, column, element(row, column)); }
  } else {
    var remaining = K;
    var undecided = true;
    var threshold = 0u;
    var known = 0u;  // the bits of the threshold that are decided
    for (var shift = 24; shift >= 0 && undecided; shift -= 8) {
      atomicStore(&counts[thread], 0);
      workgroupBarrier();
      for (var column = thread; column < columns; column += {{ threads }}) {
{{ load_key() }}
        if ((key & known) == threshold) { atomicAdd(&counts[(key >> u32(shift)) & 255u], 1); }
      }
{{ take_digit("threshold") }}
      known |= 255u << u32(shift);
    }

    // From here on an invocation has a run of columns.
    let run = (columns + {{ threads - 1 }}) / {{ threads }};
    let end = min(thread * run + run, columns);
    var own_above = 0;
    var own_equal = 0;
    for (var column = thread * run; column < end; column++) {
{{ load_key() }}
      own_above += i32((key & known) > threshold);
      own_equal += i32((key & known) == threshold);
    }
{{ scan("above", "all_above", "own_above", add, 0, threads) }}
{{ scan("equal", "all_equal", "own_equal", add, 0, threads) }}
    for (var column = thread * run; column < end; column++) {
{{ load_key() }}
      let is_above = (key & known) > threshold;
      let is_equal = (key & known) == threshold;
      if (is_above || (is_equal && equal < remaining)) { put(row, above + min(equal, remaining), column, x); }
      above += i32(is_above);
      equal += i32(is_equal);
    }
  }
{% if drops_repeats %}
  storageBarrier();
{{ make_lists(drops_repeats, threads) }}
{% endif %}
