// x[M, heads, K] times weight[heads, K, N] on tensor cores (compute capability 8.0 and up), with float32 sums.
// A block owns ROWS rows and COLUMNS columns of one head, and each warp a quarter of those columns. K passes through a
// ring buffer in steps of 64, and the weights of the first steps are requested before the previous kernel has ended.
// x_row gives the address of a head's row, or 0 for zeros. out is [M, heads, N].
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  using T = {{ weight_type }};
  constexpr int HEADS = {{ geometry.heads }},
                K = {{ geometry.k }},
                N = {{ geometry.n }},
                ROWS = {{ tile_rows }},
                COLUMNS = {{ tile_columns }},
                STAGES = {{ stages }},
                STEPS = (K + 63) / 64;
  constexpr int TILES_ACROSS = (N + COLUMNS - 1) / COLUMNS,
                WARP_TILES = COLUMNS / 64,  // of 16 columns
                X_PITCH = 64 + 8,           // rows in shared memory are padded against bank conflicts
                PITCH = COLUMNS + 8,
                X_BYTES = 2 * ROWS * X_PITCH,
                STAGE_BYTES = X_BYTES + 2 * 64 * PITCH;
{{ tensor_cores(weight_type) }}
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 ring = __cvta_generic_to_shared(tiles);
  const int left = group % TILES_ACROSS * COLUMNS,
            head = group / TILES_ACROSS % HEADS,
            top = group / (TILES_ACROSS * HEADS) * ROWS;
  auto copy_weights = [&](int step) {
    copy_tile(ring + step % STAGES * STAGE_BYTES + X_BYTES, PITCH, weight + (head * K + 64 * step) * N + left, N,
              K - 64 * step, N - left);
  };
  if (group < GROUPS)
#pragma unroll
    for (int step = 0; step < STAGES; step++) copy_weights(step);
  wait_for_inputs();
  if (group >= GROUPS) return;

  // Eight threads copy a row of x.
  const T* rows[ROWS / 16];
#pragma unroll
  for (int i = 0; i < ROWS / 16; i++) {
    const int row = top + 16 * i + thread / 8;
    rows[i] = row < M ? (const T*)x_row(row, head) : nullptr;
  }
  auto copy_x = [&](int step) {
    const int depth = 64 * step + thread % 8 * 8;
#pragma unroll
    for (int i = 0; i < ROWS / 16; i++) {
      const bool is_real = rows[i] && depth < K;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(ring + step % STAGES * STAGE_BYTES + 2 * ((16 * i + thread / 8) * X_PITCH + depth % 64)),
                      "l"(is_real ? rows[i] + depth : weight), "r"(is_real ? 16 : 0)
                   : "memory");
    }
  };
  auto end_group = [] { asm volatile("cp.async.commit_group;" ::: "memory"); };
#pragma unroll
  for (int step = 0; step < STAGES; step++) copy_x(step), end_group();

  f32 sums[ROWS / 16][2 * WARP_TILES][4] = {};
  for (int step = 0; step < STEPS; step++) {
    const u32 stage = ring + step % STAGES * STAGE_BYTES;
    asm volatile("cp.async.wait_group {{ stages - 1 }};" ::: "memory");
    __syncthreads();
#pragma unroll
    for (int depth = 0; depth < 64; depth += 16) {
      u32 x[4], weights[WARP_TILES][4];
#pragma unroll
      for (int j = 0; j < WARP_TILES; j++)
        load_right_transposed(weights[j], stage + X_BYTES, PITCH, depth, 16 * (warp * WARP_TILES + j));
#pragma unroll
      for (int i = 0; i < ROWS / 16; i++) {
        load_left(x, stage, X_PITCH, 16 * i, depth);
#pragma unroll
        for (int j = 0; j < WARP_TILES; j++) multiply(sums[i] + 2 * j, x, weights[j]);
      }
    }
    __syncthreads();
    if (step + STAGES < STEPS) copy_weights(step + STAGES), copy_x(step + STAGES);
    end_group();
  }

  // The results pass through the first stage, so that each thread stores 16 bytes at a time.
  T* const results = (T*)tiles;
#pragma unroll
  for (int i = 0; i < ROWS / 8; i++)
#pragma unroll
    for (int j = 0; j < 2 * WARP_TILES; j++)
      *(u32*)(results + (8 * i + lane / 4) * PITCH + 16 * warp * WARP_TILES + 8 * j + lane % 4 * 2) =
          pack(sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
  __syncthreads();
#pragma unroll
  for (int first = 0; first < ROWS * COLUMNS; first += 8 * 128) {
    const int row = (first + 8 * thread) / COLUMNS,
              column = 8 * thread % COLUMNS;
    if (top + row < M && left + column < N)
      *(uint4*)(out + (size_t(top + row) * HEADS + head) * N + left + column) =
          *(const uint4*)(results + row * PITCH + column);
  }
