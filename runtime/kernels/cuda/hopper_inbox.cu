{# The end of a kernel as in hopper_splits.cu. Each block has an inbox beside its ring, so the others send their sums
   there straight from registers, and wait for nobody. Block r finishes the pairs of rows r, r + SPLITS, ...
   The inbox is [split, own pair, warp, thread]. A thread has four sums: two rows of column c, then of c + 8. #}

{# For all threads, once thread 0 has started the barrier `gathered`, which the inbox follows. #}
{% macro open_inbox() %}
  constexpr int MOST_PAIRS = (ROWS / 2 + SPLITS - 1) / SPLITS,
                WARP_SUMS = 32 + 4;  // padded against bank conflicts
  const u32 inbox = gathered + 16;
  const int pairs = ((M + 1) / 2 + SPLITS - 1 - rank) / SPLITS;
  auto place_of = [](int split, int pair, int of_warp) {
    return ((split * MOST_PAIRS + pair) * 4 * WARPGROUPS + of_warp) * WARP_SUMS;
  };
  if (thread == 0) {
    expect_bytes(gathered, SPLITS * pairs * 4 * WARPGROUPS * 128);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  auto await_inboxes = [] { asm volatile("barrier.cluster.wait;" ::: "memory"); };
{% endmacro %}

{# A consumer warp sends its `sums`. #}
{% macro send_sums() %}
    await_inboxes();
#pragma unroll
    for (int i = 0; i < ROWS / 8; i++) {
      const int pair = 4 * i + lane % 4;
      if (2 * pair < M)
        asm volatile("{ .reg .b32 to, barrier;"
                     "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                     "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                     " [to], { %3, %4, %5, %6 }, [barrier]; }"
                     :: "r"(inbox + 4 * place_of(rank, pair / SPLITS, warp) + lane / 4 * 16), "r"(gathered),
                        "r"(pair % SPLITS), "f"(sums[i][0]), "f"(sums[i][1]), "f"(sums[i][2]), "f"(sums[i][3])
                     : "memory");
    }
{% endmacro %}

{# For all threads of the block, whose M rows start at row `top`. A thread finishes a run of 8 columns. #}
{% macro finish_from_inbox(num_parts, threads) %}
  if (warp >= 4 * WARPGROUPS) await_inboxes();
  wait_for_inputs();
  constexpr int RUNS = TILE_COLUMNS / 8;
  const f32* const received = (const f32*)(tiles + (inbox - (u32)__cvta_generic_to_shared(tiles)));
  for (int item = thread; item < 2 * pairs * RUNS; item += {{ threads }}) {
    const int own_run = item % RUNS,
              own_row = item / RUNS,
              row = 2 * (own_row / 2 * SPLITS + rank) + own_row % 2,
              run = left / 8 + own_run;
    if (row >= M || run >= COLUMNS / 8) continue;
    const auto finish = epilogue(top + row, run);  // starts its loads
    await(gathered, 0);
    f32 totals[8 * PARTS] = {};
#pragma unroll
    for (int split = 0; split < SPLITS; split++)
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        const int first = place_of(split, own_row / 2, (part * RUNS + own_run) / 2) + own_run % 2 * 2 + own_row % 2;
#pragma unroll
        for (int i = 0; i < 8; i++) totals[8 * part + i] += received[first + 4 * i];
      }
    finish(totals[0]{% for i in range(1, 8 * num_parts) %}, totals[{{ i }}]{% endfor %});
  }
{% endmacro %}
