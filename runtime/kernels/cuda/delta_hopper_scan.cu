// delta_chunk_scan.cu for compute capability 9.0, also with 16-bit operands and float32 sums. Values and out are
// [tokens, heads, DV]. A block owns 64 value channels of a head. One warpgroup keeps their state in registers and
// multiplies. The other copies the chunk after the next into a ring of three stages, and writes out the chunk before.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/delta_state.cu" import load_state, store_state %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
  using T = {{ keys_type }};
  constexpr int DK = {{ geometry.key_size }},
                DV = {{ geometry.value_size }},
                PADDED_DK = {{ padded_key_size }},
                HEADS = {{ geometry.heads }},
                STRIDE = {{ geometry.key_heads }} * DK,
                BLOCKS = (DV + 63) / 64;
  // Byte offsets in a stage, which starts with the queries, and its size.
  constexpr int KEYS = 128 * PADDED_DK,
                INVERSE = 2 * KEYS,
                SCORES = INVERSE + 8192,
                VALUES = SCORES + 8192,
                FACTORS = VALUES + 8192,
                STAGE = FACTORS + 1024;
{{ tensor_cores(keys_type) }}
{{ hopper() }}
{{ wgmma("add_by_token", keys_type, 64, left_in_registers=true, transposed=false) }}
{{ wgmma("add_by_channel", keys_type, padded_key_size, left_in_registers=true, transposed=true) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 base = __cvta_generic_to_shared(tiles),
            stages = (base + 1023) & ~1023u,
            results = stages + 3 * STAGE;
  const int h = group / BLOCKS % HEADS,
            b = group / (BLOCKS * HEADS),
            begin = first(b),
            end = first(b + 1);
  const int first_channel = group % BLOCKS * 64,
            chunks = __shfl_sync(~0u, (end - begin + 63) / 64, 0);
  auto sync_warpgroups = [] { asm volatile("bar.sync 1, 256;" ::: "memory"); };

  // The warpgroup that copies. The shuffle shows the compiler that a warp does not diverge.
  if (__shfl_sync(~0u, thread, 0) >= 128) {
    const int piece = thread % 8,
              first_row = thread % 128 / 8;
    auto prefetch_chunk = [&](int chunk) {
      const size_t slot = size_t(begin / 64 + b + chunk) * HEADS + h;
      const u32 stage = stages + chunk % 3 * STAGE;
      if (chunk < chunks) {
#pragma unroll
        for (int row = first_row; row < 64; row += 16) {
          const int token = begin + chunk * 64 + row;
          const size_t clamped_token = min(token, end - 1);
#pragma unroll
          for (int p = piece; p < PADDED_DK / 8; p += 8) {
            const size_t at = clamped_token * STRIDE + h / {{ geometry.group }} * DK + min(8 * p, DK - 8);
            copy_piece(swizzled(stage, 64, row, p), queries + at, token < end && 8 * p < DK);
            copy_piece(swizzled(stage + KEYS, 64, row, p), keys + at, token < end && 8 * p < DK);
          }
          copy_piece(swizzled(stage + INVERSE, 64, row, piece), triangles + slot * 8192 + row * 64 + 8 * piece, true);
          copy_piece(swizzled(stage + SCORES, 64, row, piece),
                     triangles + slot * 8192 + 4096 + row * 64 + 8 * piece,
                     true);
          copy_piece(swizzled(stage + VALUES, 64, row, piece),
                     values + (clamped_token * HEADS + h) * DV + min(first_channel + 8 * piece, DV - 8),
                     token < end);
        }
        if (thread < 192)
          copy_piece(stage + FACTORS + 16 * (thread - 128), factors + slot * 256 + 4 * (thread - 128), true);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    prefetch_chunk(0),
    prefetch_chunk(1);
    for (int chunk = 0; chunk <= chunks; chunk++) {
      asm volatile("cp.async.wait_group 1;" ::: "memory");
      publish_tiles();
      sync_warpgroups();
      prefetch_chunk(chunk + 2);
#pragma unroll
      for (int row = first_row; row < 64; row += 16) {
        const int token = begin + (chunk - 1) * 64 + row;
        if (chunk > 0 && token < end && first_channel + 8 * piece < DV)
          *(uint4*)(out + (size_t(token) * HEADS + h) * DV + first_channel + 8 * piece) =
              *(const uint4*)(tiles + (swizzled(results + (chunk - 1) % 2 * 8192, 64, row, piece) - base));
      }
    }
    return;
  }

  // The warpgroup that multiplies.
  // Element i of sums[n] is at value channel `channel + i / 2 * 8`, and key channel or token `n * 8 + column + i % 2`.
  const int channel = first_channel + warp * 16 + lane / 4,
            column = lane % 4 * 2;
  f32 state[PADDED_DK / 8][4] = {};
{{ load_state(has_past) }}
  // Where a lane points for a transposed 16 x 16 of tokens by this warp's channels, to be laid out as a left operand.
  auto fragment_address = [&](u32 tile, int step) {
    return swizzled(tile, 64, step * 16 + lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2);
  };
  for (int chunk = 0; chunk < chunks; chunk++) {
    const u32 stage = stages + chunk % 3 * STAGE;
    const f32* const factor = (const f32*)(tiles + (stage + FACTORS - base)) + column;
    f32 deltas[8][4] = {},   // K S, then U
        outputs[8][4] = {};  // Q S, then O
    u32 old_state[PADDED_DK / 16][4],
        left[4][4],    // V - K S, then U
        scaled[4][4];  // V, then U with the factors of its write into the state

    // K S and Q S. While they run, load V and decay the state.
#pragma unroll
    for (int step = 0; step < PADDED_DK / 16; step++) as_left(old_state[step], state + 2 * step);
    sync_warpgroups();
    hold(deltas, 8),
    hold(outputs, 8),
    begin_products();
#pragma unroll
    for (int step = 0; step < PADDED_DK / 16; step++)
      add_by_token(deltas, old_state[step], along_channels(stage + KEYS, 64, step), step > 0);
#pragma unroll
    for (int step = 0; step < PADDED_DK / 16; step++)
      add_by_token(outputs, old_state[step], along_channels(stage, 64, step), step > 0);
    end_products();
#pragma unroll
    for (int step = 0; step < 4; step++)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { %0, %1, %2, %3}, [%4];"
                   : "=r"(scaled[step][0]), "=r"(scaled[step][1]), "=r"(scaled[step][2]), "=r"(scaled[step][3])
                   : "r"(fragment_address(stage + VALUES, step)) : "memory");
    const f32 decay = factor[192];
#pragma unroll
    for (int i = 0; i < PADDED_DK / 2; i++) state[i / 4][i % 4] *= decay;
    {{ wait_for_wgmma(0) }}
    hold(deltas, 8),
    hold(outputs, 8);

    // U = inverse (V - K S).
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float2 on_keys = *(const float2*)(factor + i / 2 * 8),
                   on_queries = *(const float2*)(factor + 64 + i / 2 * 8);
      f32* const recalled = deltas[i / 2] + i % 2 * 2;
      T low, high;
      low.bits = scaled[i / 4][i % 4],
      high.bits = scaled[i / 4][i % 4] >> 16;
      left[i / 4][i % 4] = pack(f32(low) - recalled[0] * on_keys.x, f32(high) - recalled[1] * on_keys.y);
      outputs[i / 2][i % 2 * 2] *= on_queries.x,
      outputs[i / 2][i % 2 * 2 + 1] *= on_queries.y;
    }
    hold(deltas, 8),
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; step++)
      add_by_token(deltas, left[step], along_channels(stage + INVERSE, 64, step), step > 0);
    end_products();
    {{ wait_for_wgmma(0) }}
    hold(deltas, 8);

    // O += scores U, and S += K^T U.
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float2 on_write = *(const float2*)(factor + 128 + i / 2 * 8);
      const f32* const delta = deltas[i / 2] + i % 2 * 2;
      left[i / 4][i % 4] = pack(delta[0], delta[1]),
      scaled[i / 4][i % 4] = pack(delta[0] * on_write.x, delta[1] * on_write.y);
    }
    hold(outputs, 8),
    hold(state, PADDED_DK / 8),
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; step++) add_by_token(outputs, left[step], along_channels(stage + SCORES, 64, step), 1);
    end_products();
#pragma unroll
    for (int step = 0; step < 4; step++) add_by_channel(state, scaled[step], along_rows(stage + KEYS, 64, step), 1);
    end_products();

    // While the state's matmul runs, leave O in shared memory for the other warpgroup.
    {{ wait_for_wgmma(1) }}
    hold(outputs, 8);
#pragma unroll
    for (int step = 0; step < 4; step++) {
      u32 result[4];
      as_left(result, outputs + 2 * step);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], { %0, %1, %2, %3};"
                   :: "r"(result[0]), "r"(result[1]), "r"(result[2]), "r"(result[3]),
                      "r"(fragment_address(results + chunk % 2 * 8192, step)) : "memory");
    }
    {{ wait_for_wgmma(0) }}
    hold(state, PADDED_DK / 8);
  }
  sync_warpgroups();
{{ store_state() }}
