// delta_chunk_scan.cu for compute capability 9.0; values and out are [tokens, heads, DV]. A block owns 64 value channels
// of a head. One warpgroup keeps their state in registers and multiplies. The other copies the chunk after the next
// into a ring of three stages, and writes out the chunk before.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/delta_state.cu" import load_state, keep_state %}
{% from "cuda/hopper.cu" import hopper, product, await_products %}
{% set wide = (g.key_size + 63) // 64 * 64 %}
  using T = {{ keys_type }};
  constexpr int DK = {{ g.key_size }}, DV = {{ g.value_size }}, WIDE = {{ wide }}, HEADS = {{ g.heads }}, STRIDE = {{ g.key_heads }} * DK, BLOCKS = (DV + 63) / 64;
  constexpr int KEYS = 128 * WIDE, INVERSE = 2 * KEYS, SCORES = INVERSE + 8192, VALUES = SCORES + 8192, FACTORS = VALUES + 8192, STAGE = FACTORS + 1024;
{{ tensor_cores(keys_type) }}
{{ hopper() }}
{{ product("add_by_token", keys_type, 64, true, false) }}
{{ product("add_by_channel", keys_type, wide, true, true) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 base = __cvta_generic_to_shared(tiles), stages = (base + 1023) & ~1023u, results = stages + 3 * STAGE;
  const int h = group / BLOCKS % HEADS, b = group / (BLOCKS * HEADS), begin = first(b), end = first(b + 1);
  const int left_edge = group % BLOCKS * 64, chunks = __shfl_sync(~0u, (end - begin + 63) / 64, 0);
  auto meet = [] { asm volatile("bar.sync 1, 256;" ::: "memory"); };

  if (__shfl_sync(~0u, thread, 0) >= 128) {  // which shows the compiler that a warp does not diverge
    const int piece = thread % 8, first_row = thread % 128 / 8;
    auto request = [&](int chunk) {
      const size_t slot = size_t(begin / 64 + b + chunk) * HEADS + h;
      const u32 stage = stages + chunk % 3 * STAGE;
      if (chunk < chunks) {
#pragma unroll
        for (int row = first_row; row < 64; row += 16) {
          const int token = begin + chunk * 64 + row;
          const size_t safe = min(token, end - 1);
#pragma unroll
          for (int p = piece; p < WIDE / 8; p += 8) {
            const size_t at = safe * STRIDE + h / {{ g.group }} * DK + min(8 * p, DK - 8);
            copy_piece(swizzled(stage, 64, row, p), queries + at, token < end && 8 * p < DK);
            copy_piece(swizzled(stage + KEYS, 64, row, p), keys + at, token < end && 8 * p < DK);
          }
          copy_piece(swizzled(stage + INVERSE, 64, row, piece), triangles + slot * 8192 + row * 64 + 8 * piece, true);
          copy_piece(swizzled(stage + SCORES, 64, row, piece), triangles + slot * 8192 + 4096 + row * 64 + 8 * piece, true);
          copy_piece(swizzled(stage + VALUES, 64, row, piece), values + (safe * HEADS + h) * DV + min(left_edge + 8 * piece, DV - 8), token < end);
        }
        if (thread < 192) copy_piece(stage + FACTORS + 16 * (thread - 128), factors + slot * 256 + 4 * (thread - 128), true);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    request(0), request(1);
    for (int chunk = 0; chunk <= chunks; chunk++) {
      asm volatile("cp.async.wait_group 1;" ::: "memory");
      publish_tiles();
      meet();
      request(chunk + 2);
#pragma unroll
      for (int row = first_row; row < 64; row += 16) {
        const int token = begin + (chunk - 1) * 64 + row;
        if (chunk > 0 && token < end && left_edge + 8 * piece < DV)
          *(uint4*)(out + (size_t(token) * HEADS + h) * DV + left_edge + 8 * piece) = *(const uint4*)(tiles + (swizzled(results + (chunk - 1) % 2 * 8192, 64, row, piece) - base));
      }
    }
    return;
  }

  // Element i of sums[n] is at value channel `channel + i / 2 * 8`, and key channel or token `n * 8 + column + i % 2`.
  const int channel = left_edge + warp * 16 + lane / 4, column = lane % 4 * 2;
  f32 state[WIDE / 8][4] = {};
{{ load_state(has_state) }}
  // Where a lane points for a transposed 16 x 16 of tokens by this warp's channels, to be laid out as a left operand.
  auto corner = [&](u32 tile, int step) { return swizzled(tile, 64, step * 16 + lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2); };
  for (int chunk = 0; chunk < chunks; chunk++) {
    const u32 stage = stages + chunk % 3 * STAGE;
    const f32* const factor = (const f32*)(tiles + (stage + FACTORS - base)) + column;
    f32 fresh[8][4] = {}, read[8][4] = {};
    u32 old[WIDE / 16][4], left[4][4], scaled[4][4];
#pragma unroll
    for (int step = 0; step < WIDE / 16; step++) as_left(old[step], state + 2 * step);
    meet();
    hold(fresh, 8), hold(read, 8), begin_products();
#pragma unroll
    for (int step = 0; step < WIDE / 16; step++) add_by_token(fresh, old[step], along_channels(stage + KEYS, 64, step), step > 0);
#pragma unroll
    for (int step = 0; step < WIDE / 16; step++) add_by_token(read, old[step], along_channels(stage, 64, step), step > 0);
    end_products();
#pragma unroll
    for (int step = 0; step < 4; step++)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { %0, %1, %2, %3}, [%4];"
                   : "=r"(scaled[step][0]), "=r"(scaled[step][1]), "=r"(scaled[step][2]), "=r"(scaled[step][3]) : "r"(corner(stage + VALUES, step)) : "memory");
    const f32 decay = factor[192];
#pragma unroll
    for (int i = 0; i < WIDE / 2; i++) state[i / 4][i % 4] *= decay;
    {{ await_products(0) }}
    hold(fresh, 8), hold(read, 8);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float2 on_keys = *(const float2*)(factor + i / 2 * 8), on_queries = *(const float2*)(factor + 64 + i / 2 * 8);
      f32* const recalled = fresh[i / 2] + i % 2 * 2;
      T low, high;
      low.bits = scaled[i / 4][i % 4], high.bits = scaled[i / 4][i % 4] >> 16;
      left[i / 4][i % 4] = pack(f32(low) - recalled[0] * on_keys.x, f32(high) - recalled[1] * on_keys.y);
      read[i / 2][i % 2 * 2] *= on_queries.x, read[i / 2][i % 2 * 2 + 1] *= on_queries.y;
    }
    hold(fresh, 8), begin_products();
#pragma unroll
    for (int step = 0; step < 4; step++) add_by_token(fresh, left[step], along_channels(stage + INVERSE, 64, step), step > 0);
    end_products();
    {{ await_products(0) }}
    hold(fresh, 8);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float2 on_write = *(const float2*)(factor + 128 + i / 2 * 8);
      const f32* const delta = fresh[i / 2] + i % 2 * 2;
      left[i / 4][i % 4] = pack(delta[0], delta[1]), scaled[i / 4][i % 4] = pack(delta[0] * on_write.x, delta[1] * on_write.y);
    }
    hold(read, 8), hold(state, WIDE / 8), begin_products();
#pragma unroll
    for (int step = 0; step < 4; step++) add_by_token(read, left[step], along_channels(stage + SCORES, 64, step), 1);
    end_products();
#pragma unroll
    for (int step = 0; step < 4; step++) add_by_channel(state, scaled[step], along_rows(stage + KEYS, 64, step), 1);
    end_products();
    {{ await_products(1) }}
    hold(read, 8);
#pragma unroll
    for (int step = 0; step < 4; step++) {
      u32 result[4];
      as_left(result, read + 2 * step);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], { %0, %1, %2, %3};"
                   :: "r"(result[0]), "r"(result[1]), "r"(result[2]), "r"(result[3]), "r"(corner(results + chunk % 2 * 8192, step)) : "memory");
    }
    {{ await_products(0) }}
    hold(state, WIDE / 8);
  }
  meet();
{{ keep_state() }}
