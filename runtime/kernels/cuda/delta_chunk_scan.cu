// Carries the state through the chunks that delta_chunk_solve.cu prepared, with 16-bit operands and float32 sums:
//   U = inverse (V - K S),   O = Q S + scores U,   S = decay S + K^T U,   each with its factors.
// Value channels do not meet, so a warp owns 16 of them and keeps their state in registers; every product is computed
// transposed, with those channels as its rows. The next chunk is copied while this one is multiplied.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/delta_state.cu" import load_state, keep_state %}
  using T = {{ keys_type }};
  constexpr int DK = {{ g.key_size }}, DV = {{ g.value_size }}, STEPS = (DK + 15) / 16, PITCH = STEPS * 16 + 8, HEADS = {{ g.heads }};
  constexpr int STRIDE = {{ g.key_heads }} * DK, BLOCKS = (DV + 63) / 64;
  constexpr int KEYS = 128 * PITCH, INVERSE = 2 * KEYS, SCORES = INVERSE + 128 * 72, FACTORS = SCORES + 128 * 72, STAGE = FACTORS + 1024;
{{ tensor_cores(keys_type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 stages = __cvta_generic_to_shared(tiles);
  const int h = group / BLOCKS % HEADS, b = group / (BLOCKS * HEADS), begin = first(b), end = first(b + 1);
  const int channel = group % BLOCKS * 64 + warp * 16 + lane / 4, column = lane % 4 * 2;
  auto request = [&](int chunk) {
    const int start = begin + chunk * 64;
    const size_t slot = size_t(begin / 64 + b + chunk) * HEADS + h, origin = size_t(start) * STRIDE + h / {{ g.group }} * DK;
    const u32 stage = stages + chunk % 2 * STAGE;
    copy_tile(stage, PITCH, queries + origin, STRIDE, end - start, DK);
    copy_tile(stage + KEYS, PITCH, keys + origin, STRIDE, end - start, DK);
    copy_tile(stage + INVERSE, 72, triangles + slot * 8192, 64, 64, 64);
    copy_tile(stage + SCORES, 72, triangles + slot * 8192 + 4096, 64, 64, 64);
    if (thread < 64)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(stage + FACTORS + 16 * thread), "l"(factors + slot * 256 + 4 * thread) : "memory");
  };
  if (begin < end) request(0);

  // Element i of sums[n] is at value channel `channel + i / 2 * 8`, and key channel or token `n * 8 + column + i % 2`.
  f32 state[2 * STEPS][4] = {};
{{ load_state(has_state) }}
  for (int chunk = 0, start = begin; start < end; chunk++, start += 64) {
    f32 fresh[8][4], recalled[8][4] = {}, read[8][4] = {}, deltas[8][4] = {};
#pragma unroll
    for (int i = 0; i < 32; i++) fresh[i / 4][i % 4] = value(min(start + i / 4 * 8 + column + i % 2, end - 1), h, min(channel + i / 2 % 2 * 8, DV - 1));
    arrive();
    if (start + 64 < end) request(chunk + 1);
    const u32 stage = stages + chunk % 2 * STAGE;
    const f32* const factor = (const f32*)(tiles + chunk % 2 * STAGE + FACTORS) + column;
    u32 left[4], right[4];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      as_left(left, state + 2 * step);
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        load_right(right, stage + KEYS, PITCH, pair * 16, step * 16);
        multiply(recalled + 2 * pair, left, right);
        load_right(right, stage, PITCH, pair * 16, step * 16);
        multiply(read + 2 * pair, left, right);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) {
      fresh[i / 4][i % 4] -= recalled[i / 4][i % 4] * factor[i / 4 * 8 + i % 2];
      read[i / 4][i % 4] *= factor[64 + i / 4 * 8 + i % 2];
    }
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
    times_triangle(deltas, fresh, stage + INVERSE);
    times_triangle(read, deltas, stage + SCORES);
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
      const int n = start + i / 4 * 8 + column + i % 2, v = channel + i / 2 % 2 * 8;
      if (n < end && (DV % 64 == 0 || v < DV)) put(n, h, v, read[i / 4][i % 4]);
    }
  }
{{ keep_state() }}
