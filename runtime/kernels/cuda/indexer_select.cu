// The columns of the K greatest of each row of element(row, column), ascending, by a cluster of blocks for each row.
// A warp owns a run of columns, and takes them in rounds of four for each lane. Keys stay in shared memory, as far
// as there is room. The K-th key is found a byte at a time: each block adds its counts to those of all blocks. Prefix
// sums then place the keys above it, and as many of those that equal it as there is room for, lowest first.
{% from "portable/top_k_macros.wgsl" import float_key %}
{% from "portable/indexer_macros.wgsl" import make_lists %}
{# Calls visit(key, column) for each of this thread's keys. #}
{% macro for_each_key(visit) %}
    {
      auto four = [&](uint4 keys, int column) {
        {{ visit }}(keys.x, column), {{ visit }}(keys.y, column + 32);
        {{ visit }}(keys.z, column + 64), {{ visit }}(keys.w, column + 96);
      };
#pragma unroll 2
      for (int round = 0; round < min(rounds, KEPT_ROUNDS); round++)
        four(kept[round * {{ threads }} + thread], first_column + round * 128);
#pragma unroll 1
      for (int round = KEPT_ROUNDS; round < rounds; round++) four(computed(round), first_column + round * 128);
    }
{% endmacro %}
  constexpr int BLOCKS = {{ blocks_per_row }},
                WARPS = {{ threads // 32 }},
                KEPT_ROUNDS = {{ kept_rounds }},
                ROUNDS_AT_ONCE = KEPT_ROUNDS < 4 ? KEPT_ROUNDS : 4;
  extern __shared__ uint4 kept[];
  __shared__ __align__(16) int counts[4][256], scanned[WARPS];
  __shared__ int2 tallies[BLOCKS * WARPS];  // each warp's keys above the threshold, and equal to it
  if (group >= GROUPS) return;
  const int row = group / BLOCKS,
            lane = thread % 32,
            warp = group % BLOCKS * WARPS + thread / 32;
{% if blocks_per_row > 1 %}
  __shared__ __align__(16) int totals[4][256];
  auto sync_row = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
  auto in_block = [](const void* own, int block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(u32(__cvta_generic_to_shared(own))), "r"(block));
    return address;
  };
{% else %}
  auto& totals = counts;
  auto sync_row = [] { __syncthreads(); };
{% endif %}
  for (int i = thread; i < 4 * 256; i += {{ threads }}) counts[i / 256][i % 256] = totals[i / 256][i % 256] = 0;
  sync_row();
  wait_for_inputs();

  const int columns = contenders(row);
  if (columns <= K || K == 0) {
    for (int column = warp * 32 + lane; column < K; column += BLOCKS * {{ threads }}) put(row, column, column);
  } else {
    const int rounds = (columns - 1) / (BLOCKS * WARPS * 128) + 1,
              first_column = warp * rounds * 128 + lane;
    // Past the row's end the key is 0, which is below that of every number.
    auto key_at = [&](int column) {
      let x = element(row, min(column, columns - 1));
{{ float_key("key", "x") }}
      return column < columns ? key : 0u;
    };
    auto computed = [&](int round) {
      const int column = first_column + round * 128;
      return make_uint4(key_at(column), key_at(column + 32), key_at(column + 64), key_at(column + 96));
    };
    auto sum_of_lanes = [](int value) {
#pragma unroll
      for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
      return value;
    };

#pragma unroll 1
    for (int first = 0; first < min(rounds, KEPT_ROUNDS); first += ROUNDS_AT_ONCE) {
      uint4 keys[ROUNDS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < ROUNDS_AT_ONCE; i++) keys[i] = computed(first + i);
#pragma unroll
      for (int i = 0; i < ROUNDS_AT_ONCE; i++)
        if (first + i < KEPT_ROUNDS) kept[(first + i) * {{ threads }} + thread] = keys[i];
    }

    int remaining = K;
    u32 threshold = 0, known = 0;  // `known` has the bits of the threshold that are decided
#pragma unroll 1
    for (int pass = 0; pass < 4; pass++) {
      const int shift = 24 - 8 * pass;
      auto count_key = [&](u32 key, int) {
        if ((key & known) == threshold) atomicAdd(&counts[pass][key >> shift & 255], 1);
      };
{{ for_each_key("count_key") }}
{% if blocks_per_row > 1 %}
      __syncthreads();
      if (const int count = counts[pass][thread % 256])
        for (int block = thread / 256; block < BLOCKS; block += {{ threads // 256 }})
          asm volatile("red.relaxed.cluster.shared::cluster.add.u32 [%0], %1;"
                       :: "r"(in_block(&totals[pass][thread % 256], block)), "r"(count) : "memory");
{% endif %}
      sync_row();
      // Each warp finds the digit for itself. A lane has eight digits, and lane 0 the greatest.
      const int4 low = ((const int4*)totals[pass])[62 - 2 * lane],
                 high = ((const int4*)totals[pass])[63 - 2 * lane];
      const int bins[8] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y, low.x},
                own = high.w + high.z + high.y + high.x + low.w + low.z + low.y + low.x;
      int through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += other;
      }
      const int finder = __ffs(__ballot_sync(~0u, through >= remaining)) - 1;
      int left = remaining - (through - own), digit = 255 - 8 * lane, in_bin = bins[0];
#pragma unroll
      for (int i = 1; i < 8; i++)
        if (left > in_bin) left -= in_bin, in_bin = bins[i], digit--;
      remaining = __shfl_sync(~0u, left, finder);
      threshold |= u32(__shfl_sync(~0u, digit, finder)) << shift;
      known |= 255u << shift;
      if (__shfl_sync(~0u, in_bin, finder) == remaining) break;
    }

    int above = 0, equal = 0;
    auto tally = [&](u32 key, int) { above += (key & known) > threshold, equal += (key & known) == threshold; };
{{ for_each_key("tally") }}
    above = sum_of_lanes(above), equal = sum_of_lanes(equal);
{% if blocks_per_row > 1 %}
    if (lane < BLOCKS)
      asm volatile("st.shared::cluster.v2.u32 [%0], { %1, %2 };"
                   :: "r"(in_block(&tallies[warp], lane)), "r"(above), "r"(equal) : "memory");
{% else %}
    if (lane == 0) tallies[warp] = make_int2(above, equal);
{% endif %}
    sync_row();
    above = equal = 0;
    for (int other = lane; other < warp; other += 32) above += tallies[other].x, equal += tallies[other].y;
    above = sum_of_lanes(above), equal = sum_of_lanes(equal);

    const u32 lower_lanes = (1u << lane) - 1;
    auto place_key = [&](u32 key, int column) {
      const bool is_above = (key & known) > threshold,
                 is_equal = (key & known) == threshold;
      const u32 aboves = __ballot_sync(~0u, is_above),
                equals = __ballot_sync(~0u, is_equal);
      const int equal_before = equal + __popc(equals & lower_lanes);
      if (is_above || (is_equal && equal_before < remaining))
        put(row, above + __popc(aboves & lower_lanes) + min(equal_before, remaining), column);
      above += __popc(aboves), equal += __popc(equals);
    };
{{ for_each_key("place_key") }}
  }
{% if drops_repeats %}
  sync_row();
  if (group % BLOCKS) return;
{{ make_lists(drops_repeats, threads, cuda) }}
{% endif %}
