// A few rows x[M, K] times weight[n, K], summed in float32, with an RMS norm of x when there is a gain.
// In a block, each run of LANES threads owns OWNED columns of every part, and shares K in chunks of 16 bytes.
// All their weights are requested before the previous kernel has ended, but a thread has only IN_FLIGHT loads on their
// way: more would queue ahead of the loads which that kernel waits for.
  using T = {{ weight_type }};
{% if has_norm %}
  using Gain = {{ gain_type }};
{% else %}
  using Gain = {{ weight_type }};
{% endif %}
  constexpr int LANES = {{ lanes }},
                LOADS = {{ loads }},
                OWNED = {{ thread_columns }},
                PARTS = {{ num_parts }},
                ROWS = {{ max_rows }};
  constexpr int COLUMNS = {{ columns }},
                CHUNK_SIZE = 16 / sizeof(T),
                CHUNKS = {{ k }} / CHUNK_SIZE,
                IN_FLIGHT = {{ max_in_flight }};
  constexpr bool NORM = {{ has_norm | lower }};
  constexpr int PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} };
  const int lane = thread % LANES,
            first_column = (group * ({{ threads }} / LANES) + thread / LANES) * OWNED;

  uint4 weights[LOADS * OWNED * PARTS] = {},
        gains[LOADS][sizeof(Gain) / sizeof(T)];
  auto load_weights = [&](int base) {
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      const int chunk = base + load * LANES + lane;
      if (CHUNKS % (LOADS * LANES) && chunk >= CHUNKS) continue;
#pragma unroll
      for (int i = 0; i < OWNED * PARTS; i++) {
        const int n = load * OWNED * PARTS + i;
        // Always zero, but known only once the earlier load has arrived.
        const u32 dependency = n < IN_FLIGHT ? 0 : weights[n - IN_FLIGHT].x & blockIdx.y;
        weights[n] = streamed((const uint4*)weight
                              + size_t(min(first_column + i / PARTS, COLUMNS - 1) + PART_OFFSETS[i % PARTS]) * CHUNKS
                              + chunk + dependency);
      }
{% if has_norm %}
#pragma unroll
      for (int i = 0; i < sizeof(Gain) / sizeof(T); i++)
        gains[load][i] = ((const uint4*)((const Gain*)gain + chunk * CHUNK_SIZE))[i];
{% endif %}
    }
  };
  load_weights(0);
  wait_for_inputs();
  // The epilogue starts its own loads here, and is given the sums at the end.
  const auto finish_epilogue = epilogue(min(lane / OWNED, M - 1), min(first_column + lane % OWNED, COLUMNS - 1));

  f32 sums[ROWS][OWNED][PARTS] = {},
      squares[ROWS] = {};
  for (int base = 0; base < CHUNKS; base += LOADS * LANES) {
    if (base) load_weights(base);
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      const int chunk = base + load * LANES + lane;
      if (CHUNKS % (LOADS * LANES) && chunk >= CHUNKS) continue;
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        f32 inputs[CHUNK_SIZE], factors[CHUNK_SIZE];
        unpack<T>(((const uint4*)x)[min(row, M - 1) * CHUNKS + chunk], inputs);
        if constexpr (NORM) {
#pragma unroll
          for (int i = 0; i < sizeof(Gain) / sizeof(T); i++) unpack<Gain>(gains[load][i], factors + 4 * i);
#pragma unroll
          for (int i = 0; i < CHUNK_SIZE; i++)
            squares[row] += inputs[i] * inputs[i],
            inputs[i] *= factors[i];
        }
#pragma unroll
        for (int owned = 0; owned < OWNED; owned++)
#pragma unroll
          for (int part = 0; part < PARTS; part++) {
            unpack<T>(weights[(load * OWNED + owned) * PARTS + part], factors);
#pragma unroll
            for (int i = 0; i < CHUNK_SIZE; i++) sums[row][owned][part] += inputs[i] * factors[i];
          }
      }
    }
  }

  // Lane `row * OWNED + owned` of every warp takes that result's sums, and after them the row's squares.
  f32 totals[PARTS + 1] = {};
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const f32 square = NORM ? over_warp(squares[row]) : 0.0f;
#pragma unroll
    for (int owned = 0; owned < OWNED; owned++)
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        const f32 sum = over_warp(sums[row][owned][part]);
        if (thread % 32 == row * OWNED + owned)
          totals[part] = sum,
          totals[PARTS] = square;
      }
  }
  // Where several warps share a column, the first adds the others' totals.
  if constexpr (LANES > 32) {
    __shared__ f32 warps[{{ warps }}][ROWS * OWNED][PARTS + 1];
    if (thread % 32 < ROWS * OWNED)
#pragma unroll
      for (int slot = 0; slot < PARTS + NORM; slot++) warps[thread / 32][thread % 32][slot] = totals[slot];
    __syncthreads();
    if (lane < ROWS * OWNED)
#pragma unroll
      for (int warp = 1; warp < LANES / 32; warp++)
#pragma unroll
        for (int slot = 0; slot < PARTS + NORM; slot++) totals[slot] += warps[thread / 32 + warp][lane][slot];
  }
  if (lane < ROWS * OWNED && lane / OWNED < M && first_column + lane % OWNED < COLUMNS) {
    const f32 scale = NORM ? rsqrtf(totals[PARTS] / {{ k }} + {{ epsilon | f32 }}) : 1.0f;
    finish_epilogue(totals[0] * scale{% for part in range(1, num_parts) %}, totals[{{ part }}] * scale{% endfor %});
  }
