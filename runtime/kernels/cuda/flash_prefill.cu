// Prefill attention on tensor cores (compute capability 8.0 and up), with 16-bit operands and float32 sums.
// queries and out are [batch, sequence, heads, D]; keys and values are [batch, kv heads, capacity, D].
// Where the inputs are read as they were given, a token's channels lie ..._PITCH elements after the one before.
// A block owns 64 queries of one head, and a warp 16 of them. It walks the keys 64 at a time with an online softmax,
// copying the values while it multiplies the keys, and the next keys while it multiplies the values.
{% from "portable/macros.wgsl" import score, first_key, HIDDEN, FLOOR %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  using T = {{ keys_type }};
  constexpr int D = {{ geometry.head_size }},
                STEPS = (D + 15) / 16,
                ROW = STEPS * 16 + 8,  // the pitch of a tile, padded against bank conflicts
                HEADS = {{ geometry.heads }};
  constexpr int QUERY_PITCH = {{ steps.queries }} * D,
                KEY_PITCH = {{ steps.keys }} * D,
                VALUE_PITCH = {{ steps.values }} * D;
{{ tensor_cores(keys_type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 query_tile = __cvta_generic_to_shared(tiles),
            key_tile = query_tile + 128 * ROW,
            value_tile = key_tile + 128 * ROW;
  const int h = group % HEADS,
            b = group / HEADS % BATCH;
  const int first_query = (GROUPS - 1 - group) / (HEADS * BATCH) * 64;  // the blocks with most keys start first
  const int length = total(b),
            past = length - num_new_tokens(b),
            kv = b * {{ geometry.kv_heads }} + h / {{ geometry.group }};
{% if paged %}
  // As copy_tile, for the 64 keys or values from `start` on, which may lie in two pages.
  auto copy_from_pages = [&](u32 tile, bool of_keys, int start) {
    constexpr int PIECES = (ROW - 8) / 8;
#pragma unroll
    for (int pass = 0; pass < PIECES / 2; pass++) {
      const int row = (pass * 128 + thread) / PIECES,
                channel = (pass * 128 + thread) % PIECES * 8;
      const bool real = start + row < length && channel < D;
      const int t = min(start + row, length - 1);
      const T* const from = of_keys ? keys + size_t(key_row(b, h / {{ geometry.group }}, t)) * D
                                    : values + size_t(value_row(b, h / {{ geometry.group }}, t)) * D;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(tile + 2 * (row * ROW + channel)),
                      "l"(from + (real ? channel : 0)),
                      "r"(real ? 16 : 0)
                   : "memory");
    }
  };
{% elif has_rows %}
  const T* const key_rows = keys + size_t(key_row(b, h / {{ geometry.group }}, 0)) * D;
  const T* const value_rows = values + size_t(value_row(b, h / {{ geometry.group }}, 0)) * D;
{% else %}
  const T* const key_rows = keys + size_t(kv) * KEY_CAPACITY * D;
  const T* const value_rows = values + size_t(kv) * VALUE_CAPACITY * D;
{% endif %}

  // A thread holds rows lane / 4 and 8 more of its warp's 16, and two neighboring columns of every 8.
  const int first_row = first_query + warp * 16 + lane / 4,
            column = lane % 4 * 2;
  // The positions of the block's first and last query, and the keys that any of its queries sees.
  const int earliest = min(past + first_query, length - 1),
            latest = min(past + first_query + 63, length - 1);
  const int begin = {{ first_key(geometry, "earliest") }},
{% if geometry.causal %}
            end = latest + 1;
{% else %}
            end = length;
{% endif %}
  copy_tile(query_tile, ROW,
            queries + (size_t(b) * SEQUENCE + first_query) * QUERY_PITCH + ({{ steps.first_query }} + h) * D,
            QUERY_PITCH, SEQUENCE - first_query, D);
{% if paged %}
  copy_from_pages(key_tile, true, begin);
{% else %}
  copy_tile(key_tile, ROW, key_rows + size_t(begin) * KEY_PITCH, KEY_PITCH, length - begin, D);
{% endif %}
  f32 sums[2 * STEPS][4] = {},
      max_score[2] = { {{ FLOOR }}, {{ FLOOR }} },
      weight_sum[2] = {};
  for (int start = begin; start < end; start += 64) {
    // Queries times keys.
    arrive();
{% if paged %}
    copy_from_pages(value_tile, false, start);
{% else %}
    copy_tile(value_tile, ROW, value_rows + size_t(start) * VALUE_PITCH, VALUE_PITCH, length - start, D);
{% endif %}
    f32 scores[8][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      u32 left[4], right[4];
      load_left(left, query_tile, ROW, warp * 16, step * 16);
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        load_right(right, key_tile, ROW, pair * 16, step * 16);
        multiply(scores + 2 * pair, left, right);
      }
    }
    arrive();
{% if paged %}
    if (start + 64 < end) copy_from_pages(key_tile, true, start + 64);
{% else %}
    if (start + 64 < end)
      copy_tile(key_tile, ROW, key_rows + size_t(start + 64) * KEY_PITCH, KEY_PITCH, length - start - 64, D);
{% endif %}

    // The mask and the online softmax, for each of the thread's two rows.
{% if geometry.causal %}
    const bool all_visible = start >= {{ first_key(geometry, "latest") }} && start + 63 <= earliest;
{% else %}
    const bool all_visible = start >= {{ first_key(geometry, "latest") }} && start + 63 < length;
{% endif %}
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int s = min(first_row + 8 * half, SEQUENCE - 1),
                position = min(past + s, length - 1);
#pragma unroll
      for (int i = 0; i < 16; i++) {
        f32& x = scores[i / 2][2 * half + i % 2];
        x = {{ score("x", geometry, has_bias, "b, h, s, min(start + i / 2 * 8 + column + i % 2, length - 1)") }};
      }
      if (!all_visible)
#pragma unroll
        for (int i = 0; i < 16; i++) {
          const int t = start + i / 2 * 8 + column + i % 2;
{% if geometry.causal %}
          if (t < {{ first_key(geometry, "position") }} || t > position)
{% else %}
          if (t < {{ first_key(geometry, "position") }} || t >= length)
{% endif %}
            scores[i / 2][2 * half + i % 2] = {{ HIDDEN }};
        }
      f32 new_max = max_score[half];
#pragma unroll
      for (int i = 0; i < 16; i++) new_max = max(new_max, scores[i / 2][2 * half + i % 2]);
      new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 1));
      new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 2));
      const f32 factor = __expf(max_score[half] - new_max);
      max_score[half] = new_max,
      weight_sum[half] *= factor;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        f32& x = scores[i / 2][2 * half + i % 2];
        x = __expf(x - new_max),
        weight_sum[half] += x;
      }
