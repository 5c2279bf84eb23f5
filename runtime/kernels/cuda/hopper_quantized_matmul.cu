// x[M, K] times a repacked weight[n, K] on compute capability 9.0, with float32 sums.
// Blocks stay on their multiprocessors, and take tiles of 128 columns, or 64 of each of two parts. A plan for long
// prompts also serves short ones, so the tiles' height follows from M. Two warpgroups own 64 columns each. They round a
// tile's sums, turn them in shared memory, and hand them to the epilogue in runs of 8 columns.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper %}
{% from "cuda/quantized.cu" import slabs, slab_fetch %}
{% from "cuda/hopper_slabs.cu" import two_rings, multiply_slabs %}
  using T = {{ x_type }};
  constexpr int PARTS = {{ num_parts }},
                PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} },
                COLUMNS = {{ columns }},
                WARPS = 8,
                TILE_COLUMNS = 128 / PARTS,
                TILES_ACROSS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
  constexpr int steps = {{ form.steps }},
                PITCH = {{ pitch }},  // of the rounded sums, in bytes
                BAND = 8;       // in rows of tiles
  // The height with the least time for the busiest block. Dequantizing takes about as long as 32 rows.
  int height, x_stages, slab_stages, least_time = 0x7fffffff;
  auto consider = [&](int rows, int for_x, int for_slabs) {
    const int waves = ((M + rows - 1) / rows * TILES_ACROSS + GROUPS - 1) / GROUPS;
    if (waves * (rows + 32) < least_time)
      least_time = waves * (rows + 32), height = rows, x_stages = for_x, slab_stages = for_slabs;
  };
{% for each in rings %}
  consider({{ each.rows }}, {{ each.x_stages }}, {{ each.slab_stages }});
{% endfor %}
{{ tensor_cores(x_type) }}
{{ hopper() }}
{{ slabs(x_type, form) }}
{{ slab_fetch(read_once=false) }}
{{ two_rings(x_panel_rows) }}
  const int tiles_down = (M + height - 1) / height;
  int top, left;
  // Sets `top` and `left` to the corner of this block's next tile, if there is one. Tiles go down a band of rows
  // first, so that the band and the weights stay in the L2 cache.
  auto take_tile = [&](int wave) {
    const int tile = wave * GROUPS + group,
              band = tile / (BAND * TILES_ACROSS) * BAND,
              in_band = tile % (BAND * TILES_ACROSS);
    if (tile >= tiles_down * TILES_ACROSS) return false;
    const int band_tiles = min(tiles_down - band, BAND);
    top = (band + in_band % band_tiles) * height,
    left = in_band / band_tiles * TILE_COLUMNS;
    return true;
  };

  if (thread < 128) {
    // The producer warpgroup, of which two threads fetch.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int wave = 0; thread == 0 && take_tile(wave); wave++) fetch_slabs(left, 0, steps);
    wait_for_inputs();
    for (int wave = 0; thread == 32 && take_tile(wave); wave++) fetch_x(top, 0, steps);
  } else {
    // The two consumer warpgroups.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    wait_for_inputs();
    const int consumer = __shfl_sync(~0u, warp - 4, 0);
    const u32 rounded = slab_ring.start + slab_stages * SLAB;  // [height, PITCH]
    auto sync_consumers = [] { asm volatile("bar.sync 1, 256;" ::: "memory"); };
    auto store_rounded = [&](const f32 (*sums)[4], int rows) {
      sync_consumers();  // the previous tile's have been read
      const u32 corner = rounded + (lane / 16 * 8 + lane % 8) * PITCH + 32 * consumer + lane / 8 % 2 * 16;
#pragma unroll
      for (int row = 0; row < rows; row += 16) {
        u32 pairs[4];
        as_left(pairs, sums + row / 8);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], { %1, %2, %3, %4};"
                     :: "r"(corner + row * PITCH), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                     : "memory");
      }
      sync_consumers();
    };
    for (int wave = 0; take_tile(wave); wave++) {
{% for each in rings %}
      if (height == {{ each.rows }}) {
{{ multiply_slabs(x_type, each.rows) }}
        store_rounded(sums, {{ each.rows }});
      }
{% endfor %}
      // A thread finishes one run of columns in several rows, whose loads it starts together.
      constexpr int RUNS = TILE_COLUMNS / 8,
                    ROW_STRIDE = 256 / RUNS;
      const int run = left / 8 + thread % RUNS,
                rows = min(M - top, height);
      auto start = [&](int row) { return epilogue(top + min(row, rows - 1), run); };
      auto complete = [&](int row, const decltype(start(0))& finish) {
        if (row >= rows) return;
        const uint4* const first = (const uint4*)(tiles + (rounded - first_byte) + row * PITCH) + thread % RUNS;
        f32 results[8 * PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; part++) unpack<T>(first[part * RUNS], results + 8 * part);
        finish(results[0]{% for i in range(1, 8 * num_parts) %}, results[{{ i }}]{% endfor %});
      };
#pragma unroll 1
      for (int row = (thread - 128) / RUNS; row < rows && run < COLUMNS / 8; row += {{ batch }} * ROW_STRIDE) {
{% for i in range(batch) %}
        const auto finish{{ i }} = start(row + {{ i }} * ROW_STRIDE);
{% endfor %}
{% for i in range(batch) %}
        complete(row + {{ i }} * ROW_STRIDE, finish{{ i }});
{% endfor %}
      }
    }
  }
