// The K best of each long row of element(row, column), in order, by radix select. A workgroup owns a row.
// An element's key is unsigned words that sort as it should, with its column last, so that no two are equal. The K-th
// key is found a byte at a time by counting; the keys that reach it are then sorted by a bitonic network.
// `kept` holds those keys as [word, slot] in workgroup memory or, if they do not fit, as [row, word, slot] in a buffer.
{% from "portable/top_k_macros.wgsl" import float_key, take_digit %}
{% macro load_key() %}
      let x = element(group, column);
{% if is_float %}
{{ float_key("key0", "x", value_flip) }}
{% elif is_int64 %}
      let key0 = {{ value_flip }}(u32((x >> 16u) >> 16u) ^ 0x80000000u);
      let key1 = {{ value_flip }}u32(x);
{% else %}
      let key0 = {{ value_flip }}(u32(x) ^ 0x80000000u);
{% endif %}
      let key{{ column_word.index }} = {{ column_flip }}u32(column);
{% endmacro %}
  {{ shared("counts", "atomic<i32>", 257) }}
  {{ shared("sums", "i32", 16) }}
{% if in_shared_memory %}
  {{ shared("kept", "u32", kept_words) }}
{% endif %}

  // Find the threshold, the K-th key. Each pass makes a histogram of one byte, over the keys that match it so far.
  var remaining = K;
  var undecided = K < WIDTH;
{% for word in words %}
  var threshold{{ word.index }} = 0u;
{% endfor %}
{% for word in words %}
  for (var shift = 24; shift >= 0 && undecided; shift -= 8) {
    if (thread < 256) { atomicStore(&counts[thread], 0); }
    workgroupBarrier();
    for (var column = thread; column < WIDTH; column += {{ threads }}) {
{{ load_key() }}
      if (
{% for earlier in range(word.index) %}
        key{{ earlier }} == threshold{{ earlier }} &&
{% endfor %}
        ((key{{ word.index }} ^ threshold{{ word.index }}) >> u32(shift)) < 256u
      ) {
        atomicAdd(&counts[(key{{ word.index }} >> u32(shift)) & 255u], 1);
      }
    }
{{ take_digit("threshold" ~ word.index) }}
  }
{% endfor %}

  // Collect the keys that reach the threshold. counts[256] is the next free slot.
  var size = 1;
  while (size < K) { size *= 2; }
  if (thread == 0) { atomicStore(&counts[256], 0); }
  workgroupBarrier();
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
{{ load_key() }}
    if (!({{ threshold_beats_key }})) {
      let slot = atomicAdd(&counts[256], 1);
{% for word in words %}
      kept[{{ word.start }} + slot] = {{ word_type }}(key{{ word.index }});
{% endfor %}
    }
  }

  // Sort them. Every comparison puts the better key first, so the slots from K on need not exist.
  for (var run = 2; run <= size; run *= 2) {
    for (var gap = run / 2; gap > 0; gap /= 2) {
      {{ barrier }}();
      for (var pair = thread; pair < size / 2; pair += {{ threads }}) {
        let i = 2 * pair - (pair & (gap - 1));
        let j = i ^ select(gap, run - 1, 2 * gap == run);
        if (j < K) {
{% for word in words %}
          let a{{ word.index }} = u32(kept[{{ word.start }} + i]);
          let b{{ word.index }} = u32(kept[{{ word.start }} + j]);
{% endfor %}
          if ({{ b_beats_a }}) {
{% for word in words %}
            kept[{{ word.start }} + i] = {{ word_type }}(b{{ word.index }});
            kept[{{ word.start }} + j] = {{ word_type }}(a{{ word.index }});
{% endfor %}
          }
        }
      }
    }
  }
  {{ barrier }}();
  for (var rank = thread; rank < K; rank += {{ threads }}) {
    put(group, rank, i32({{ column_flip }}kept[{{ column_word.start }} + rank]));
  }
