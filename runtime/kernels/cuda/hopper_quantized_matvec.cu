// Up to ROWS rows x[M, K] times a repacked weight[n, K] on compute capability 9.0, with float32 sums.
// A cluster owns a tile of columns, and each of its blocks a slice of K. Each warpgroup multiplies 64 columns, and the
// last two warps fetch the weight and x.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper %}
{% from "cuda/quantized.cu" import slabs, slab_fetch %}
{% from "cuda/hopper_slabs.cu" import two_rings, multiply_slabs %}
{% from "cuda/hopper_splits.cu" import store_own_sums, finish_tile %}
{% from "cuda/hopper_inbox.cu" import open_inbox, send_sums, finish_from_inbox %}
  constexpr int PARTS = {{ num_parts }},
                PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} },
                COLUMNS = {{ columns }},
                ROWS = {{ tiling.rows }},
                WARPGROUPS = {{ tiling.warpgroups }},
                WARPS = 4 * WARPGROUPS,
                TILE_COLUMNS = 64 * WARPGROUPS / PARTS,  // of each part
                PITCH = 64 * WARPGROUPS + 4;             // of the sums, padded against bank conflicts
  constexpr int STEPS = {{ form.steps }},
                SPLITS = {{ tiling.splits }},
                top = 0,
                height = ROWS,
                x_stages = {{ rings.x_stages }},
                slab_stages = {{ rings.slab_stages }};
{{ tensor_cores(x_type) }}
{{ hopper() }}
{{ slabs(x_type, form) }}
{{ slab_fetch(read_once=true) }}
{{ two_rings(tiling.x_panel_rows, tiling.inbox_bytes) }}
  f32* const own_sums = (f32*)(tiles + (ring - first_byte));
  const int rank = group % SPLITS,
            left = group / SPLITS * TILE_COLUMNS,
            first_step = rank * STEPS / SPLITS,
            steps = (rank + 1) * STEPS / SPLITS - first_step,
            consumer = __shfl_sync(~0u, warp, 0);
{% if tiling.inbox_bytes %}
{{ open_inbox() }}
{% endif %}
  if (consumer >= WARPS) {
    if (thread == 32 * WARPS) fetch_slabs(left, first_step, steps);
    if (thread == 32 * WARPS + 32) {
      asm volatile("prefetch.tensormap [%0];" :: "l"(&x_map));
      wait_for_inputs();
      fetch_x(top, first_step, steps);
    }
    __syncwarp();
{% if not tiling.inbox_bytes %}
    asm volatile("bar.sync 1, {{ threads }};" ::: "memory");  // the barrier of store_own_sums
{% endif %}
  } else {
{{ multiply_slabs(x_type, tiling.rows) }}
{{ send_sums() if tiling.inbox_bytes else store_own_sums(threads) }}
  }
{% if tiling.inbox_bytes %}
{{ finish_from_inbox(num_parts, threads) }}
{% else %}
{{ finish_tile(tiling.splits, num_parts, threads) }}
{% endif %}
