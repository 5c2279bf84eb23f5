// Carries the state through the chunks that delta_chunk_solve.cu prepared, with 16-bit operands and float32 sums:
//   U = inverse (V - K S),   O = Q S + scores U,   S = decay S + K^T U,   each with its factors.
// Queries and keys are [tokens, key heads, DK]. A block owns 64 value channels of a head. Value channels are
// independent, so a warp owns 16 of them and keeps their state in registers; every matmul is computed transposed, with
// those channels as its rows. The next chunk is copied while this one is multiplied.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/delta_state.cu" import load_state, store_state %}
  using T = {{ keys_type }};
  constexpr int DK = {{ geometry.key_size }},
                DV = {{ geometry.value_size }},
                STEPS = (DK + 15) / 16,
                PITCH = STEPS * 16 + 8,
                HEADS = {{ geometry.heads }};
  constexpr int STRIDE = {{ geometry.key_heads }} * DK,
                BLOCKS = (DV + 63) / 64;
  // Byte offsets in a stage, which starts with the queries, and its size.
  constexpr int KEYS = 128 * PITCH,
                INVERSE = 2 * KEYS,
                SCORES = INVERSE + 128 * 72,
                FACTORS = SCORES + 128 * 72,
                STAGE = FACTORS + 1024;
{{ tensor_cores(keys_type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 stages = __cvta_generic_to_shared(tiles);
  const int h = group / BLOCKS % HEADS,
            b = group / (BLOCKS * HEADS),
            begin = first(b),
            end = first(b + 1);
  const int channel = group % BLOCKS * 64 + warp * 16 + lane / 4,
            column = lane % 4 * 2;
  auto prefetch_chunk = [&](int chunk) {
    const int start = begin + chunk * 64;
    const size_t slot = size_t(begin / 64 + b + chunk) * HEADS + h,
                 origin = size_t(start) * STRIDE + h / {{ geometry.group }} * DK;
    const u32 stage = stages + chunk % 2 * STAGE;
    copy_tile(stage, PITCH, queries + origin, STRIDE, end - start, DK);
    copy_tile(stage + KEYS, PITCH, keys + origin, STRIDE, end - start, DK);
    copy_tile(stage + INVERSE, 72, triangles + slot * 8192, 64, 64, 64);
    copy_tile(stage + SCORES, 72, triangles + slot * 8192 + 4096, 64, 64, 64);
    if (thread < 64)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   :: "r"(stage + FACTORS + 16 * thread), "l"(factors + slot * 256 + 4 * thread) : "memory");
  };
  if (begin < end) prefetch_chunk(0);

  // Element i of sums[n] is at value channel `channel + i / 2 * 8`, and key channel or token `n * 8 + column + i % 2`.
  f32 state[2 * STEPS][4] = {};
{{ load_state(has_past) }}
  for (int chunk = 0, start = begin; start < end; chunk++, start += 64) {
    f32 residuals[8][4],      // V, then V - K S
        recalled[8][4] = {},  // K S
        outputs[8][4] = {},   // Q S, then O
        deltas[8][4] = {};    // U
#pragma unroll
    for (int i = 0; i < 32; i++)
      residuals[i / 4][i % 4] =
          value(min(start + i / 4 * 8 + column + i % 2, end - 1), h, min(channel + i / 2 % 2 * 8, DV - 1));
    arrive();
    if (start + 64 < end) prefetch_chunk(chunk + 1);
    const u32 stage = stages + chunk % 2 * STAGE;
    const f32* const factor = (const f32*)(tiles + chunk % 2 * STAGE + FACTORS) + column;

    // K S and Q S.
    u32 left[4], right[4];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      as_left(left, state + 2 * step);
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        load_right(right, stage + KEYS, PITCH, pair * 16, step * 16);
        multiply(recalled + 2 * pair, left, right);
        load_right(right, stage, PITCH, pair * 16, step * 16);
        multiply(outputs + 2 * pair, left, right);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) {
      residuals[i / 4][i % 4] -= recalled[i / 4][i % 4] * factor[i / 4 * 8 + i % 2];
      outputs[i / 4][i % 4] *= factor[64 + i / 4 * 8 + i % 2];
    }

    // U and O.
    auto times_triangle = [&](f32 (*sums)[4], const f32 (*rows)[4], u32 triangle) {
#pragma unroll
      for (int step = 0; step < 4; step++) {
        as_left(left, rows + 2 * step);
#pragma unroll
        for (int pair = step; pair < 4; pair++) {
          load_right(right, triangle, 72, pair * 16, step * 16);
          multiply(sums + 2 * pair, left, right);
        }
      }
    };
    times_triangle(deltas, residuals, stage + INVERSE);
    times_triangle(outputs, deltas, stage + SCORES);

    // The next state.
#pragma unroll
    for (int i = 0; i < 32; i++) deltas[i / 4][i % 4] *= factor[128 + i / 4 * 8 + i % 2];
#pragma unroll
    for (int i = 0; i < 8 * STEPS; i++) state[i / 4][i % 4] *= factor[192];
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      as_left(left, deltas + 2 * pair);
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        load_right_transposed(right, stage + KEYS, PITCH, pair * 16, step * 16);
        multiply(state + 2 * step, left, right);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) {
      const int n = start + i / 4 * 8 + column + i % 2,
                v = channel + i / 2 % 2 * 8;
      if (n < end && (DV % 64 == 0 || v < DV)) put(n, h, v, outputs[i / 4][i % 4]);
    }
  }
{{ store_state() }}
