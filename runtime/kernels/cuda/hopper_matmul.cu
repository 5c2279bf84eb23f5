// x[M, K] times weight[n, K] on compute capability 9.0, with 16-bit operands and float32 sums.
// Blocks stay on their multiprocessors in pairs. A pair takes 256 rows and 256 columns, or 128 of each of two parts, and
// each block has the copy engine fetch half of those weights for both. Two warpgroups own 64 rows each. They round a
// tile's sums, and hand them to `finish` in runs of 8 columns while the next tile is multiplied.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, product, await_products %}
  using T = {{ x_type }};
  constexpr int PARTS = {{ parts | length }}, COLUMNS = {{ columns }}, WIDE = 256 / PARTS, ACROSS = (COLUMNS + WIDE - 1) / WIDE;
  constexpr int STEPS = ({{ k }} + 63) / 64, STAGES = {{ stages }}, PANEL = 128 * 128, BAND = 8;
{{ tensor_cores(x_type) }}
{{ hopper() }}
{{ product("add_products", x_type, 256, false, false) }}
  extern __shared__ __align__(16) unsigned char tiles[];
  // A stage is a panel of x and two of weights. It is empty once the warps of both blocks have read theirs.
  const u32 ring = (__cvta_generic_to_shared(tiles) + 1023) & ~1023u, full = ring + STAGES * 3 * PANEL, empty = full + 8 * STAGES;
  auto meet = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
  if (thread < STAGES) start_barrier(full + 8 * thread, 1), start_barrier(empty + 8 * thread, 16), publish_tiles();
  meet();
  wait_for_inputs();

  const int rank = group % 2, down = (M + 255) / 256;
  int top, left, used = 0;
  auto take = [&](int round) {  // down a band of rows first, so that the band and the weights stay in the L2 cache
    const int tile = round * (GROUPS / 2) + group / 2, band = tile / (BAND * ACROSS) * BAND, rest = tile % (BAND * ACROSS);
    if (tile >= down * ACROSS) return false;
    const int height = min(down - band, BAND);
    top = (band + rest % height) * 256 + rank * 128, left = rest / height * WIDE;
    return true;
  };

  if (thread < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int round = 0; thread == 0 && take(round); round++)
      for (int step = 0; step < STEPS; step++, used++) {
        const u32 slot = used % STAGES, stage = ring + slot * 3 * PANEL;
        await(empty + 8 * slot, used / STAGES + 1);
        expect_bytes(full + 8 * slot, 3 * PANEL);
        fetch_panel(stage, &x_map, full + 8 * slot, 64 * step, top);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, { %3, %4 }], [%2], %5;"
                     :: "r"(stage + (1 + rank) * PANEL), "l"(&weight_map), "r"(full + 8 * slot), "r"(64 * step),
                        "r"(left + (rank ? {{ parts[1] if parts[1:] else parts[0] + 128 }} : {{ parts[0] }})), "h"((unsigned short)3) : "memory");
      }
    meet();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int team = __shfl_sync(~0u, thread / 128 - 1, 0);
    f32 sums[32][4] = {};
    u32 rounded[2][32] = {};
    int done_row = M, done_left = 0;
    auto release = [&] {
      if (lane < 2)
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                     :: "r"(empty + 8 * ((used - 1) % STAGES)), "r"(lane) : "memory");
    };
    auto multiply_step = [&](int step) {
      const u32 stage = ring + used % STAGES * 3 * PANEL;
      await(full + 8 * (used % STAGES), used / STAGES);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4; i++) add_products(sums, along_channels(stage + team * 8192, 128, i), along_channels(stage + PANEL, 256, i), step + i > 0);
      end_products();
      {{ await_products(1) }}
      if (step > 0) release();
      used++;
    };
    // Four threads trade pairs of columns until each has a run.
    auto as_run = [&](const u32* pairs, f32* run) {
      u32 words[4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int distance = 1 + i / 2, low = i / 2 ? i % 2 : i % 2 * 2, high = low + distance;
        const u32 traded = __shfl_xor_sync(~0u, lane & distance ? words[low] : words[high], distance);
        words[low] = lane & distance ? traded : words[low], words[high] = lane & distance ? words[high] : traded;
      }
      unpack<T>(make_uint4(words[0], words[1], words[2], words[3]), run);
    };
    auto finish_eighth = [&](int eighth) {
#pragma unroll
      for (int i = 0; i < 2 / PARTS; i++) {
        const int half = eighth % 2, first = 4 * (eighth / 2 + 4 * i), row = done_row + 8 * half, run = done_left / 8 + first + lane % 4;
        f32 runs[8 * PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; part++) as_run(rounded[half] + 16 * part + first, runs + 8 * part);
        if (row < M && run < COLUMNS / 8) finish(row, run{% for i in range(8 * parts | length) %}, runs[{{ i }}]{% endfor %});
      }
    };
    for (int round = 0; take(round); round++) {
      hold(sums, 32);
#pragma unroll
      for (int step = 0; step < 8; step++) {
        if (step < STEPS) multiply_step(step);
        finish_eighth(step);
      }
#pragma unroll 1
      for (int step = 8; step < STEPS; step++) multiply_step(step);
      {{ await_products(0) }}
      hold(sums, 32);
      release();
#pragma unroll
      for (int i = 0; i < 64; i++) rounded[i % 2][i / 2] = pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
      done_row = top + (warp - 4) * 16 + lane / 4, done_left = left;
    }
#pragma unroll
    for (int eighth = 0; eighth < 8; eighth++) finish_eighth(eighth);
    meet();
  }
