// Up to 16 rows x[M, K] times weight[n, K] on tensor cores (compute capability 8.0 and up), with float32 sums.
// A block owns 16 columns, or 8 of each of two parts, and its warps share K. Operands go straight to registers: the
// order of the summed axis is free, so a thread takes a chunk of 16 bytes in a row.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  using T = {{ x_type }};
  constexpr int K = {{ k }},
                CHUNKS = K / 8,
                LOADS = {{ loads }},
                WARPS = {{ warps }};
  constexpr int PARTS = {{ num_parts }},
                COLUMNS = {{ columns }},
                ROW_TILES = {{ row_tiles }},  // of 8 rows each
                PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} };
{{ tensor_cores(x_type) }}
  int own_columns[2];  // one in each half of the block's 16
#pragma unroll
  for (int half = 0; half < 2; half++)
    own_columns[half] = min(group * (16 / PARTS) + lane / 4 + (PARTS == 1) * 8 * half, COLUMNS - 1)
                        + PART_OFFSETS[half % PARTS];
  uint4 weights[LOADS][2];
  auto load_weights = [&](int load, int base) {
    const int chunk = min(base + load * 4 + lane % 4, CHUNKS - 1);
#pragma unroll
    for (int half = 0; half < 2; half++)
      weights[load][half] = streamed((const uint4*)weight + size_t(own_columns[half]) * CHUNKS + chunk);
  };
#pragma unroll
  for (int load = 0; load < LOADS; load++) load_weights(load, warp * LOADS * 4);
  wait_for_inputs();

  // The weight is the tensor cores' left operand, and x their right.
  f32 sums[ROW_TILES][4] = {};
  for (int base = warp * LOADS * 4; base < CHUNKS; base += WARPS * LOADS * 4) {
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      const int chunk = base + load * 4 + lane % 4;
      const uint4 first = weights[load][0],
                  second = weights[load][1];
      const u32 left[2][4] = { {first.x, second.x, first.y, second.y}, {first.z, second.z, first.w, second.w} };
#pragma unroll
      for (int row_tile = 0; row_tile < ROW_TILES; row_tile++) {
        uint4 row = make_uint4(0, 0, 0, 0);
        if (chunk < CHUNKS && row_tile * 8 + lane / 4 < M)
          row = ((const uint4*)x)[(row_tile * 8 + lane / 4) * CHUNKS + chunk];
        multiply_half(sums[row_tile], left[0], row.x, row.y);
        multiply_half(sums[row_tile], left[1], row.z, row.w);
      }
      if (CHUNKS > WARPS * LOADS * 4 && base + WARPS * LOADS * 4 < CHUNKS)
        load_weights(load, base + WARPS * LOADS * 4);
    }
  }

  // The warps' sums meet in shared memory, and one thread for each result calls the epilogue.
  __shared__ f32 warps[WARPS][ROW_TILES * 8][17];
#pragma unroll
  for (int i = 0; i < 4 * ROW_TILES; i++)
    warps[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][i % 4 / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
  __syncthreads();
  for (int i = thread; i < M * (16 / PARTS); i += WARPS * 32) {
    const int row = i / (16 / PARTS),
              column = i % (16 / PARTS);
    f32 totals[PARTS] = {};
#pragma unroll
    for (int j = 0; j < WARPS * PARTS; j++) totals[j % PARTS] += warps[j / PARTS][row][j % PARTS * 8 + column];
    if (group * (16 / PARTS) + column < COLUMNS)
      epilogue(row, group * (16 / PARTS) + column{% for part in range(num_parts) %}, totals[{{ part }}]{% endfor %});
  }
