// Few rows x[ALL_ROWS, K] times weight[n, K] on compute capability 9.0, with 16-bit operands and float32 sums.
// The weight's way from memory takes the time, so it starts before the previous kernel has ended. A cluster owns a tile
// of columns, and each of its blocks a slice of K. In a block, one thread has the copy engine fill a ring buffer, and
// each warpgroup multiplies 64 columns. The blocks then add their sums in a fixed order, through shared memory.
// With a small weight the rows are cut into tiles of ROWS, each with clusters of its own.
// Otherwise it may have two forms: where few rows are given, less of the ring goes to x and more to the weight.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
{% from "cuda/hopper_splits.cu" import store_own_sums, finish_tile %}
{% from "cuda/hopper_inbox.cu" import open_inbox, send_sums, finish_from_inbox %}
  constexpr int PARTS = {{ num_parts }},
                PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} },
                COLUMNS = {{ columns }},
                WARPGROUPS = {{ tiling.warpgroups }},
                TILE_COLUMNS = 64 * WARPGROUPS / PARTS;  // of each part
  constexpr int STEPS = ({{ k }} + 63) / 64,
                SPLITS = {{ tiling.splits }};
  constexpr int PANEL = 64 * 128,  // of the weight, in bytes
                X_PANEL = {{ tiling.x_panel_rows }} * 128,
                PITCH = 64 * WARPGROUPS + 4;  // of the sums, padded against bank conflicts
{{ tensor_cores(x_type) }}
{{ hopper() }}
  extern __shared__ __align__(16) unsigned char tiles[];
{% macro multiply(tiling) %}
  constexpr int ROWS = {{ tiling.rows }},
                STAGES = {{ stages[tiling.rows] }},
                STAGE = WARPGROUPS * PANEL + ROWS * 128;
{{ wgmma("add_products", x_type, tiling.rows, false, false) }}
{% if tiling.row_tiles > 1 %}
  constexpr int TILE_BLOCKS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS * SPLITS;
  const int top = group / TILE_BLOCKS * ROWS,
            block = group % TILE_BLOCKS,
            M = min(ALL_ROWS - top, ROWS);
  if (M <= 0) return wait_for_inputs();
  auto fetch_weight_panel = fetch_panel;
{% else %}
  const int top = 0,
            block = group,
            M = ALL_ROWS;
  auto fetch_weight_panel = stream_panel;
{% endif %}
  const u32 full = __cvta_generic_to_shared(tiles),
            empty = full + 8 * STAGES,
            gathered = empty + 8 * STAGES,
            ring = (gathered + 16 + {{ tiling.inbox_bytes }} + 1023) & ~1023u;
  // Without an inbox, the ring ends up with this block's sums, as [ROWS, PITCH], and those that others send.
  f32* const own_sums = (f32*)(tiles + (ring - full));
  const int rank = block % SPLITS,
            left = block / SPLITS * TILE_COLUMNS,
            first_step = rank * STEPS / SPLITS,
            steps = (rank + 1) * STEPS / SPLITS - first_step;
  if (thread == 0) start_barrier(gathered, 1);
  if (thread < STAGES)
    start_barrier(full + 8 * thread, 1),
    start_barrier(empty + 8 * thread, 4 * WARPGROUPS),
    publish_tiles();
  __syncthreads();
{% if tiling.inbox_bytes %}
{{ open_inbox() }}
{% endif %}

  if (warp == 4 * WARPGROUPS) {
    // The producer. It leaves out the panels of x that lie past its last row, whose sums nobody reads.
    const int x_panels = (M * 128 + X_PANEL - 1) / X_PANEL;
    auto first_column = [&](int panel) {
      return left + PART_OFFSETS[panel * PARTS / WARPGROUPS] + panel % (WARPGROUPS / PARTS) * 64;
    };
    auto fetch_weights = [&](int step) {
      const int slot = step % STAGES;
      expect_bytes(full + 8 * slot, WARPGROUPS * PANEL + x_panels * X_PANEL);
#pragma unroll
      for (int panel = 0; panel < WARPGROUPS; panel++)
        fetch_weight_panel(ring + slot * STAGE + panel * PANEL, &weight_map, full + 8 * slot, 64 * (first_step + step),
                           first_column(panel));
    };
    auto fetch_x = [&](int step) {
      const int slot = step % STAGES;
      for (int panel = 0; panel < x_panels; panel++)
        fetch_panel(ring + slot * STAGE + WARPGROUPS * PANEL + panel * X_PANEL, &x_map, full + 8 * slot,
                    64 * (first_step + step), top + panel * X_PANEL / 128);
    };
    if (lane == 0) {
      asm volatile("prefetch.tensormap [%0];" :: "l"(&x_map));
      for (int step = 0; step < min(steps, STAGES); step++) fetch_weights(step);
{% if tiling.row_tiles > 1 %}
      // What the ring has no room for waits in the L2 cache. Each tile of rows asks for a share.
      for (int step = STAGES + top / ROWS; step < steps; step += {{ tiling.row_tiles }})
        for (int panel = 0; panel < WARPGROUPS; panel++)
          asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, { %1, %2 }];"
                       :: "l"(&weight_map), "r"(64 * (first_step + step)), "r"(first_column(panel)));
{% endif %}
      wait_for_inputs();
      for (int step = 0; step < min(steps, STAGES); step++) fetch_x(step);
      for (int step = STAGES; step < steps; step++) {
        await(empty + 8 * (step % STAGES), step / STAGES + 1);
        fetch_weights(step);
        fetch_x(step);
      }
    }
    __syncwarp();
  } else {
    // The consumers. The weight is the tensor cores' left operand, so a thread's sums are transposed.
    const int panel = __shfl_sync(~0u, thread / 128, 0);
    f32 sums[ROWS / 8][4] = {};
    hold(sums, ROWS / 8);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const u32 stage = ring + step % STAGES * STAGE;
      await(full + 8 * (step % STAGES), step / STAGES);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4; i++)
        add_products(sums, along_channels(stage + panel * PANEL, 64, i),
                     along_channels(stage + WARPGROUPS * PANEL, ROWS, i), 1);
      end_products();
      {{ wait_for_wgmma(0) }}
      if (lane == 0) signal(empty + 8 * (step % STAGES));
    }
    hold(sums, ROWS / 8);
{{ send_sums() if tiling.inbox_bytes else store_own_sums(128 * tiling.warpgroups) }}
  }
{% if tiling.inbox_bytes %}
{{ finish_from_inbox(num_parts, threads) }}
{% else %}
{{ finish_tile(tiling.splits, num_parts, threads) }}
{% endif %}
{% endmacro %}
{% if short_tiling %}
  if (ALL_ROWS <= {{ short_tiling.rows }}) {
{{ multiply(short_tiling) }}
    return;
  }
{% endif %}
{{ multiply(tiling) }}
