// Index scores on compute capability 9.0: the sum over heads of weight(b, s, h) * relu(query . key), with float32 sums.
// One warpgroup copies tiles of 64 keys. Each of two others multiplies them by 256 heads, those of a few queries, and
// rectifies, weighs and adds its sums while the other multiplies. The queries of both make a band. Blocks take equal
// shares of the bands, which lie early and late ones in turns, since a causal mask makes the late ones longer.
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
  using T = {{ element_type }};
  constexpr int HEADS = {{ heads }},
                SIZE = {{ head_size }},
                PADDED_HEADS = {{ padded_heads }},
                QUERIES = 256 / PADDED_HEADS,  // of one warpgroup
                PIECES = {{ panels }} * 8,     // of 16 bytes, in a row of a tile
                ROWS_AT_ONCE = 128 / PIECES,   // that a warpgroup copies
                STAGES = {{ stages }},
                LAG = 2,                       // the tiles whose copies may be under way
                HEAD_BYTES = 256 * PIECES * 16,
                KEY_BYTES = 64 * PIECES * 16;
{{ hopper() }}
{{ wgmma("multiply", element_type, 256, false, false) }}
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 head_tiles = (__cvta_generic_to_shared(tiles) + 1023) & ~1023u,
            ring = head_tiles + 2 * HEAD_BYTES,
            full = ring + STAGES * KEY_BYTES,
            empty = full + 8 * STAGES;
  if (group >= GROUPS) return;
  if (thread < STAGES) start_barrier(full + 8 * thread, 128), start_barrier(empty + 8 * thread, 8);
  __syncthreads();
  wait_for_inputs();

  const int lane = thread % 32,
            piece = thread % PIECES,
            bands_per_list = (SEQUENCE + 2 * QUERIES - 1) / (2 * QUERIES),
            bands = BATCH * bands_per_list;
  const bool is_channel = 8 * piece < SIZE;
  // This block's share, in units of which each band has GROUPS.
  const long long share_start = (long long)group * bands,
                  share_end = share_start + bands;
  int turn = share_start / GROUPS, b, first_query, end, first_tile, end_tile, tiles_done = 0;
  // Moves on to this block's tiles of its next band, if there is one.
  auto take_band = [&] {
    const long long start = (long long)turn * GROUPS;
    if (start >= share_end) return false;
    const int band = turn % 2 ? turn / 2 : bands - 1 - turn / 2;
    b = band / bands_per_list,
    first_query = band % bands_per_list * 2 * QUERIES;
    end = 0;
    for (int i = lane; i < 2 * QUERIES; i += 32) end = max(end, needed(b, min(first_query + i, SEQUENCE - 1)));
    end = __reduce_max_sync(~0u, end);
    const int band_tiles = (end + 63) / 64;
    first_tile = u32(max(share_start - start, 0ll)) * band_tiles / GROUPS,
    end_tile = u32(min(share_end - start, (long long)GROUPS)) * band_tiles / GROUPS;
    turn++;
    return true;
  };

  if (thread < 128) {
    // The producer warpgroup.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    auto announce = [&](int tile) { publish_tiles(), signal(full + 8 * (tile % STAGES)); };
    while (take_band())
      for (int tile = first_tile; tile < end_tile; tile++, tiles_done++) {
        const u32 stage = ring + tiles_done % STAGES * KEY_BYTES;
        await(empty + 8 * (tiles_done % STAGES), tiles_done / STAGES + 1);
#pragma unroll 4
        for (int row = thread / PIECES; row < 64; row += ROWS_AT_ONCE) {
          const uint4* key = (const uint4*)key_address(b, min(64 * tile + row, end - 1));
          copy_piece(swizzled(stage, 64, row, piece), is_channel ? key + piece : key, is_channel);
        }
        asm volatile("cp.async.commit_group; cp.async.wait_group %0;" :: "n"(LAG) : "memory");
        if (tiles_done >= LAG) announce(tiles_done - LAG);
      }
    asm volatile("cp.async.wait_all;" ::: "memory");
    for (int tile = max(tiles_done - LAG, 0); tile < tiles_done; tile++) announce(tile);
  } else {
    // The two consumer warpgroups.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int consumer = __shfl_sync(~0u, thread / 128 - 1, 0);
    const u32 head_tile = head_tiles + consumer * HEAD_BYTES;
    auto sync_consumer = [&] { asm volatile("bar.sync %0, 128;" :: "r"(1 + consumer) : "memory"); };
    // Of two values that neighbouring lanes both have a part of, each lane is left with the sum of one.
    auto traded = [&](f32 first, f32 second, int distance) {
      const bool keeps_second = lane & distance;
      return (keeps_second ? second : first) + __shfl_xor_sync(~0u, keeps_second ? first : second, distance);
    };
    f32 sums[32][4] = {};
    while (take_band()) {
      if (first_tile == end_tile) continue;
      const int own_query = first_query + consumer * QUERIES;
      sync_consumer();
#pragma unroll 4
      for (int row = thread % 128 / PIECES; row < 256; row += ROWS_AT_ONCE) {
        const int h = row % PADDED_HEADS,
                  s = min(own_query + row / PADDED_HEADS, SEQUENCE - 1);
        const uint4* head = (const uint4*)query_address(b, s, min(h, HEADS - 1));
        copy_piece(swizzled(head_tile, 256, row, piece), is_channel ? head + piece : head, is_channel && h < HEADS);
      }
      f32 weights[64];  // of this lane's columns
#pragma unroll
      for (int i = 0; i < 64; i++) {
        const int h = i / 2 * 8 % PADDED_HEADS + lane % 4 * 2 + i % 2,
                  s = min(own_query + i / 2 * 8 / PADDED_HEADS, SEQUENCE - 1);
        const f32 own = weight(b, s, min(h, HEADS - 1));
        weights[i] = h < HEADS ? own : 0.0f;
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
      publish_tiles();
      sync_consumer();

      // A lane stores one key's score for every second query.
      const int stored_query = own_query + lane / 2 % 2;
      f32* const row_scores = scores + size_t(b * SEQUENCE + stored_query) * {{ pitch }};
      int t = 64 * first_tile + thread % 128 / 32 * 16 + lane % 2 * 8 + lane / 4;
#pragma unroll 1
      for (int tile = first_tile; tile < end_tile; tile++, tiles_done++, t += 64) {
        const u32 slot = tiles_done % STAGES;
        await(full + 8 * slot, tiles_done / STAGES);
        hold(sums, 32);
        begin_products();
#pragma unroll
        for (int step = 0; step < (SIZE + 15) / 16; step++)
          multiply(sums, along_channels(ring + slot * KEY_BYTES, 64, step), along_channels(head_tile, 256, step), step);
        end_products();
        {{ wait_for_wgmma(0) }}
        hold(sums, 32);
        if (lane == 0) signal(empty + 8 * slot);
#pragma unroll
        for (int pair = 0; pair < QUERIES; pair += 2) {
          f32 totals[2][2] = {};  // by query, and by which of the lane's two keys
#pragma unroll
          for (int i = 0; i < PADDED_HEADS; i++) {
            const int j = i % 4,
                      second = i / 4 % 2,
                      eight = (pair + second) * PADDED_HEADS / 8 + i / 8;
            f32& total = totals[second][j / 2];
            total = fmaf(weights[2 * eight + j % 2], fmaxf(sums[eight][j], 0.0f), total);
          }
          const f32 score = traded(traded(totals[0][0], totals[0][1], 1), traded(totals[1][0], totals[1][1], 1), 2);
          if (t < end && stored_query + pair < SEQUENCE) row_scores[size_t(pair) * {{ pitch }} + t] = score;
        }
      }
    }
  }
