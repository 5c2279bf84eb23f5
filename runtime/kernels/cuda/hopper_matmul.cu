// x[M, K] times weight[n, K] on compute capability 9.0, with 16-bit operands and float32 sums.
// Blocks stay on their multiprocessors in pairs. A pair takes a tile of 256 rows and 256 columns, or 128 of each of two
// parts, and each block has the copy engine fetch half of those weights for both. Two warpgroups own 64 rows each. They
// round a tile's sums, and hand them to the epilogue in runs of 8 columns while the next tile is multiplied.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
{% set BULK_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" %}
{% set ARRIVE = "mbarrier.arrive.shared::cluster.b64" %}
  using T = {{ x_type }};
  constexpr int PARTS = {{ num_parts }},
                COLUMNS = {{ columns }},
                TILE_COLUMNS = 256 / PARTS,
                TILES_ACROSS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
  constexpr int STEPS = ({{ k }} + 63) / 64,
                STAGES = {{ stages }},
                PANEL = 128 * 128,  // in bytes
                BAND = 8;           // in rows of tiles
{{ tensor_cores(x_type) }}
{{ hopper() }}
{{ wgmma("add_products", x_type, 256, false, false) }}
  extern __shared__ __align__(16) unsigned char tiles[];
  // A stage is a panel of x and two of weights. It is empty once the warps of both blocks have read theirs.
  const u32 ring = (__cvta_generic_to_shared(tiles) + 1023) & ~1023u,
            full = ring + STAGES * 3 * PANEL,
            empty = full + 8 * STAGES;
  if (thread < STAGES)
    start_barrier(full + 8 * thread, 1),
    start_barrier(empty + 8 * thread, 16),
    publish_tiles();
  sync_cluster();
  wait_for_inputs();

  const int rank = group % 2,
            tiles_down = (M + 255) / 256;
  int top, left, steps_done = 0;
  // Sets `top` and `left` to this block's corner of the pair's next tile, if there is one. Tiles go down a band of rows
  // first, so that the band and the weights stay in the L2 cache.
  auto take_tile = [&](int wave) {
    const int tile = wave * (GROUPS / 2) + group / 2,
              band = tile / (BAND * TILES_ACROSS) * BAND,
              in_band = tile % (BAND * TILES_ACROSS);
    if (tile >= tiles_down * TILES_ACROSS) return false;
    const int height = min(tiles_down - band, BAND);
    top = (band + in_band % height) * 256 + rank * 128,
    left = in_band / height * TILE_COLUMNS;
    return true;
  };

  if (thread < 128) {
    // The producer warpgroup, of which one thread fetches.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int wave = 0; thread == 0 && take_tile(wave); wave++)
      for (int step = 0; step < STEPS; step++, steps_done++) {
        const u32 slot = steps_done % STAGES,
                  stage = ring + slot * 3 * PANEL;
        await(empty + 8 * slot, steps_done / STAGES + 1);
        expect_bytes(full + 8 * slot, 3 * PANEL);
        fetch_panel(stage, &x_map, full + 8 * slot, 64 * step, top);
        asm volatile("{{ BULK_COPY }}.multicast::cluster [%0], [%1, { %3, %4 }], [%2], %5;"
                     :: "r"(stage + (1 + rank) * PANEL), "l"(&weight_map), "r"(full + 8 * slot), "r"(64 * step),
                        "r"(left + (rank ? {{ second_panel_offset }} : {{ first_panel_offset }})),
                        "h"((unsigned short)3)
                     : "memory");
      }
    sync_cluster();
  } else {
    // The two consumer warpgroups.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int consumer = __shfl_sync(~0u, thread / 128 - 1, 0);
    f32 sums[32][4] = {};
    u32 rounded[2][32] = {};  // the previous tile's sums, which lie at `done_row` and `done_left`
    int done_row = M,
        done_left = 0;
    // Tells both blocks that this warp has read the previous stage.
    auto release_stage = [&] {
      if (lane < 2)
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; {{ ARRIVE }} _, [at]; }"
                     :: "r"(empty + 8 * ((steps_done - 1) % STAGES)), "r"(lane) : "memory");
    };
    auto multiply_step = [&](int step) {
      const u32 stage = ring + steps_done % STAGES * 3 * PANEL;
      await(full + 8 * (steps_done % STAGES), steps_done / STAGES);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4; i++)
        add_products(sums, along_channels(stage + consumer * 8192, 128, i), along_channels(stage + PANEL, 256, i),
                     step + i > 0);
      end_products();
      {{ wait_for_wgmma(1) }}
      if (step > 0) release_stage();
      steps_done++;
    };
    // Four threads trade pairs of columns until each has a run.
    auto as_run = [&](const u32* pairs, f32* run) {
      u32 words[4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int distance = 1 + i / 2,
                  low = i / 2 ? i % 2 : i % 2 * 2,
                  high = low + distance;
        const u32 traded = __shfl_xor_sync(~0u, lane & distance ? words[low] : words[high], distance);
        words[low] = lane & distance ? traded : words[low],
        words[high] = lane & distance ? words[high] : traded;
      }
      unpack<T>(make_uint4(words[0], words[1], words[2], words[3]), run);
    };
    // A thread has 16 / PARTS runs of the previous tile. Starting one asks for what the epilogue loads, such as a bias.
    constexpr bool WHOLE_TILES = COLUMNS % TILE_COLUMNS == 0;
    auto row_of = [&](int piece) { return done_row + 8 * (piece % 2); };
    auto run_of = [&](int piece) { return done_left / 8 + piece / 2 * 4 + lane % 4; };
    auto start_piece = [&](int piece) {
      const int run = run_of(piece);
      return epilogue(min(row_of(piece), M - 1), WHOLE_TILES ? run : min(run, COLUMNS / 8 - 1));
    };
    auto finish_piece = [&](int piece, const decltype(start_piece(0))& finish) {
      f32 runs[8 * PARTS];
#pragma unroll
      for (int part = 0; part < PARTS; part++) as_run(rounded[piece % 2] + 16 * part + piece / 2 * 4, runs + 8 * part);
      if (row_of(piece) < M && (WHOLE_TILES || run_of(piece) < COLUMNS / 8))
        finish(runs[0]{% for i in range(1, epilogue_sums) %}, runs[{{ i }}]{% endfor %});
    };
    for (int wave = 0; take_tile(wave); wave++) {
      hold(sums, 32);
{% for pieces in pieces_by_step %}
      {
        const auto finish = start_piece({{ pieces[0] }});
        multiply_step({{ loop.index0 }});
        finish_piece({{ pieces[0] }}, finish);
  {% for piece in pieces[1:] %}
        finish_piece({{ piece }}, start_piece({{ piece }}));
  {% endfor %}
      }
{% endfor %}
#pragma unroll 1
      for (int step = {{ pieces_by_step | length }}; step < STEPS; step++) multiply_step(step);
      {{ wait_for_wgmma(0) }}
      hold(sums, 32);
      release_stage();
#pragma unroll
      for (int i = 0; i < 64; i++) rounded[i % 2][i / 2] = pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
      done_row = top + (warp - 4) * 16 + lane / 4,
      done_left = left;
    }
#pragma unroll
    for (int piece = 0; piece < 16 / PARTS; piece++) finish_piece(piece, start_piece(piece));
    sync_cluster();
  }
