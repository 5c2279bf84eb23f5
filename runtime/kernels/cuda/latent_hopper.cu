// Latent attention on compute capability 9.0, with 16-bit operands and float32 sums.
// A block's 64 queries share each tile of 64 rows, which serves as the keys and as the values. One warpgroup gathers
// the tiles into a ring buffer. The next scores a tile, leaves its weights in shared memory, and sums the first half of
// the channels. The last sums the other half, since one warpgroup's registers cannot hold them all.
{% from "portable/latent_macros.wgsl" import take_work %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
  constexpr int D = {{ geometry.head_size }},
                KEYS = 64,
                COPIERS = 128,
                STAGES = {{ stages }},
                STRIDE = KEYS * {{ splits }},
                PANEL_BYTES = KEYS * 128,
                TILE_BYTES = (D + 63) / 64 * PANEL_BYTES,
                FIRST_PANELS = {{ first_panels }},
                SECOND_PANELS = {{ value_panels - first_panels }};
{{ tensor_cores(element_type) }}
{{ hopper() }}
{{ wgmma("add_scores", element_type, columns=64, left_in_registers=false, transposed=false) }}
{{ wgmma("add_first_values", element_type, columns=64 * first_panels, left_in_registers=true, transposed=true) }}
{% for panels in second_matmuls %}
{{ wgmma("add_values%d" % panels.first, element_type, 64 * panels.size, left_in_registers=false, transposed=true) }}
{% endfor %}
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 query_tile = (__cvta_generic_to_shared(tiles) + 1023) & ~1023u,
            ring = query_tile + TILE_BYTES,
            weight_tile = ring + STAGES * TILE_BYTES,
            full = weight_tile + PANEL_BYTES + 4 * 64,
            empty = full + 8 * STAGES,
            written = empty + 8 * STAGES,  // the second warpgroup has left a tile's weights and factors for the third
            taken = written + 8;           // which has then used them
  f32* const factors = (f32*)__cvta_shared_to_generic(weight_tile + PANEL_BYTES);
  if (thread < STAGES)
    start_barrier(full + 8 * thread, COPIERS),
    start_barrier(empty + 8 * thread, 8);
  if (thread == 0) start_barrier(written, 128), start_barrier(taken, 128);
  __syncthreads();
  wait_for_inputs();
  if (group >= GROUPS) return;
{{ take_work(tiling, splits) }}
  const int own_query = warp % 4 * 16 + lane / 4;
  auto place = [&](u32 tile, int row, int piece) { return swizzled(tile, KEYS, row, piece); };
{% include "cuda/latent.cu" %}

  auto take_tile = [&](int n) {
    await(full + 8 * (n % STAGES), n / STAGES);
    publish_tiles();
    return ring + n % STAGES * TILE_BYTES;
  };
  auto release_tile = [&](int n) {
    if (lane == 0) signal(empty + 8 * (n % STAGES));
  };
  const int warpgroup = __shfl_sync(~0u, thread / 128, 0),
            count = (end - begin + STRIDE - 1) / STRIDE;  // of the block's tiles

  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    if (count > 0) copy_queries(query_tile);  // they arrive with the first tile
    for (int n = 0; n < count; n++) {
      const Sources rows = find_rows(begin + n * STRIDE);
      await(empty + 8 * (n % STAGES), n / STAGES + 1);
      copy_rows(ring + n % STAGES * TILE_BYTES, rows);
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(full + 8 * (n % STAGES)) : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    f32 sums[8 * FIRST_PANELS][4] = {},
        scores[KEYS / 8][4] = {};
    auto hand_over_factors = [&] {
      if (column == 0) factors[own_query] = factor[0], factors[own_query + 8] = factor[1];
      signal(written);
    };
    for (int n = 0; n < count; n++) {
      const u32 tile = take_tile(n);
      hold(scores, KEYS / 8),
      begin_products();
#pragma unroll
      for (int step = 0; step < D / 16; step++)
        add_scores(scores, along_channels(query_tile, 64, step), along_channels(tile, KEYS, step), step > 0);
      end_products();
      {{ wait_for_wgmma(0) }}
      hold(scores, KEYS / 8);
      softmax(scores, begin + n * STRIDE);

      u32 weights[KEYS / 16][4];
      await(taken, n + 1);
#pragma unroll
      for (int step = 0; step < KEYS / 16; step++) {
        as_left(weights[step], scores + 2 * step);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };"
                     :: "r"(swizzled(weight_tile, 64, warp % 4 * 16 + lane % 16, 2 * step + lane / 16)),
                        "r"(weights[step][0]), "r"(weights[step][1]), "r"(weights[step][2]), "r"(weights[step][3])
                     : "memory");
      }
      publish_tiles();
      hand_over_factors();

      rescale(sums, 8 * FIRST_PANELS);
      hold(sums, 8 * FIRST_PANELS),
      begin_products();
#pragma unroll
      for (int step = 0; step < KEYS / 16; step++)
        add_first_values(sums, weights[step], along_rows(tile, KEYS, step), 1);
      end_products();
      {{ wait_for_wgmma(0) }}
      hold(sums, 8 * FIRST_PANELS);
      release_tile(n);
    }
    const Results results = find_results();
    finish_softmax(results, true);
    await(taken, count + 1);
    hand_over_factors();
#pragma unroll
    for (int i = 0; i < 8 * FIRST_PANELS; i += 2) store(results, sums + i, 8 * i);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    f32 sums[8 * SECOND_PANELS][4] = {};
    auto take_factors = [&](int n) {
      await(written, n);
      factor[0] = factors[own_query],
      factor[1] = factors[own_query + 8];
    };
    for (int n = 0; n < count; n++) {
      take_factors(n);
      const u32 tile = take_tile(n);
      rescale(sums, 8 * SECOND_PANELS);
      hold(sums, 8 * SECOND_PANELS),
      begin_products();
{% for panels in second_matmuls %}
#pragma unroll
      for (int step = 0; step < KEYS / 16; step++)
        add_values{{ panels.first }}(sums + {{ 8 * (panels.first - first_panels) }},
                    along_channels(weight_tile, 64, step),
                    along_rows(tile + {{ panels.first }} * PANEL_BYTES, KEYS, step), 1);
{% endfor %}
      end_products();
      {{ wait_for_wgmma(0) }}
      hold(sums, 8 * SECOND_PANELS);
      signal(taken);
      release_tile(n);
    }
    const Results results = find_results();
    take_factors(count);
#pragma unroll
    for (int i = 0; i < 8 * SECOND_PANELS; i += 2) store(results, sums + i, 64 * FIRST_PANELS + 8 * i);
  }
