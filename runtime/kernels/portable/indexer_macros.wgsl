{# Prefix sums over a workgroup, and the lists of keys that an attention is given. #}
{% from "portable/macros.wgsl" import add, maximum %}

{# Defines `before`, the integers `value` of the invocations before this one combined, and `total`, those of all.
   Both are at least `least`, which is neutral. It needs a workgroup array `scanned` with a slot for each.
   `by_warps` needs CUDA and compute capability 8.0, and only a slot for each warp. #}
{% macro scan(before, total, value, combine, least, threads, by_warps=false) %}
    var {{ before }} = {{ value }};
    var {{ total }} = {{ least }};
{% if by_warps %}
    {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(~0u, {{ before }}, distance);
        if (thread % 32 >= distance) {{ before }} = {{ combine(before, "other") }};
      }
      if (thread % 32 == 31) scanned[thread / 32] = {{ before }};
      {{ before }} = __shfl_up_sync(~0u, {{ before }}, 1);
      if (thread % 32 == 0) {{ before }} = {{ least }};
      __syncthreads();
{% set reduce = "__reduce_add_sync" if combine == add else "__reduce_max_sync" %}
      const int of_warp = thread % 32 < {{ threads // 32 }} ? scanned[thread % 32] : {{ least }},
                earlier = {{ reduce }}(~0u, thread % 32 < thread / 32 ? of_warp : {{ least }});
      {{ total }} = {{ reduce }}(~0u, of_warp);
      {{ before }} = {{ combine(before, "earlier") }};
    }
{% else %}
    scanned[thread] = {{ before }};
    workgroupBarrier();
    for (var distance = 1; distance < {{ threads }}; distance *= 2) {
      let other = select({{ least }}, scanned[max(thread - distance, 0)], thread >= distance);
      workgroupBarrier();
      {{ before }} = {{ combine(before, "other") }};
      scanned[thread] = {{ before }};
      workgroupBarrier();
    }
    {{ before }} = select({{ least }}, scanned[max(thread - 1, 0)], thread > 0);
    {{ total }} = scanned[{{ threads - 1 }}];
{% endif %}
    workgroupBarrier();
{% endmacro %}

{# Makes the indices and the count of `row`, as ListOptions says. In each round an invocation has four slots. #}
{% macro make_lists(drops_repeats, threads, by_warps=false) %}
  var slots_done = 0;
  var keys_done = 0;
{% for is_distinct in drops_repeats %}
{% set listed = "listed" ~ loop.index0 %}
{% set slots = "SLOTS" ~ loop.index0 %}
{% set greatest_done = "greatest_done" ~ loop.index0 %}
  var {{ greatest_done }} = -1;
  for (var round_start = 0; round_start < {{ slots }}; round_start += {{ 4 * threads }}) {
    let first_slot = round_start + 4 * thread;
{% for i in range(4) %}
    var entry{{ i }} = {{ listed }}(row, min(first_slot + {{ i }}, {{ slots }} - 1));
    entry{{ i }} = select(-1, entry{{ i }}, first_slot + {{ i }} < {{ slots }});
{% endfor %}
{% if is_distinct %}
    // A key above all before it is new, and one that equals the greatest of them is not. Only others are searched for.
{{ scan("greatest", "greatest_of_round", "max(max(entry0, entry1), max(entry2, max(entry3, -1)))", maximum, -1,
        threads, by_warps) }}
    greatest = max(greatest, {{ greatest_done }});
    {{ greatest_done }} = max({{ greatest_done }}, greatest_of_round);
{% for i in range(4) %}
    if (entry{{ i }} > greatest) {
      greatest = entry{{ i }};
    } else if (entry{{ i }} >= 0) {
      var repeats = entry{{ i }} == greatest;
      for (var earlier = first_slot + {{ i }} - 1; earlier >= 0 && !repeats; earlier--) {
        repeats = {{ listed }}(row, earlier) == entry{{ i }};
      }
      entry{{ i }} = select(entry{{ i }}, -1, repeats);
    }
{% endfor %}
{% endif %}
{{ scan("place", "keys_of_round", "i32(entry0 >= 0) + i32(entry1 >= 0) + i32(entry2 >= 0) + i32(entry3 >= 0)", add, 0,
        threads, by_warps) }}
    place += keys_done;
    keys_done += keys_of_round;
{% for i in range(4) %}
    if (first_slot + {{ i }} < {{ slots }}) {
      let from_back = SLOTS - 1 - (slots_done + first_slot + {{ i }} - place);
      put_key(row, select(from_back, place, entry{{ i }} >= 0), integer(entry{{ i }}));
    }
    place += i32(entry{{ i }} >= 0);
{% endfor %}
  }
  slots_done += {{ slots }};
{% endfor %}
  if (thread == 0) { put_count(row, integer(keys_done)); }
{% endmacro %}
