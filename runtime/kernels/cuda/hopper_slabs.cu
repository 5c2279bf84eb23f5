{# Rows of x times a repacked weight on compute capability 9.0. One thread fills a ring of slabs, and another a ring of
   panels of x, so that weights need not wait for the previous kernel. Each of WARPS warps dequantizes 16 columns into
   registers, while the tensor cores multiply those before. It needs hopper.cu and quantized.cu. #}
{% macro two_rings(x_panel_rows, inbox_bytes=0) %}
  constexpr int MAX_STAGES = 16,
                X_PANEL_ROWS = {{ x_panel_rows }};  // that the copy engine fetches at once
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 first_byte = __cvta_generic_to_shared(tiles),
            gathered = first_byte + 32 * MAX_STAGES,
            ring = (gathered + 16 + {{ inbox_bytes }} + 1023) & ~1023u;
  // Each thread keeps its own place in a ring. Barriers tell when a slot is full, and when it is empty again.
  struct Ring {
    u32 barriers, start;
    int stage_bytes, stages, slot, lap;
    DEVICE u32 stage() const { return start + slot * stage_bytes; }
    DEVICE u32 full() const { return barriers + 16 * slot; }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE void advance() {
      if (++slot == stages) slot = 0, lap++;
    }
  };
  Ring x_ring = {first_byte, ring, 128 * height, x_stages},
       slab_ring = {first_byte + 16 * MAX_STAGES, ring + 128 * height * x_stages, SLAB, slab_stages};
  if (thread == 0) start_barrier(gathered, 1);
  // A panel of x is given back by each warp, and a slab by each thread that has read it.
  const int readers = thread < 2 * MAX_STAGES ? WARPS : 32 * WARPS;
  if (thread < 4 * MAX_STAGES)
    start_barrier(first_byte + 8 * thread, thread % 2 ? readers : 1),
    publish_tiles();
  __syncthreads();

  auto fetch_slabs = [&](int left, int first_step, int steps) {
    for (int step = first_step; step < first_step + steps; step++, slab_ring.advance()) {
      await(slab_ring.empty(), slab_ring.lap + 1);
      fetch_slab(slab_ring.stage(), slab_ring.full(), step, left);
    }
  };
  // It leaves out what lies past the last row of x, whose sums nobody reads.
  auto fetch_x = [&](int top, int first_step, int steps) {
    const int panels = (min(M - top, height) + X_PANEL_ROWS - 1) / X_PANEL_ROWS;
    for (int half = 2 * first_step; half < 2 * (first_step + steps); half++, x_ring.advance()) {
      await(x_ring.empty(), x_ring.lap + 1);
      expect_bytes(x_ring.full(), panels * X_PANEL_ROWS * 128);
      for (int panel = 0; panel < panels; panel++)
        fetch_panel(x_ring.stage() + panel * X_PANEL_ROWS * 128, &x_map, x_ring.full(), 64 * half,
                    top + panel * X_PANEL_ROWS);
    }
  };
{% endmacro %}

{# Defines `sums`, for `rows` rows and the 16 columns of warp `consumer`, and adds up `steps` steps in them. The weight
   is the tensor cores' left operand, so they are transposed. #}
{% from "cuda/hopper.cu" import wgmma, wait_for_wgmma %}
{% macro multiply_slabs(type, rows) %}
{{ wgmma("add_products", type, rows, true, false) }}
    constexpr int SLICES = {{ rows }} < 128 ? 4 : {{ rows }} < 256 ? 2 : 1;  // in a group of matmuls
    f32 sums[{{ rows }} / 8][4] = {};
    hold(sums, {{ rows }} / 8);
    u32 previous_panel = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step++, slab_ring.advance()) {
      await(slab_ring.full(), slab_ring.lap);
      Column columns[2];
      load_columns(columns, tiles + (slab_ring.stage() - first_byte), 16 * consumer);
#pragma unroll
      for (int slice = 0; slice < 8; slice += SLICES) {
        u32 weights[SLICES][4];
#pragma unroll
        for (int i = 0; i < SLICES; i++) dequantize(weights[i], columns, slice + i);
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++) asm volatile("" : "+r"(weights[i / 4][i % 4]) :: "memory");
        if (slice % 4 == 0) await(x_ring.full(), x_ring.lap);
        const auto panel = along_channels(x_ring.stage(), {{ rows }}, 0);
        begin_products();
#pragma unroll
        for (int i = 0; i < SLICES; i++) add_products(sums, weights[i], panel + 2 * (slice % 4 + i), 1);
        end_products();
        {{ wait_for_wgmma(1) }}
        if (slice % 4 == 0 && lane == 0 && step + slice > 0) signal(previous_panel);
        if ((slice + SLICES) % 4 == 0) previous_panel = x_ring.empty(), x_ring.advance();
      }
      signal(slab_ring.empty());
    }
    {{ wait_for_wgmma(0) }}
    hold(sums, {{ rows }} / 8);
    if (lane == 0) signal(previous_panel);
{% endmacro %}
