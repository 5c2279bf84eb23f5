// The columns of the K greatest of each row of element(row, column), ascending, by a cluster of blocks for each row.
// A block owns a run of columns, and stages their keys in shared memory, in segments if they are many. The K-th key is
// found 12 bits at a time: each block counts its own keys, and reads the counts of all. Prefix sums then place the keys
// above it, and as many of those that equal it as there is room for, from the lowest column on.
{% from "portable/macros.wgsl" import add %}
{% from "portable/top_k_macros.wgsl" import float_key %}
{% from "portable/indexer_macros.wgsl" import make_lists, scan %}
{% set is_cluster = blocks_per_row > 1 %}
  constexpr int BLOCKS = {{ blocks_per_row }},
                THREADS = {{ threads }},
                SEGMENT = {{ segment }},  // up to 32 keys for each thread
                MAX_K = {{ max_k }},
                BINS = 4096,              // in 64 groups of 64
                QUADS = BINS / 4 / THREADS,
                LOADS = 8;                // that a thread has under way
  extern __shared__ uint4 dynamic[];
  // Passes take turns at two sets of counts, since other blocks may still be reading the last.
  int* const all_counts = (int*)dynamic;
  u32* const staged = (u32*)(all_counts + 2 * BINS);
  int* const found = (int*)(staged + SEGMENT);  // this block's picks, as places in the segment
  int* const row_picks = found + MAX_K;         // the first block is sent all picks, and their values after them
  __shared__ __align__(16) int all_group_counts[2][64], verdict[8], scanned[THREADS / 32];
  if (group >= GROUPS) return;
  const int row = group / BLOCKS,
            rank = group % BLOCKS,
            lane = thread % 32;
  auto clear_counts = [&](int set) {
#pragma unroll
    for (int i = 0; i < QUADS; i++) dynamic[set * BINS / 4 + i * THREADS + thread] = make_uint4(0, 0, 0, 0);
  };
  clear_counts(0), clear_counts(1);
{% if is_cluster %}
  // Only shared memory is ordered where the compiler can say so, which saves a fence for the whole device.
  auto sync_row = [] {
#if __CUDACC_VER_MAJOR__ >= 13
    asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
    asm volatile("barrier.cluster.wait;" ::: "memory");
  };
  auto in_block = [](const void* own, int block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(u32(__cvta_generic_to_shared(own))), "r"(block));
    return address;
  };
  auto pair_of = [&](const int* own, int block) {
    int2 pair;
    asm volatile("ld.shared::cluster.v2.u32 { %0, %1 }, [%2];"
                 : "=r"(pair.x), "=r"(pair.y) : "r"(in_block(own, block)) : "memory");
    return pair;
  };
  __shared__ unsigned long long all_sent;  // a barrier that counts the bytes of `row_picks`
  const u32 barrier = __cvta_generic_to_shared(&all_sent);
  if (thread == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(barrier) : "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (thread == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(8 * K) : "memory");
{% else %}
  auto sync_row = [] { __syncthreads(); };
  auto pair_of = [](const int* own, int) { return *(const int2*)own; };
  __syncthreads();
{% endif %}
  auto deliver = [&](int place, int column, f32 value) {
    put(row, place, column, value);
{% if drops_repeats and is_cluster %}
    auto send = [&](const int* to, u32 word) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
                   :: "r"(in_block(to, 0)), "r"(word), "r"(in_block(&all_sent, 0)) : "memory");
    };
    send(row_picks + place, column), send(row_picks + MAX_K + place, to_bits(value));
{% elif drops_repeats %}
    row_picks[place] = column, row_picks[MAX_K + place] = to_bits(value);
{% endif %}
  };
  wait_for_inputs();

  const int columns = contenders(row);
  if (columns <= K || K == 0) {
    for (int i = rank * THREADS + thread; i < K; i += BLOCKS * THREADS) deliver(i, i, element(row, i));
  } else {
    const int run = (columns - 1) / BLOCKS + 1,
              start = min(rank * run, columns),
              end = min(start + run, columns);
    // The K-th key starts with the `known` bits of `threshold`. It is the `remaining`-th of the `tied` keys that do.
    // Earlier blocks have `tied_before` of those, and `above_before` greater ones.
    u32 threshold = 0, known = 0;
    int remaining = K, tied, tied_before, above_before = 0;
    // For the first warp: of 64 counts that each block has, the one in which the K-th key lies.
    auto search = [&](const int* own) {
      int2 all = {}, earlier = {};  // lane 0 has the greatest two
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        const int2 pair = pair_of(own + 62 - 2 * lane, block);
        all.x += pair.x, all.y += pair.y;
        if (block < rank) earlier.x += pair.x, earlier.y += pair.y;
      }
      int through = all.x + all.y;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += other;
      }
      const bool passes_lower = through < remaining,
                 passes_upper = through - all.x < remaining;
      const int passed = __popc(__ballot_sync(~0u, passes_lower)) + __popc(__ballot_sync(~0u, passes_upper));
      remaining -= __reduce_add_sync(~0u, passes_lower * all.x + passes_upper * all.y);
      above_before += __reduce_add_sync(~0u, passes_lower * earlier.x + passes_upper * earlier.y);
      tied = __shfl_sync(~0u, passed % 2 ? all.x : all.y, passed / 2);
      tied_before = __shfl_sync(~0u, passed % 2 ? earlier.x : earlier.y, passed / 2);
      return 63 - passed;
    };
    // A thread stages the same places of each segment, and reads back its own until the picks are collected.
    auto key_at = [&](int column) {
      let x = element(row, column);
{{ float_key("key", "x") }}
      return key;
    };
    auto stage = [&](int first_column) {
      const int count = min(end - first_column, SEGMENT);
#pragma unroll 1
      for (int first = 0; first < count; first += LOADS * THREADS) {
        u32 keys[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) keys[i] = key_at(first_column + min(first + i * THREADS + thread, count - 1));
#pragma unroll
        for (int i = 0; i < LOADS; i++) staged[first + i * THREADS + thread] = keys[i];
      }
    };

    int staged_from = -1;
