// The KEPT best of each long row of element(row, column), in order. A workgroup owns a row.
// An element's key is unsigned words that sort as it should, with its column last, so that no two are equal. The KEPT-th
// key is found a byte at a time by counting; the keys that reach it are then sorted by a bitonic network.
{% set last_word = words - 1 %}
{% macro load_key(column) %}
      let x = element(group, {{ column }});
{% if floats %}
      let bits = select(select(to_bits(x), 0u, to_bits(x) == 0x80000000u), 0x7fc00000u, is_nan(x));
      let key0 = {{ flip }}select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
{% else %}
      let key0 = {{ flip }}(u32(x{{ " >> 32" if words == 3 else "" }}) ^ 0x80000000u);
{% if words == 3 %}
      let key1 = {{ flip }}u32(x);
{% endif %}
{% endif %}
      let key{{ last_word }} = {{ "" if last else "~" }}u32({{ column }});
{% endmacro %}
{% macro before(a, b) -%}
  {% for w in range(words) %}{{ a }}{{ w }} > {{ b }}{{ w }}{% if not loop.last %} || ({{ a }}{{ w }} == {{ b }}{{ w }} && ({% endif %}{% endfor %}{{ "))" * last_word }}
{%- endmacro %}
{% macro at(i, w) -%}
  kept[{{ "" if on_chip else "group * %d + " % (room * words) }}{{ w * room }} + {{ i }}]
{%- endmacro %}
{% set barrier = "workgroupBarrier();" if on_chip else "storageBarrier();" %}
{% set word = "u32" if on_chip else "i32" %}
  {{ shared("counts", "atomic<i32>", 257) }}{{ shared("sums", "i32", 16) }}{{ shared("kept", "u32", room * words) if on_chip else "" }}
  var wanted = KEPT;
  var open = KEPT < WIDTH;
{% for w in range(words) %}
  var least{{ w }} = 0u;
{% endfor %}
{% for w in range(words) %}
  for (var shift = 24; shift >= 0 && open; shift -= 8) {
    if (thread < 256) { atomicStore(&counts[thread], 0); }
    workgroupBarrier();
    for (var column = thread; column < WIDTH; column += {{ threads }}) {
{{ load_key("column") }}
      if ({% for v in range(w) %}key{{ v }} == least{{ v }} && {% endfor %}((key{{ w }} ^ least{{ w }}) >> u32(shift)) < 256u) {
        atomicAdd(&counts[(key{{ w }} >> u32(shift)) & 255u], 1);
      }
    }
    workgroupBarrier();
    if (thread < 16) {
      sums[thread] = {% for i in range(16) %}atomicLoad(&counts[thread * 16 + {{ i }}]){{ ";" if loop.last else " + " }}{% endfor %}

    }
    workgroupBarrier();
    var digit = 255;
    for (; sums[digit / 16] < wanted; digit -= 16) { wanted -= sums[digit / 16]; }
    for (; atomicLoad(&counts[digit]) < wanted; digit--) { wanted -= atomicLoad(&counts[digit]); }
    least{{ w }} |= u32(digit) << u32(shift);
    open = atomicLoad(&counts[digit]) > wanted;
    workgroupBarrier();
  }
{% endfor %}

  var size = 1;
  while (size < KEPT) { size *= 2; }
  if (thread == 0) { atomicStore(&counts[256], 0); }
  workgroupBarrier();
  for (var column = thread; column < WIDTH; column += {{ threads }}) {
{{ load_key("column") }}
    if (!({{ before("least", "key") }})) {
      let slot = atomicAdd(&counts[256], 1);
      {% for w in range(words) %}{{ at("slot", w) }} = {{ word }}(key{{ w }}); {% endfor %}

    }
  }
  // Every comparison puts the better key first, so the slots from KEPT on need not exist.
  for (var run = 2; run <= size; run *= 2) {
    for (var gap = run / 2; gap > 0; gap /= 2) {
      {{ barrier }}
      for (var pair = thread; pair < size / 2; pair += {{ threads }}) {
        let i = 2 * pair - (pair & (gap - 1));
        let j = i ^ select(gap, run - 1, 2 * gap == run);
        if (j < KEPT) {
          {% for w in range(words) %}let a{{ w }} = u32({{ at("i", w) }}); let b{{ w }} = u32({{ at("j", w) }}); {% endfor %}

          if ({{ before("b", "a") }}) {
            {% for w in range(words) %}{{ at("i", w) }} = {{ word }}(b{{ w }}); {{ at("j", w) }} = {{ word }}(a{{ w }}); {% endfor %}

          }
        }
      }
    }
  }
  {{ barrier }}
  for (var rank = thread; rank < KEPT; rank += {{ threads }}) { put(group, rank, i32({{ "" if last else "~" }}{{ at("rank", last_word) }})); }
