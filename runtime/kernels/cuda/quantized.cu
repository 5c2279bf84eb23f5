{# Repacked weights of 4 or 8 bits, as `plan/ir/repacking.py` lays them out, on their way to the tensor cores.
   A slab is one step of 128 along K for a block's columns, in shared memory: their levels, then their scales, then
   their zero points. It holds TILE_COLUMNS of each of PARTS, one part after the other. #}
{% macro slabs(type, form) %}
  constexpr int BITS = {{ form.bits }},
                BLOCKS = {{ form.step_blocks }},  // in a step
                PADDED_N = {{ form.columns }},
                LEVEL_BYTES = {{ form.levels.piece_bytes }},  // these three are those of one column in one step
                SCALE_BYTES = {{ form.scales.piece_bytes }},
                ZERO_POINT_BYTES = {{ form.zero_point_bytes }},
                SLAB_COLUMNS = PARTS * TILE_COLUMNS,
                SLAB = SLAB_COLUMNS * (LEVEL_BYTES + SCALE_BYTES + ZERO_POINT_BYTES);
  // A slab is copied in stretches, one for each array and part. Columns past the last are left out.
  constexpr int STRETCHES = PARTS * (ZERO_POINT_BYTES ? 3 : 2);
  struct Stretch {
    const char* from;
    int offset, bytes;
  };
  auto stretch_of = [&](int index, int step, int left) {
    const void* const arrays[3] = {levels, scales{{ ", zero_points" if form.has_zero_points else "" }}};
    const int pieces[3] = {LEVEL_BYTES, SCALE_BYTES, ZERO_POINT_BYTES},
              starts[3] = {0, LEVEL_BYTES, LEVEL_BYTES + SCALE_BYTES},
              array = index / PARTS,
              part = index % PARTS,
              first = left + PART_OFFSETS[part],
              columns = COLUMNS % TILE_COLUMNS ? min(PADDED_N - first, TILE_COLUMNS) : TILE_COLUMNS;
    return Stretch{(const char*)arrays[array] + (size_t(step) * PADDED_N + first) * pieces[array],
                   SLAB_COLUMNS * starts[array] + part * TILE_COLUMNS * pieces[array], columns * pieces[array]};
  };
  // What a thread needs of one column for a step. It has columns lane / 4 and 8 more, of a warp's 16.
  struct Column {
    Vector<u32, 4> levels[BITS / 4];
    Vector<unsigned short, BLOCKS> scales;
    Vector<unsigned short, {{ [form.zero_point_bytes // 2, 1] | max }}> zero_points;
  };
  auto load_columns = [&](Column* to, const unsigned char* slab, int first) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int column = first + 8 * half + lane / 4;
#pragma unroll
      for (int i = 0; i < BITS / 4; i++)
        to[half].levels[i] = ((const Vector<u32, 4>*)(slab + column * LEVEL_BYTES))[4 * i + lane % 4];
      to[half].scales = ((const decltype(to->scales)*)(slab + SLAB_COLUMNS * LEVEL_BYTES))[column];
{% if form.has_zero_points %}
      to[half].zero_points =
          ((const decltype(to->zero_points)*)(slab + SLAB_COLUMNS * (LEVEL_BYTES + SCALE_BYTES)))[column];
{% endif %}
    }
  };
  auto multiply_add = [](u32 a, u32 b, u32 c) {
    asm("fma.rn.{{ type }}x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  };
  auto masked_into = [](u32 word, u32 mask, u32 other_bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(other_bits));
    return word;
  };
  // Pair `pair` of slice `slice` of 16 along K, less the zero point. It is exact: a level is set into the low bits of
  // a number whose last bit is worth 1, and that number and the zero point are taken off together.
  auto centered_pair = [&](const Column& column, int slice, int pair, u32 zero_point) {
    constexpr u32 TWICE = 0x10001;
{% if form.bits == 4 %}
    const u32 word = column.levels[0].at[slice / 2];
{% else %}
    const u32 word = column.levels[slice / 4].at[slice % 4];
{% endif %}
{% if form.bits == 4 and type == "f16" %}
    // 0x6400 is 1024. The upper level of a byte needs no shift: it is divided by 16, and 64 is taken off.
    const u32 bytes = word >> slice % 2 * 8;
    if (pair == 0)
      return multiply_add(masked_into(bytes, 0xf * TWICE, 0x6400 * TWICE), 0x3c00 * TWICE,
                          (0xe400 + zero_point) * TWICE);
    return multiply_add(masked_into(bytes, 0xf0 * TWICE, 0x6400 * TWICE), 0x2c00 * TWICE,
                        (0xd400 + 16 * zero_point) * TWICE);
{% elif form.bits == 4 %}
    // 0x4300 is 128.
    return multiply_add(masked_into(word >> 4 * (slice % 2 * 2 + pair), 0xf * TWICE, 0x4300 * TWICE), 0x3f80 * TWICE,
                        (0xc300 + zero_point) * TWICE);
{% elif type == "f16" %}
    // 0x6400 is 1024.
    return multiply_add(__byte_perm(word, 0x64, pair ? 0x4342 : 0x4140), 0x3c00 * TWICE, (0xe400 + zero_point) * TWICE);
{% else %}
    // bfloat16 has no room for 8 low bits, so this is done in float32, where 0x4b000000 is 2^23.
    auto centered = [&](int byte) {
      return to_bits(from_bits(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - from_bits(0x4b000000 + zero_point));
    };
    return __byte_perm(centered(2 * pair), centered(2 * pair + 1), 0x7632);
{% endif %}
  };
  // A slice of 16 columns as the tensor cores' left operand, without the scales.
  auto center = [&](u32* left, const Column* columns, int slice) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Column& column = columns[i % 2];
{% if form.has_zero_points %}
      const int block = slice * BLOCKS / 8;
      const u32 zero_point = column.zero_points.at[block * BITS / 16] >> block * BITS % 16 & (1 << BITS) - 1;
{% else %}
      const u32 zero_point = 1 << BITS - 1;
{% endif %}
      left[i] = centered_pair(column, slice, i / 2, zero_point);
    }
  };
  // The same with them. Each weight is rounded once, as an unpacked one is.
  auto dequantize = [&](u32* left, const Column* columns, int slice) {
    center(left, columns, slice);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      u32 scale;
      asm("mov.b32 %0, { %1, %1 };" : "=r"(scale) : "h"(columns[i % 2].scales.at[slice * BLOCKS / 8]));
      left[i] = multiply_add(left[i], scale, 0x80008000);
    }
  };
{% endmacro %}

{# Has the copy engine fetch a slab, which completes a phase of `barrier`. It needs hopper.cu. Weights that are read
   once are the first to leave the L2 cache. #}
{% macro slab_fetch(read_once) %}
  auto fetch_slab = [&](u32 slab, u32 barrier, int step, int left) {
    int total = 0;
#pragma unroll
    for (int i = 0; i < STRETCHES; i++) total += stretch_of(i, step, left).bytes;
    expect_bytes(barrier, total);
#pragma unroll
    for (int i = 0; i < STRETCHES; i++) {
      const auto [from, offset, bytes] = stretch_of(i, step, left);
      asm volatile("{ .reg .b64 policy;"
                   "createpolicy.fractional.L2::evict_{{ 'first' if read_once else 'normal' }}.b64 policy;"
                   "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1], %2, [%3], policy; }"
                   :: "r"(slab + offset), "l"(from), "r"(bytes), "r"(barrier) : "memory");
    }
  };
{% endmacro %}
