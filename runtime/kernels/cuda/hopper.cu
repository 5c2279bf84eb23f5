{# Warpgroup matmuls (wgmma) with float32 sums, and the copy engine (TMA), on compute capability 9.0.
   A tile in shared memory is panels of 64 channels, one after another. A panel's row is 128 bytes, in which piece p of
   16 bytes lies at place p ^ row % 8, and a panel starts at a multiple of 1024. Sums and left operands in registers are
   laid out as in tensor_cores.cu, 16 rows to a warp. #}
{% macro hopper() %}
  auto swizzled = [](u32 tile, int rows, int row, int piece) {
    return tile + (piece / 8 * rows + row) * 128 + ((piece ^ row) & 7) * 16;
  };
  // The descriptor of an operand for step `step` of 16 along the summed axis: the channels of a tile, or for a
  // transposed operand its rows.
  auto along_channels = [](u32 tile, int rows, int step) {
    return 1ull << 62 | 64ull << 32 | 1ull << 16 | ((tile >> 4) + step / 4 * rows * 8 + step % 4 * 2);
  };
  auto along_rows = [](u32 tile, int rows, int step) {
    return 1ull << 62 | 64ull << 32 | (unsigned long long)(rows * 8) << 16 | ((tile >> 4) + step * 128);
  };
  // These two enclose a group of asynchronous matmuls.
  auto begin_products = [] { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); };
  auto end_products = [] { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); };
  // Lets the matmuls and the copy engine see what this thread has written to shared memory.
  auto publish_tiles = [] { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); };
  // Keeps the compiler from moving a use of these registers across this point.
  auto hold = [](f32 (*sums)[4], int count) {
#pragma unroll
    for (int i = 0; i < 4 * count; i++) asm volatile("" : "+f"(sums[i / 4][i % 4]) :: "memory");
  };
  // Starts copying 16 bytes, or zeros unless they are `real`.
  auto copy_piece = [](u32 to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
  };
  // Barriers in shared memory, which count arrivals and the bytes of the copy engine.
  auto start_barrier = [](u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals));
  };
  auto await = [](u32 barrier, int phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 :: "r"(barrier), "r"(phase & 1) : "memory");
  };
  auto signal = [](u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
  };
  auto expect_bytes = [](u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
  };
  auto fetch_panel = [](u32 to, const TensorMap* map, u32 barrier, int column, int row) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, { %3, %4 }], [%2];"
        :: "r"(to), "l"(map), "r"(barrier), "r"(column), "r"(row) : "memory");
  };
  // The same for weights that a step reads once. They are the first to leave the L2 cache.
  auto stream_panel = [](u32 to, const TensorMap* map, u32 barrier, int column, int row) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, { %3, %4 }], [%2], policy; }"
                 :: "r"(to), "l"(map), "r"(barrier), "r"(column), "r"(row) : "memory");
  };
  auto sync_cluster = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
{% endmacro %}

{# `count` operands of an asm statement, from number `first` on. #}
{% macro operand_list(first, count) -%}
  { %{{ range(first, first + count) | join(", %") }} }
{%- endmacro %}

{# A thread's `count` sums, as the outputs of an asm statement. #}
{% macro sum_outputs(count) -%}
  {% for i in range(count) %}"+f"(sums[{{ i // 4 }}][{{ i % 4 }}]){% if not loop.last %}, {% endif %}{% endfor %}
{%- endmacro %}

{# Defines the matmul name(sums, left, right, adds) for 64 x `columns` sums, which it overwrites unless it `adds`.
   `right` is a descriptor, and `left` is four registers or a descriptor too. #}
{% macro wgmma(name, type, columns, left_in_registers, transposed) %}
{# A thread holds n sums. They are the first operands of the asm statement, and left, right and adds follow. #}
{% set n = columns // 2 %}
{% set instruction %}wgmma.mma_async.sync.aligned.m64n{{ columns }}k16.f32.{{ type }}.{{ type }}{% endset %}
{% if left_in_registers %}
  auto {{ name }} = [](f32 (*sums)[4], const u32* left, unsigned long long right, int adds) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %{{ n + 5 }}, 0; {{ instruction }} "
                 "{{ operand_list(0, n) }}, "
                 "{{ operand_list(n, 4) }}, %{{ n + 4 }}, p, 1, 1, {{ transposed | int }}; }"
                 : {{ sum_outputs(n) }}
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(adds));
  };
{% else %}
  auto {{ name }} = [](f32 (*sums)[4], unsigned long long left, unsigned long long right, int adds) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %{{ n + 2 }}, 0; {{ instruction }} "
                 "{{ operand_list(0, n) }}, "
                 "%{{ n }}, %{{ n + 1 }}, p, 1, 1, 0, {{ transposed | int }}; }"
                 : {{ sum_outputs(n) }}
                 : "l"(left), "l"(right), "r"(adds));
  };
{% endif %}
{% endmacro %}

{# Waits until at most `pending` groups of matmuls are unfinished. #}
{% macro wait_for_wgmma(pending) -%}
  asm volatile("wgmma.wait_group.sync.aligned {{ pending }};" ::: "memory");
{%- endmacro %}
