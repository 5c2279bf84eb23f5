// A few rows x[M, K] times weight[n, K], summed in float32, with an RMS norm of x when there is a gain.
// LANES threads own EACH columns of every part. All their weights are requested before the previous kernel has ended,
// but a thread has only IN_FLIGHT loads on their way: more would queue ahead of the loads which that kernel waits for.
  using T = {{ weight_type }};
  using Gain = {{ weight_type if epsilon is none else gain_type }};
  constexpr int LANES = {{ lanes }}, LOADS = {{ loads }}, EACH = {{ each }}, PARTS = {{ parts | length }}, ROWS = {{ max_rows }};
  constexpr int COLUMNS = {{ columns }}, WIDE = 16 / sizeof(T), CHUNKS = {{ k }} / WIDE, IN_FLIGHT = {{ in_flight }};
  constexpr bool NORM = {{ "false" if epsilon is none else "true" }};
  constexpr int SHIFTS[PARTS] = { {{ parts | join(", ") }} };
  const int lane = thread % LANES, first = (group * ({{ threads }} / LANES) + thread / LANES) * EACH;

  uint4 weights[LOADS * EACH * PARTS] = {}, gains[LOADS][sizeof(Gain) / sizeof(T)];
  auto request = [&](int base) {
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      const int chunk = base + load * LANES + lane;
      if (CHUNKS % (LOADS * LANES) && chunk >= CHUNKS) continue;
#pragma unroll
      for (int i = 0; i < EACH * PARTS; i++) {
        const int n = load * EACH * PARTS + i;
        const u32 zero = n < IN_FLIGHT ? 0 : weights[n - IN_FLIGHT].x & blockIdx.y;  // known once that load has arrived
        weights[n] = streamed((const uint4*)weight + size_t(min(first + i / PARTS, COLUMNS - 1) + SHIFTS[i % PARTS]) * CHUNKS + chunk + zero);
      }
{% if epsilon is not none %}
#pragma unroll
      for (int i = 0; i < sizeof(Gain) / sizeof(T); i++) gains[load][i] = ((const uint4*)((const Gain*)gain + chunk * WIDE))[i];
{% endif %}
    }
  };
  request(0);
  wait_for_inputs();
  const auto end = finish(min(lane / EACH, M - 1), min(first + lane % EACH, COLUMNS - 1));

  f32 sums[ROWS][EACH][PARTS] = {}, squares[ROWS] = {};
  for (int base = 0; base < CHUNKS; base += LOADS * LANES) {
    if (base) request(base);
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      const int chunk = base + load * LANES + lane;
      if (CHUNKS % (LOADS * LANES) && chunk >= CHUNKS) continue;
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        f32 inputs[WIDE], factors[WIDE];
        unpack<T>(((const uint4*)x)[min(row, M - 1) * CHUNKS + chunk], inputs);
        if constexpr (NORM) {
#pragma unroll
          for (int i = 0; i < sizeof(Gain) / sizeof(T); i++) unpack<Gain>(gains[load][i], factors + 4 * i);
#pragma unroll
          for (int i = 0; i < WIDE; i++) squares[row] += inputs[i] * inputs[i], inputs[i] *= factors[i];
        }
#pragma unroll
        for (int each = 0; each < EACH; each++)
#pragma unroll
          for (int part = 0; part < PARTS; part++) {
            unpack<T>(weights[(load * EACH + each) * PARTS + part], factors);
#pragma unroll
            for (int i = 0; i < WIDE; i++) sums[row][each][part] += inputs[i] * factors[i];
          }
      }
    }
  }

  // Lane `row * EACH + each` of every warp takes that result's sums, and after them the row's squares.
  f32 own[PARTS + 1] = {};
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const f32 square = NORM ? over_warp(squares[row]) : 0.0f;
#pragma unroll
    for (int each = 0; each < EACH; each++)
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        const f32 sum = over_warp(sums[row][each][part]);
        if (thread % 32 == row * EACH + each) own[part] = sum, own[PARTS] = square;
      }
  }
  if constexpr (LANES > 32) {
    __shared__ f32 warps[{{ threads // 32 }}][ROWS * EACH][PARTS + 1];
    if (thread % 32 < ROWS * EACH)
#pragma unroll
      for (int slot = 0; slot < PARTS + NORM; slot++) warps[thread / 32][thread % 32][slot] = own[slot];
    __syncthreads();
    if (lane < ROWS * EACH)
#pragma unroll
      for (int warp = 1; warp < LANES / 32; warp++)
#pragma unroll
        for (int slot = 0; slot < PARTS + NORM; slot++) own[slot] += warps[thread / 32 + warp][lane][slot];
  }
  if (lane < ROWS * EACH && lane / EACH < M && first + lane % EACH < COLUMNS) {
    const f32 scale = NORM ? rsqrtf(own[PARTS] / {{ k }} + {{ (epsilon or 0) | f32 }}) : 1.0f;
    end({% for part in parts %}own[{{ loop.index0 }}] * scale{{ "" if loop.last else ", " }}{% endfor %});
  }
