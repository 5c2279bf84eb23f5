// A tile of up to ROWS sorted rows of x times their expert's weight, on tensor cores (compute capability 8.0 and up),
// with float32 sums. The weight is [part, expert, column, K], and experts_sort.wgsl has written `tiles`.
// A warp owns 32 columns of the weight: the gates and the ups of 16 results, or else 32 results. They go straight to
// registers, a step ahead, in chunks of 16 bytes as in tensor_matvec.cu. With BITS of 4 or 8 those are levels in one
// block. The block shares the rows x_row(position) through shared memory.
{% from "cuda/tensor_cores.cu" import tensor_cores, dequantize %}
{% macro request_scales(step) %}
{% for slot in range(4 if is_quantized else 0) %}
{% set at = "expert, columns[%d], chunk_of(%s, 0) * CHUNK_SIZE" % (slot, step) %}
    const auto next_scale{{ slot }} = scale{{ slot % parts }}({{ at }});
    const auto next_zero{{ slot }} = zero_point{{ slot % parts }}({{ at }});
{% endfor %}
{% endmacro %}
{% macro receive_scales() %}
{% for slot in range(4 if is_quantized else 0) %}
    scales[{{ slot }}] = twice(next_scale{{ slot }}()),
    zeros[{{ slot }}] = twice(-(next_zero{{ slot }}() + MAGIC));
{% endfor %}
{% endmacro %}
  constexpr int EXPERTS = {{ experts }},
                PARTS = {{ parts }},
                COLUMNS = {{ columns }},
                K = {{ k }},
                ROWS = {{ rows }},
                ACROSS = (COLUMNS * PARTS + 127) / 128;
  constexpr int BITS = {{ bits }},
                CHUNK_SIZE = 128 / BITS,
                CHUNKS = K / CHUNK_SIZE,
                RUNS = CHUNK_SIZE / 8,       // of 8 along K, in a chunk
                LOADS = BITS == 16 ? 2 : 1,  // of a thread, for each column in a step
                PIECES = 4 * LOADS * RUNS,   // of 16 bytes, in a step of a row of x
                STEPS = (CHUNKS + 4 * LOADS - 1) / (4 * LOADS),
                COPIES = ROWS * PIECES / 128;
  // Adding this to a small integer puts it in the low bits of a 16-bit number.
  constexpr f32 MAGIC = {{ magic }}f;
{{ tensor_cores(x_type) }}
  __shared__ uint4 staged[2][ROWS][PIECES + 4];  // padded against bank conflicts
  wait_for_inputs();
  if (group >= GROUPS) return;
  const int tile = group / ACROSS;
  const int4 run_of_expert = ((const int4*)tiles)[tile];
  const int expert = run_of_expert.x,
            skipped = (tile - run_of_expert.w) * ROWS,
            start = run_of_expert.y + skipped,
            rows = min(run_of_expert.z - skipped, ROWS),
            first_column = (group % ACROSS * 128 + warp * 32) / PARTS + lane / 4;
  if (rows <= 0) return;

  int sources[COPIES], columns[4];
#pragma unroll
  for (int i = 0; i < COPIES; i++) sources[i] = x_row(start + min((128 * i + thread) / PIECES, rows - 1));
#pragma unroll
  for (int slot = 0; slot < 4; slot++) columns[slot] = min(first_column + slot / PARTS * 8, COLUMNS - 1);
  uint4 next_weights[LOADS][4];
  u32 scales[4], zeros[4];
  auto twice = [&](f32 number) { return pack(number, number); };
  auto chunk_of = [&](int step, int load) { return min((step * LOADS + load) * 4 + lane % 4, CHUNKS - 1); };
  // The pieces that four neighboring threads read together are put side by side. Those past K are zeros.
  auto request = [&](int step) {
    const int piece = thread % PIECES,
              chunk = piece / RUNS,
              place = (chunk / 4 * RUNS + piece % RUNS) * 4 + chunk % 4,
              depth = (step * PIECES + piece) * 8;
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      const int row = (128 * i + thread) / PIECES;
      if (row < rows)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(u32(__cvta_generic_to_shared(&staged[step % 2][row][place]))),
                        "l"(x + size_t(sources[i]) * K + min(depth, K - 8)), "r"(depth < K ? 16 : 0)
                     : "memory");
    }
#pragma unroll
    for (int i = 0; i < 4 * LOADS; i++) {
      const int row = (i % PARTS * EXPERTS + expert) * COLUMNS + columns[i % 4];
      next_weights[i / 4][i % 4] = streamed((const uint4*)weight + size_t(row) * CHUNKS + chunk_of(step, i / 4));
    }
  };
  {
{{ request_scales("0") }}
    request(0);
{{ receive_scales() }}
  }

  // The weight is the tensor cores' left operand, in two tiles of two slots. The sums of absent rows are never read.
  f32 sums[2][ROWS / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    arrive();
    uint4 weights[LOADS][4];
#pragma unroll
    for (int i = 0; i < 4 * LOADS; i++) weights[i / 4][i % 4] = next_weights[i / 4][i % 4];
{{ request_scales("step + 1") }}
    if (step + 1 < STEPS) request(step + 1);
#pragma unroll
    for (int place = 0; place < LOADS * RUNS; place++) {
      const int run = place % RUNS;
      u32 left[2][2][4];
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const int slot = i % 4,
                  pair = i / 4;
        const uint4 chunk = weights[place / RUNS][slot];
        const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        u32& to = left[slot / 2][pair / 2][pair % 2 * 2 + slot % 2];
{% if is_quantized %}
{{ dequantize(x_type, "zeros[slot]", "scales[slot]") -}}
{% else %}
        to = words[pair];
{% endif %}
      }
#pragma unroll
      for (int row_tile = 0; row_tile < ROWS / 8; row_tile++) {
        if (row_tile && row_tile % 2 == 0 && 8 * row_tile >= rows) break;
        uint4 row = staged[step % 2][8 * row_tile + lane / 4][4 * place + lane % 4];
        if (BITS == 4)  // a pair of levels is 4 apart
          row = make_uint4(__byte_perm(row.x, row.z, 0x5410), __byte_perm(row.x, row.z, 0x7632),
                           __byte_perm(row.y, row.w, 0x5410), __byte_perm(row.y, row.w, 0x7632));
#pragma unroll
        for (int i = 0; i < 2; i++)
          multiply_half(sums[i][row_tile], left[i][0], row.x, row.y),
          multiply_half(sums[i][row_tile], left[i][1], row.z, row.w);
      }
    }
{{ receive_scales() }}
  }

#pragma unroll
  for (int slot = 0; slot < 4; slot += PARTS) {
    const auto finish_column = finish(expert, columns[slot]);
#pragma unroll
    for (int i = 0; i < ROWS / 4; i++) {
      const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const f32* const own = sums[slot / 2][i / 2] + slot % 2 * 2 + i % 2;
      if (row < rows && first_column + slot / PARTS * 8 < COLUMNS)
        put(start + row, columns[slot], finish_column(own[0]{{ ", own[2]" if parts > 1 }}));
    }
  }
