// A batch of up to ROWS rows x[M, K] times weight[n, K] on compute capability 9.0, with 16-bit operands and float32 sums.
// The weight's way from memory takes the time, so it starts before the previous kernel has ended. A cluster owns a tile
// of columns, and each of its blocks a slice of K. In a block, one thread has the copy engine fill a ring buffer, and
// each warpgroup multiplies 64 columns. The blocks then add their sums in a fixed order, through shared memory.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
  constexpr int PARTS = {{ num_parts }},
                PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} },
                COLUMNS = {{ columns }},
                ROWS = {{ tiling.rows }},
                WARPGROUPS = {{ tiling.warpgroups }},
                TILE_COLUMNS = 64 * WARPGROUPS / PARTS;  // of each part
  constexpr int STEPS = ({{ k }} + 63) / 64,
                SPLITS = {{ tiling.splits }},
                STAGES = {{ tiling.stages }},
                LOOKAHEAD = {{ tiling.lookahead }};  // the steps beyond the ring whose weights are called into the L2 cache
  constexpr int PANEL = 64 * 128,  // of the weight, in bytes
                STAGE = WARPGROUPS * PANEL + ROWS * 128,
                PITCH = 64 * WARPGROUPS + 4;  // of the sums, padded against bank conflicts
{{ tensor_cores(x_type) }}
{{ hopper() }}
{{ wgmma("add_products", x_type, tiling.rows, false, false) }}
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 full = __cvta_generic_to_shared(tiles),
            empty = full + 8 * STAGES,
            ring = (empty + 8 * STAGES + 1023) & ~1023u;
  const int rank = group % SPLITS,
            left = group / SPLITS * TILE_COLUMNS,
            first_step = rank * STEPS / SPLITS,
            steps = (rank + 1) * STEPS / SPLITS - first_step;
  if (thread < STAGES)
    start_barrier(full + 8 * thread, 1),
    start_barrier(empty + 8 * thread, 4 * WARPGROUPS),
    publish_tiles();
  __syncthreads();

  if (warp == 4 * WARPGROUPS) {
    // The producer.
    auto first_column = [&](int panel) {
      return left + PART_OFFSETS[panel * PARTS / WARPGROUPS] + panel % (WARPGROUPS / PARTS) * 64;
    };
    auto fetch_weights = [&](int step) {
      const int slot = step % STAGES;
      expect_bytes(full + 8 * slot, STAGE);
#pragma unroll
      for (int panel = 0; panel < WARPGROUPS; panel++)
        stream_panel(ring + slot * STAGE + panel * PANEL, &weight_map, full + 8 * slot, 64 * (first_step + step),
                     first_column(panel));
    };
    auto fetch_x = [&](int step) {
      const int slot = step % STAGES;
      fetch_panel(ring + slot * STAGE + WARPGROUPS * PANEL, &x_map, full + 8 * slot, 64 * (first_step + step), 0);
    };
    auto prefetch_weights = [&](int step) {
#pragma unroll
      for (int panel = 0; panel < WARPGROUPS; panel++)
        if (step < steps) prefetch_panel(&weight_map, 64 * (first_step + step), first_column(panel));
    };
    if (lane == 0) {
      asm volatile("prefetch.tensormap [%0];" :: "l"(&x_map));
      for (int step = 0; step < min(steps, STAGES); step++) fetch_weights(step);
      for (int step = STAGES; step < STAGES + LOOKAHEAD; step++) prefetch_weights(step);
      wait_for_inputs();
      for (int step = 0; step < min(steps, STAGES); step++) fetch_x(step);
      for (int step = STAGES; step < steps; step++) {
{% if tiling.rolling %}
        if (LOOKAHEAD) prefetch_weights(step + LOOKAHEAD);
{% endif %}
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
    // Once no warp reads the ring any more, it takes the sums, as [ROWS, PITCH].
    asm volatile("bar.sync 1, %0;" :: "n"(128 * WARPGROUPS) : "memory");
    f32* const own = (f32*)(tiles + (ring - full)) + lane % 4 * 2 * PITCH + warp * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++) own[(i / 4 * 8 + i % 2) * PITCH + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
  wait_for_inputs();
  auto sync_splits = [&] {
    if (SPLITS > 1) sync_cluster(); else __syncthreads();
  };
  sync_splits();

  // A block finishes every SPLITS-th row, and a thread a run of 8 columns.
  auto sums_of = [&](int split, int index) {
    u32 at = ring + 4 * index;
    vec4f four;
    if (SPLITS > 1) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(split));
    asm volatile("ld.shared::cluster.v4.f32 { %0, %1, %2, %3 }, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "r"(at) : "memory");
    return four;
  };
  constexpr int RUNS = TILE_COLUMNS / 8;
  for (int item = thread; item / RUNS * SPLITS + rank < M; item += {{ threads }}) {
    const int row = item / RUNS * SPLITS + rank,
              run = left / 8 + item % RUNS;
    if (run >= COLUMNS / 8) continue;
    const auto finish = epilogue(row, run);  // starts its loads
    vec4f totals[2 * PARTS] = {};
#pragma unroll
    for (int split = 0; split < SPLITS; split++)
#pragma unroll
      for (int i = 0; i < 2 * PARTS; i++)
        totals[i] += sums_of(split, row * PITCH + i / 2 * TILE_COLUMNS + item % RUNS * 8 + i % 2 * 4);
    finish({% for i in range(2 * num_parts) %}{% for each in "xyzw" %}totals[{{ i }}].{{ each }}{{ ", " if not loop.last }}{% endfor %}{{ ", " if not loop.last }}{% endfor %});
  }
  // No block may leave while another reads its sums.
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