#pragma unroll
      for (int i = 0; i < 4 * STEPS; i++) sums[i / 2][2 * half + i % 2] *= factor;
    }

    // Weights times values.
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      u32 left[4], right[4];
      as_left(left, scores + 2 * pair);
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        load_right_transposed(right, value_tile, ROW, pair * 16, step * 16);
        multiply(sums + 2 * step, left, right);
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

  // Divide by the softmax denominator, and store.
#pragma unroll
  for (int half = 0; half < 2; half++) {
    f32 denominator = weight_sum[half],
        factor = 1.0f;
    denominator += __shfl_xor_sync(~0u, denominator, 1);
    denominator += __shfl_xor_sync(~0u, denominator, 2);
{% if has_sink %}
    const f32 sink_logit = sink(h),
              new_max = max(max_score[half], sink_logit);
    factor = __expf(max_score[half] - new_max),
    denominator = denominator * factor + __expf(sink_logit - new_max);
{% endif %}
    factor = denominator > 0.0f ? factor / denominator : 0.0f;
    const int s = first_row + 8 * half;
    if (s >= SEQUENCE) continue;
    T* const row = out + ((size_t(b) * SEQUENCE + s) * HEADS + h) * D + column;
#pragma unroll
    for (int i = 0; i < D / 8; i++)
      *(u32*)(row + 8 * i) = pack(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
  }
