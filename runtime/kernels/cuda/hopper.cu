{# Products of a whole warpgroup on compute capability 9.0. A tile in shared memory is panels of 64 channels, one after
   another. A panel's row is 128 bytes, in which piece p of 16 bytes lies at place p ^ row % 8, and it starts at a
   multiple of 1024. Sums and left operands in registers are laid out as in tensor_cores.cu, 16 rows to a warp. #}
{% macro hopper() %}
  auto swizzled = [](u32 tile, int rows, int row, int piece) { return tile + (piece / 8 * rows + row) * 128 + ((piece ^ row) & 7) * 16; };
  // Step `step` of 16 along the summed axis: the channels of a tile, or for a transposed operand its rows.
  auto along_channels = [](u32 tile, int rows, int step) {
    return 1ull << 62 | 64ull << 32 | 1ull << 16 | ((tile >> 4) + step / 4 * rows * 8 + step % 4 * 2);
  };
  auto along_rows = [](u32 tile, int rows, int step) { return 1ull << 62 | 64ull << 32 | (unsigned long long)(rows * 8) << 16 | ((tile >> 4) + step * 128); };
  auto begin_products = [] { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); };
  auto end_products = [] { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); };
  auto publish_tiles = [] { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); };
  // Keeps the compiler from moving a use of these registers across this point.
  auto hold = [](f32 (*sums)[4], int count) {
#pragma unroll
    for (int i = 0; i < 4 * count; i++) asm volatile("" : "+f"(sums[i / 4][i % 4]) :: "memory");
  };
  auto copy_piece = [](u32 to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
  };
  // Barriers in shared memory, which count arrivals and the bytes of the copy engine.
  auto start_barrier = [](u32 barrier, int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals)); };
  auto await = [](u32 barrier, int phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" :: "r"(barrier), "r"(phase & 1) : "memory");
  };
  auto expect_bytes = [](u32 barrier, int bytes) { asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory"); };
  auto fetch_panel = [](u32 to, const TensorMap* map, u32 barrier, int column, int row) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, { %3, %4 }], [%2];"
                 :: "r"(to), "l"(map), "r"(barrier), "r"(column), "r"(row) : "memory");
  };
{% endmacro %}

{# Defines name(sums, left, right, adds) for 64 x `columns` sums. `left` is four registers, or a descriptor as `right` is. #}
{% macro product(name, type, columns, left_in_registers, transposed) %}
{% set n = columns // 2 %}{% set right = n + (4 if left_in_registers else 1) %}
  auto {{ name }} = [](f32 (*sums)[4], {{ "const u32*" if left_in_registers else "unsigned long long" }} left, unsigned long long right, int adds) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %{{ right + 1 }}, 0; wgmma.mma_async.sync.aligned.m64n{{ columns }}k16.f32.{{ type }}.{{ type }} "
                 "{ {% for i in range(n) %}%{{ i }}{{ "" if loop.last else ", " }}{% endfor %} }, "
                 "{% if left_in_registers %}{ %{{ n }}, %{{ n + 1 }}, %{{ n + 2 }}, %{{ n + 3 }} }{% else %}%{{ n }}{% endif %}, %{{ right }}, p, 1, 1, {{ "" if left_in_registers else "0, " }}{{ transposed | int }}; }"
                 : {% for i in range(n) %}"+f"(sums[{{ i // 4 }}][{{ i % 4 }}]){{ "" if loop.last else ", " }}{% endfor %}

                 : {{ '"r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3])' if left_in_registers else '"l"(left)' }}, "l"(right), "r"(adds));
  };
{% endmacro %}

{# Waits until at most `pending` groups of products are unfinished. #}
{% macro await_products(pending) -%}
  asm volatile("wgmma.wait_group.sync.aligned {{ pending }};" ::: "memory");
{%- endmacro %}
