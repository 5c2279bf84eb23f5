// Sorted rows of x times their experts' weights on compute capability 9.0, with 16-bit operands and float32 sums.
// The weight is [part, expert, column, K], and `out` is [position, column]. experts_sort.wgsl has written `tiles`.
// Blocks stay on their multiprocessors, and take turns at the tiles' columns. One warpgroup fills a ring buffer: the
// copy engine fetches the weight, and the threads gather the rows x_row(position). Each other warpgroup multiplies two
// panels of 64 columns: gates and ups, or else 128 results. The weight is the tensor cores' left operand, so a tile
// costs only as many rows as it has, rounded up to 16.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
{% macro result(half, j) -%}
  finish_{{ half }}(sums[panel][i][{{ j }}]{{ ", sums[1][i][%d]" % j if parts > 1 }})
{%- endmacro %}
  constexpr int EXPERTS = {{ experts }},
                PARTS = {{ parts }},
                COLUMNS = {{ columns }},
                K = {{ k }},
                STEPS = (K + 63) / 64;
  constexpr int ROWS = {{ tiling.rows }},
                WARPGROUPS = {{ tiling.warpgroups }},
                STAGES = {{ tiling.stages }},
                OWNED = 2 / PARTS,  // the panels of results that a warpgroup has
                TILE_COLUMNS = 64 * OWNED * WARPGROUPS,
                ACROSS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
  constexpr int PANEL = 64 * 128,  // in bytes
                WEIGHTS = 2 * WARPGROUPS * PANEL,
                STAGE = WEIGHTS + ROWS * 128;
{{ tensor_cores(x_type) }}
{{ hopper() }}
{% for height in tiling.heights %}
{{ wgmma("add_products_%d" % height, x_type, height, false, false) }}
{% endfor %}
  extern __shared__ __align__(16) unsigned char memory[];
  const u32 ring = (__cvta_generic_to_shared(memory) + 1023) & ~1023u,
            full = ring + STAGES * STAGE,
            empty = full + 8 * STAGES;
  // A stage is full once the copy engine and each gathering thread have arrived.
  if (thread < STAGES)
    start_barrier(full + 8 * thread, 1 + 128),
    start_barrier(empty + 8 * thread, 4 * WARPGROUPS),
    publish_tiles();
  __syncthreads();
  wait_for_inputs();

  int expert, start, rows, left, steps_done = 0;
  bool is_only_tile;
  // Sets those to this block's next piece of work, if there is one. An expert's rows are shared evenly among its tiles,
  // and neighboring blocks take the same columns of them, so that the weight comes from memory once.
  auto take_tile = [&](int wave) {
    const int item = wave * GROUPS + group;
    if (item >= TILES * ACROSS) return false;
    const int4 run = ((const int4*)tiles)[item / ACROSS];
    const int length = __shfl_sync(~0u, run.z, 0);
    if (length == 0) return false;
    const int count = (length + ROWS - 1) / ROWS,
              share = ((length + count - 1) / count + 15) / 16 * 16,
              within = item - __shfl_sync(~0u, run.w, 0) * ACROSS,
              skipped = within % count * share;
    expert = run.x,
    start = run.y + skipped,
    rows = min(length - skipped, share),
    left = within / count * TILE_COLUMNS,
    is_only_tile = count == 1;
    return true;
  };

  if (thread < 128) {
    // The producers. Eight threads copy a row's 128 bytes of a step.
{% if tiling.shifts_registers %}
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
{% endif %}
    const int piece = thread % 8;
    for (int wave = 0; take_tile(wave); wave++) {
      int sources[ROWS / 16];
#pragma unroll
      for (int i = 0; i < ROWS / 16; i++) sources[i] = x_row(start + min(16 * i + thread / 8, rows - 1));
#pragma unroll 1
      for (int step = 0; step < STEPS; step++, steps_done++) {
        const u32 slot = steps_done % STAGES,
                  stage = ring + slot * STAGE;
        await(empty + 8 * slot, steps_done / STAGES + 1);
        if (thread == 0) {
          expect_bytes(full + 8 * slot, WEIGHTS);
#pragma unroll
          for (int panel = 0; panel < 2 * WARPGROUPS; panel++) {
            const int row = (panel % PARTS * EXPERTS + expert) * COLUMNS + left + panel / PARTS * 64;
            if (is_only_tile)
              stream_panel(stage + panel * PANEL, &weight_map, full + 8 * slot, 64 * step, row);
            else
              fetch_panel(stage + panel * PANEL, &weight_map, full + 8 * slot, 64 * step, row);
          }
        }
        const bool real = K % 64 == 0 || 64 * step + 8 * piece < K;
        const auto from = x + (real ? 64 * step + 8 * piece : 0);
        const u32 to = swizzled(stage + WEIGHTS, ROWS, thread / 8, piece);
#pragma unroll
        for (int i = 0; i < ROWS / 16; i++)
          if (16 * i + thread / 8 < rows) copy_piece(to + i * 16 * 128, from + size_t(sources[i]) * K, real);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(full + 8 * slot) : "memory");
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    // The consumers. The sums of rows that a tile does not have are never read.
{% if tiling.shifts_registers %}
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
{% endif %}
    const int consumer = __shfl_sync(~0u, thread / 128 - 1, 0);
    f32 sums[2][ROWS / 8][4] = {};
    auto release_stage = [&] {
      if (lane == 0) signal(empty + 8 * ((steps_done - 1) % STAGES));
    };
{% for height in tiling.heights %}
    auto multiply_{{ height }}_rows = [&] {
#pragma unroll 1
      for (int step = 0; step < STEPS; step++, steps_done++) {
        const u32 stage = ring + steps_done % STAGES * STAGE;
        await(full + 8 * (steps_done % STAGES), steps_done / STAGES);
        publish_tiles();  // the gathered rows
        begin_products();
#pragma unroll
        for (int i = 0; i < 8; i++)
          add_products_{{ height }}(sums[i % 2], along_channels(stage + (2 * consumer + i % 2) * PANEL, 64, i / 2),
                          along_channels(stage + WEIGHTS, ROWS, i / 2), step + i / 2 > 0);
        end_products();
        {{ wait_for_wgmma(1) }}
        if (step > 0) release_stage();
      }
      {{ wait_for_wgmma(0) }}
    };
{% endfor %}
    for (int wave = 0; take_tile(wave); wave++) {
      hold(sums[0], ROWS / 8), hold(sums[1], ROWS / 8);
{% for height in tiling.heights %}
      {{ "else " if not loop.first }}{{ "if (rows <= %d)" % height if not loop.last }}
        multiply_{{ height }}_rows();
{% endfor %}
      hold(sums[0], ROWS / 8), hold(sums[1], ROWS / 8);
      release_stage();

      // A warp has 16 columns of each panel. It turns 8 rows at a time, so that a thread stores 4 neighboring columns.
#pragma unroll
      for (int panel = 0; panel < OWNED; panel++) {
        const int first_column = left + (consumer * OWNED + panel) * 64 + warp % 4 * 16,
                  stored_column = first_column + lane % 2 * 8 + lane % 4 / 2 * 4;
        const auto finish_low = finish(expert, min(first_column + lane / 4, COLUMNS - 1)),
                   finish_high = finish(expert, min(first_column + lane / 4 + 8, COLUMNS - 1));
        auto to = out + size_t(start + lane / 4) * COLUMNS + stored_column;
#pragma unroll
        for (int i = 0; i < ROWS / 8; i++) {
          if (i % 2 == 0 && 8 * i >= rows) break;
          u32 low = pack({{ result("low", 0) }}, {{ result("low", 1) }}),
              high = pack({{ result("high", 2) }}, {{ result("high", 3) }});
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low));
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high));
          const u32 traded = __shfl_xor_sync(~0u, lane % 2 ? low : high, 1);
          if (8 * i + lane / 4 < rows && stored_column < COLUMNS)
            *(uint2*)(to + 8 * i * COLUMNS) = lane % 2 ? make_uint2(traded, high) : make_uint2(low, traded);
        }
      }
    }
  }
