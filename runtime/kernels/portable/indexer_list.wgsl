// An attention's indices and counts, from lists of keys that have empty slots. A workgroup owns a query.
{% from "portable/indexer_macros.wgsl" import make_lists %}
  {{ shared("scanned", "i32", threads) }}
  let row = group;
{{ make_lists(drops_repeats, threads) }}
