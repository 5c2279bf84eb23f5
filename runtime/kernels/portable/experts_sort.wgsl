// Sorts PAIRS pairs by pick(pair), their expert, and cuts each expert's run into tiles of up to {{ tile_rows }} rows.
// It calls put_position(pair, position) for each pair, and describe(tile, expert, first position, pairs, first tile)
// for each of TILES tiles. The unused ones come last, and have no pairs.
// Every workgroup counts all pairs, and places those of its own experts. The order within a run is left to chance,
// which no result depends on.
{% macro each_pair() %}
  for (var base = thread; base < PAIRS; base += {{ threads * unroll }}) {
{% for i in range(unroll) %}
    let pick{{ i }} = pick(min(base + {{ i * threads }}, PAIRS - 1));
{% endfor %}
{% for i in range(unroll) %}
    if (base + {{ i * threads }} < PAIRS) { {{ caller("base + %d" % (i * threads), "pick%d" % i) }} }
{% endfor %}
  }
{% endmacro %}
  {{ shared("tallies", "atomic<i32>", experts) }}
  {{ shared("counts", "i32", experts) }}
  {{ shared("used_tiles", "i32", 1) }}
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) { atomicStore(&tallies[expert], 0); }
  workgroupBarrier();
{% call(pair, expert) each_pair() %}atomicAdd(&tallies[{{ expert }}], 1);{% endcall %}
  workgroupBarrier();
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    counts[expert] = atomicLoad(&tallies[expert]);
  }
  workgroupBarrier();

  // An expert's tally becomes the next free position of its run.
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    var first = 0;
    var first_tile = 0;
    for (var other = 0; other < expert; other++) {
      first += counts[other];
      first_tile += i32(u32(counts[other] + {{ tile_rows - 1 }}) / {{ tile_rows }}u);
    }
    atomicStore(&tallies[expert], first);
    let end = first_tile + (counts[expert] + {{ tile_rows - 1 }}) / {{ tile_rows }};
    if (expert == {{ experts - 1 }}) { used_tiles[0] = end; }
    for (var tile = first_tile + group; tile < end; tile += GROUPS) {
      describe(tile, integer(expert), integer(first), integer(counts[expert]), integer(first_tile));
    }
  }
  workgroupBarrier();
  for (var tile = used_tiles[0] + group * {{ threads }} + thread; tile < TILES; tile += GROUPS * {{ threads }}) {
    describe(tile, integer(0), integer(0), integer(0), integer(tile));
  }
{% call(pair, expert) each_pair() -%}
  if ({{ expert }} % GROUPS == group) { put_position({{ pair }}, integer(atomicAdd(&tallies[{{ expert }}], 1))); }
{%- endcall %}