#pragma unroll 1
    for (int pass = 0; pass < 3; pass++) {
      const int shift = max(20 - 12 * pass, 0);
      int* const counts = all_counts + pass % 2 * BINS;
      int* const group_counts = all_group_counts[pass % 2];
      if (pass == 2) clear_counts(0), __syncthreads();
      // Segments go from the last to the first, which then need not be staged again.
#pragma unroll 1
      for (int from = start + max(end - start - 1, 0) / SEGMENT * SEGMENT; from >= start; from -= SEGMENT) {
        if (from != staged_from) stage(staged_from = from);
        const int count = min(end - from, SEGMENT);
#pragma unroll 1
        for (int first = thread; first < count; first += LOADS * THREADS) {
          u32 keys[LOADS];
#pragma unroll
          for (int i = 0; i < LOADS; i++) keys[i] = staged[first + i * THREADS];
#pragma unroll
          for (int i = 0; i < LOADS; i++)
            if ((first + i * THREADS < count) & ((keys[i] & known) == threshold))
              atomicAdd(&counts[keys[i] >> shift & (BINS - 1)], 1);
        }
      }
      __syncthreads();
      int sum = 0;
#pragma unroll
      for (int i = 0; i < QUADS; i++) {
        const int4 four = ((const int4*)counts)[thread * QUADS + i];
        sum += four.x + four.y + four.z + four.w;
      }
#pragma unroll
      for (int distance = 1; distance < 16 / QUADS; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (thread % (16 / QUADS) == 0) group_counts[thread / (16 / QUADS)] = sum;
      sync_row();
      if (thread < 32) {
        const int first = 64 * search(group_counts),
                  digit = first + search(counts + first);
        if (lane == 0)
          verdict[0] = digit, verdict[1] = remaining, verdict[2] = tied, verdict[3] = tied_before,
          verdict[4] = above_before;
      }
      __syncthreads();
      threshold |= u32(verdict[0]) << shift, known |= u32(BINS - 1) << shift;
      remaining = verdict[1], tied = verdict[2], tied_before = verdict[3], above_before = verdict[4];
      if (tied == remaining) break;
    }
{% if is_cluster %}
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");  // no block leaves while its counts may be read
{% endif %}

    int place = above_before + min(tied_before, remaining),
        room = max(remaining - tied_before, 0);  // for tied keys
#pragma unroll 1
    for (int from = start; from < end; from += SEGMENT) {
      if (from > start) __syncthreads(), stage(from), __syncthreads();
      // A thread now has a run of keys. It starts at a quad of its own, against bank conflicts.
      const int count = min(end - from, SEGMENT),
                quads = 1 << (32 - __clz((count - 1) / (4 * THREADS))),
                first = 4 * quads * thread,
                own = min(max(count - first, 0), 4 * quads);
      auto reach = [](uint4 keys, u32 limit) {
        return u32(keys.x >= limit) | (keys.y >= limit) << 1 | (keys.z >= limit) << 2 | (keys.w >= limit) << 3;
      };
      u32 reaching = 0, above = 0;  // a bit for each key
#pragma unroll 2
      for (int i = 0; i < quads; i++) {
        const int quad = (i + lane * quads / 8) & (quads - 1);
        const uint4 keys = ((const uint4*)(staged + first))[quad];
        reaching |= reach(keys, threshold) << 4 * quad;
        above |= reach(keys, (threshold | ~known) + 1) << 4 * quad;
      }
      reaching &= own < 32 ? (1u << own) - 1 : ~0u;
      above &= reaching;
      // One sum has the tied keys in its upper half, and those above them in its lower.
{{ scan("before", "total", "__popc(above) + (__popc(reaching ^ above) << 16)", add, 0, threads, true) }}
      int slot = (before & 0xffff) + min(before >> 16, room),
          own_room = room - (before >> 16);
      for (; reaching; reaching &= reaching - 1) {
        const int bit = __ffs(reaching) - 1;
        if (above >> bit & 1 || own_room-- > 0) found[slot++] = first + bit;
      }
      __syncthreads();
      const int taken = (total & 0xffff) + min(total >> 16, room);
#pragma unroll 1
      for (int i = thread; i < taken; i += THREADS) {
        const u32 key = staged[found[i]];
        deliver(place + i, from + found[i], from_bits(key >> 31 ? key & 0x7fffffffu : ~key));
      }
      place += taken, room -= min(total >> 16, room);
    }
{% if is_cluster %}
    asm volatile("barrier.cluster.wait;" ::: "memory");
{% endif %}
  }
{% if drops_repeats %}

{% if is_cluster %}
  if (rank) return;
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0;"
               "@!p bra again; }" :: "r"(barrier) : "memory");
{% else %}
  __syncthreads();
{% endif %}
  // The lists read this row's picks and their values where they lie in shared memory.
{% if stores_columns %}
  picks = row_picks - size_t(row) * K;
{% endif %}
  best = (f32*)row_picks + MAX_K - size_t(row) * K;
{{ make_lists(drops_repeats, threads, true) }}
{% endif %}
