{# The end of a kernel in which a cluster owns a tile of columns, and each of its blocks a slice of K. The blocks add
   their sums in a fixed order, through the shared memory of their rings, and hand them to the epilogue.
   It serves a lone block, and a cluster that has no room for the inboxes of hopper_inbox.cu. #}

{# A consumer warp puts its `sums` into `own_sums`, which is [ROWS, PITCH], once so many `threads` have met. #}
{% macro store_own_sums(threads) %}
    asm volatile("bar.sync 1, {{ threads }};" ::: "memory");  // no warp uses the ring any more
    f32* const corner = own_sums + lane % 4 * 2 * PITCH + warp * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++) corner[(i / 4 * 8 + i % 2) * PITCH + i % 4 / 2 * 8] = sums[i / 4][i % 4];
{% endmacro %}

{# For all threads of the block, whose M rows start at row `top`. #}
{% macro finish_tile(splits, num_parts, threads) %}
  wait_for_inputs();

  // Each block finishes a share of the rows. The copy engine brings it the other blocks' sums for those.
  const int share = (M + SPLITS - 1) / SPLITS;
  auto rows_of = [&](int split) { return max(min(M - split * share, share), 0); };
  auto first_row_from = [&](int split) { return ROWS + split * share; };
{% if splits > 1 %}
  publish_tiles();
  sync_cluster();
  if (thread == rank)
    expect_bytes(gathered, (SPLITS - 1) * rows_of(rank) * PITCH * 4);
  else if (thread < SPLITS && rows_of(thread))
    asm volatile("{ .reg .b32 to, barrier;"
                 "mapa.shared::cluster.u32 to, %0, %4; mapa.shared::cluster.u32 barrier, %3, %4;"
                 "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [to], [%1], %2, [barrier]; }"
                 :: "r"(ring + first_row_from(rank) * PITCH * 4), "r"(ring + thread * share * PITCH * 4),
                    "r"(rows_of(thread) * PITCH * 4), "r"(gathered), "r"(thread)
                 : "memory");
  __syncwarp();
{% else %}
  __syncthreads();
{% endif %}

  // A thread finishes a run of 8 columns.
  constexpr int RUNS = TILE_COLUMNS / 8;
  for (int item = thread; item < rows_of(rank) * RUNS; item += {{ threads }}) {
    const int run = left / 8 + item % RUNS;
    if (run >= COLUMNS / 8) continue;
    const auto finish = epilogue(top + rank * share + item / RUNS, run);  // starts its loads
    if (SPLITS > 1) await(gathered, 0);
    vec4f totals[2 * PARTS] = {};
#pragma unroll
    for (int split = 0; split < SPLITS; split++) {
      const f32* const row = own_sums + ((split == rank ? rank * share : first_row_from(split)) + item / RUNS) * PITCH;
#pragma unroll
      for (int i = 0; i < 2 * PARTS; i++) totals[i] += quad(row + i / 2 * TILE_COLUMNS, item % RUNS * 2 + i % 2);
    }
    const f32* const results = (const f32*)totals;
    finish(results[0]{% for i in range(1, 8 * num_parts) %}, results[{{ i }}]{% endfor %});
  }
{% if splits > 1 %}
  // No block may leave while its sums are on their way.
  await(gathered, 0);
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
{% endif %}
{% endmacro %}
