{# Tiles of 16-bit numbers in shared memory, and matmuls on them with float32 sums (compute capability 8.0 and up).
   A block has 128 threads, and `pitch` is a tile's row length in elements. In a 16 x 8 sum, a thread holds rows
   lane / 4 and 8 more, and columns lane % 4 * 2 and the next. #}

{# Defines name(to, tile, pitch, row, channel), which loads a 16 x 16 operand. Each lane gives the address of one row of
   eight elements, at `lane_row` and `lane_channel` within the operand. #}
{% macro define_operand_load(name, lane_row, lane_channel, modifier="") %}
  auto {{ name }} = [&](u32* to, u32 tile, int pitch, int row, int channel) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ modifier }}.shared.b16 { %0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(tile + 2 * ((row + {{ lane_row }}) * pitch + channel + {{ lane_channel }})) : "memory");
  };
{%- endmacro %}

{% set MMA_OPERANDS = "{ %0, %1, %2, %3}, { %4, %5, %6, %7}, { %8, %9}, { %0, %1, %2, %3}" %}

{% macro tensor_cores(type) %}
  const int lane = thread % 32,
            warp = thread / 32;
  // Starts copying 64 rows. Those from `rows` on, and channels from `channels` on, arrive as zeros.
  auto copy_tile = [&](u32 tile, int pitch, const {{ type }}* from, int stride, int rows, int channels) {
    const int pieces = (pitch - 8) / 8;
#pragma unroll
    for (int pass = 0; pass < pieces / 2; pass++) {
      const int i = pass * 128 + thread,
                row = i / pieces,
                channel = i % pieces * 8;
      const bool real = row < rows && channel < channels;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(tile + 2 * (row * pitch + channel)),
                      "l"(real ? from + size_t(row) * stride + channel : from),
                      "r"(real ? 16 : 0)
                   : "memory");
    }
  };
  // Waits for the copies of the whole block.
  auto arrive = [] {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  };
  // load_right reads a tile whose rows are the result's columns, and load_right_transposed one whose rows are summed.
{{ define_operand_load("load_left", lane_row="lane % 16", lane_channel="lane / 16 * 8") }}
{{ define_operand_load("load_right", lane_row="lane / 16 * 8 + lane % 8", lane_channel="lane / 8 % 2 * 8") }}
{{ define_operand_load("load_right_transposed", lane_row="lane % 16", lane_channel="lane / 16 * 8",
                       modifier=".trans") }}
  // Adds a 16 x 16 by 16 x 8 matmul to one sum.
  auto multiply_half = [](f32* sums, const u32* left, u32 first, u32 second) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.{{ type }}.{{ type }}.f32 {{ MMA_OPERANDS }};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(first), "r"(second));
  };
  // Adds a 16 x 16 by 16 x 16 matmul to two neighboring sums.
  auto multiply = [&](f32 (*sums)[4], const u32* left, const u32* right) {
    multiply_half(sums[0], left, right[0], right[1]),
    multiply_half(sums[1], left, right[2], right[3]);
  };
  auto pack = [](f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.{{ type }}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  };
  // Two neighboring sums as the left operand of the next matmul.
  auto as_left = [&](u32* left, const f32 (*sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) left[i] = pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  };
{% endmacro %}

{# Sets `to` to pair `pair` of run `run` of the levels in `words`. `zeros` and `scales` hold a number twice. #}
{% macro dequantize(type, zeros, scales) %}
          // Dequantize two levels at once: ((MAGIC + level) - (MAGIC + zero point)) * scale.
          to = BITS == 4 ? words[run] >> 4 * pair & 0x000f000fu
                         : __byte_perm(words[(2 * run + pair / 2) % 4], 0, pair % 2 ? 0x4342 : 0x4140);
          asm("fma.rn.{{ type }}x2 %0, %1, %2, %3;"
              : "=r"(to) : "r"(to | pack(MAGIC, MAGIC)), "r"(pack(1.0f, 1.0f)), "r"({{ zeros }}));
          asm("fma.rn.{{ type }}x2 %0, %0, %1, %2;" : "+r"(to) : "r"({{ scales }}), "r"(0));
{% endmacro %}
