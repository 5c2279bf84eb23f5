// Prefill attention on compute capability 9.0, with 16-bit operands and float32 sums.
// queries and out are [batch, sequence, heads, D]; keys and values are [batch, kv heads, capacity, D].
// Where the inputs are read as they were given, a token's row of D channels lies ..._STEP rows after the one before.
// A block is persistent, and takes work items of 128 queries of one head, the longest first. A producer warpgroup has
// the copy engine fill a ring buffer of tiles. Two consumer warpgroups own 64 queries each and take turns on the tensor
// cores, and each computes a tile's softmax while the previous tile's values are summed. Tiles go from the last key to
// the first. Scores stay unscaled until the exponent.
// With SPLITS, a work item has a slice of the tiles, and writes partials as [batch, sequence, heads, SPLITS, D + 2]:
// the weighted sum of values, the maximum score and the softmax denominator.
// The copy engine counts rows from a buffer's start, so it is told at which FIRST_..._ROW the request's part starts.
{% from "portable/macros.wgsl" import first_key %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, wgmma, wait_for_wgmma %}
  using T = {{ keys_type }};
  constexpr int D = {{ geometry.head_size }},
                HEADS = {{ geometry.heads }},
                KEYS = {{ tile_keys }},
                STAGES = {{ stages }},
                SPLITS = {{ splits }},
                TILE_BYTES = KEYS * D * 2;
  constexpr int KEY_STEP = {{ steps.keys }},
                VALUE_STEP = {{ steps.values }};
  constexpr f32 EXP2_SCALE = {{ exp2_scale | f32 }};
{{ tensor_cores(keys_type) }}
{{ hopper() }}
{{ wgmma("add_scores", keys_type, columns=tile_keys, left_in_registers=false, transposed=false) }}
{{ wgmma("add_values", keys_type, columns=geometry.head_size, left_in_registers=true, transposed=true) }}
  if (group >= GROUPS) {
    wait_for_inputs();
    return;
  }
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 query_tile = (__cvta_generic_to_shared(tiles) + 1023) & ~1023u,
            ring = query_tile + 256 * D;
  // Slot 2 * stage holds keys, the next one values, and slot 2 * STAGES the queries. Each slot has two barriers, which
  // say in turn that it is full and that it is empty.
  const u32 full = ring + 2 * STAGES * TILE_BYTES,
            empty = full + 8 * (2 * STAGES + 1);
  constexpr int QUERY_SLOT = 2 * STAGES;
  if (thread <= QUERY_SLOT)
    start_barrier(full + 8 * thread, 1),
    start_barrier(empty + 8 * thread, 8),
    publish_tiles();
  __syncthreads();
  wait_for_inputs();
{% if not has_rows %}
  auto key_row = [&](int b, int kv, int t) { return (b * {{ geometry.kv_heads }} + kv) * KEY_CAPACITY + t; };
  auto value_row = [&](int b, int kv, int t) { return (b * {{ geometry.kv_heads }} + kv) * VALUE_CAPACITY + t; };
{% endif %}

  // take_work describes the block's next work item in these variables. It sees `count` tiles, from key `begin` on.
  const int pieces = (SEQUENCE + 127) / 128 * BATCH * HEADS;  // the work items
  int h, b, first_query, length, past, begin, count;
  const int split = group % SPLITS;  // with splits, there is a block for each work item
  bool is_idle = false;
  auto take_work = [&](int round) {
    // Blocks take their work items back and forth, which evens out their loads.
    const int piece = (round * GROUPS + (round % 2 ? GROUPS - 1 - group : group)) / SPLITS;
    if (piece >= pieces) return false;
{% if geometry.causal %}
    h = piece % HEADS,
    b = piece / HEADS % BATCH,
    first_query = (pieces - 1 - piece) / (HEADS * BATCH) * 128;
{% else %}
    // All are equally long, so those that read the same keys run together.
    const int query_tiles = (SEQUENCE + 127) / 128;
    h = piece / query_tiles % HEADS,
    b = piece / query_tiles / HEADS,
    first_query = piece % query_tiles * 128;
{% endif %}
    length = total(b),
    past = length - num_new_tokens(b),
    begin = {{ first_key(geometry, "min(past + first_query, length - 1)") }};
{% if paged %}
    begin -= begin % KEYS;  // so that no tile lies in two pages
{% endif %}
{% if geometry.causal %}
    count = max((min(past + first_query + 128, length) - begin + KEYS - 1) / KEYS, 1);
{% else %}
    count = max((length - begin + KEYS - 1) / KEYS, 1);
{% endif %}
{% if splits > 1 %}
    // A split that is left with no tile takes its neighbor's first, and gives it no weight.
    const int first_tile = split * count / SPLITS,
              own_tiles = (split + 1) * count / SPLITS - first_tile;
    begin += first_tile * KEYS,
    count = max(own_tiles, 1),
    is_idle = own_tiles == 0;
{% endif %}
    return true;
  };
  int tiles_done = 0;  // pairs of a key tile and a value tile, over all work items

  if (thread < 128) {
    // The producer. Its first warp loads the keys and the queries, and its second the values.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    auto load_tile = [&](int slot, u32 tile, const TensorMap* map, int rows, int column, int row) {
      expect_bytes(full + 8 * slot, rows * D * 2);
#pragma unroll
      for (int panel = 0; panel < D / 64; panel++)
        fetch_panel(tile + panel * rows * 128, map, full + 8 * slot, column + 64 * panel, row);
    };
    if (warp == 0) {
      for (int round = 0; lane == 0 && take_work(round); round++) {
        for (int n = count - 1; n >= 0; n--, tiles_done++) {
          const int slot = tiles_done % STAGES * 2,
                    first = key_row(b, h / {{ geometry.group }}, begin + n * KEYS);
          await(empty + 8 * slot, tiles_done / STAGES + 1);
          load_tile(slot, ring + slot * TILE_BYTES, &keys_map, KEYS, first % KEY_STEP * D,
                    FIRST_KEY_ROW + first / KEY_STEP);
          if (n < count - 1) continue;
          await(empty + 8 * QUERY_SLOT, round + 1);
          load_tile(QUERY_SLOT, query_tile, &queries_map, 128, ({{ steps.first_query }} + h) * D,
                    FIRST_QUERY_ROW + b * SEQUENCE + first_query);
        }
      }
    } else if (warp == 1) {
      for (int round = 0; take_work(round); round++) {
        for (int start = begin + (count - 1) * KEYS; start >= begin; start -= KEYS, tiles_done++) {
          const int slot = tiles_done % STAGES * 2 + 1,
                    first = value_row(b, h / {{ geometry.group }}, start);
          await(empty + 8 * slot, tiles_done / STAGES + 1);
          if (start + KEYS <= length) {
            if (lane == 0)
              load_tile(slot, ring + slot * TILE_BYTES, &values_map, KEYS, first % VALUE_STEP * D,
                        FIRST_VALUE_ROW + first / VALUE_STEP);
          } else {  // rows past the end may hold NaN, which a weight of zero would not hide
#pragma unroll 4
            for (int i = lane; i < KEYS * D / 8; i += 32) {
              const int row = i / (D / 8),
                        piece = i % (D / 8);
              copy_piece(swizzled(ring + slot * TILE_BYTES, KEYS, row, piece),
                         values + size_t(first + min(row, length - 1 - start) * VALUE_STEP) * D + 8 * piece,
                         start + row < length);
            }
            asm volatile("cp.async.wait_all;" ::: "memory");
            publish_tiles();
            __syncwarp();
            if (lane == 0) signal(full + 8 * slot);
          }
          __syncwarp();
        }
      }
    }
  } else {
    // The two consumers.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int consumer = __shfl_sync(~0u, thread / 128 - 1, 0),
              column = lane % 4 * 2;
    auto take_turn = [&] { asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory"); };
    auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory"); };
    auto release = [&](int slot) { if (lane == 0) signal(empty + 8 * slot); };
    auto fast_exp2 = [](f32 x) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    };
    if (consumer == 1) pass_turn();
    for (int round = 0; take_work(round); round++) {
      // A warp owns 16 queries, at the positions from `earliest` to `latest`.
      const int warp_query = first_query + (warp - 4) * 16,
                earliest = min(past + warp_query, length - 1),
                latest = min(earliest + 15, length - 1);
      f32 sums[D / 8][4] = {},
          scores[KEYS / 8][4] = {},
          max_score[2] = {-1e30f, -1e30f},
          weight_sum[2] = {},
          factor[2] = {};
      u32 weights[KEYS / 16][4];
{% if counts_unbiased_keys %}
      const int first_biased = unbiased_keys(b);
{% endif %}

      auto multiply_keys = [&] {
        const int slot = tiles_done % STAGES * 2;
        await(full + 8 * slot, tiles_done / STAGES);
        take_turn();
        hold(scores, KEYS / 8),
        begin_products();
#pragma unroll
        for (int step = 0; step < D / 16; step++)
          add_scores(scores, along_channels(query_tile + consumer * 8192, 128, step),
                     along_channels(ring + slot * TILE_BYTES, KEYS, step), step > 0);
        end_products();
      };
      auto multiply_values = [&] {
        const int slot = (tiles_done - 1) % STAGES * 2 + 1;
        await(full + 8 * slot, (tiles_done - 1) / STAGES);
        hold(sums, D / 8),
        begin_products();
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
          add_values(sums, weights[step], along_rows(ring + slot * TILE_BYTES, KEYS, step), 1);
        end_products();
      };
      auto softmax = [&](int start) {
        hold(scores, KEYS / 8);
        release(tiles_done % STAGES * 2);
        if (start == begin) release(QUERY_SLOT);
{% if splits > 1 %}
        if (warp_query >= SEQUENCE) return;  // it would only slow the warp that shares its scheduler
{% endif %}
{% if softcap %}
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
          const f32 e = fast_exp2(scores[i / 4][i % 4] * {{ softcap.exp2_scale | f32 }});
          scores[i / 4][i % 4] = {{ softcap.limit | f32 }} - __fdividef({{ softcap.span | f32 }}, e + 1.0f);
        }
{% endif %}
{% if has_bias %}
  {% if bias_is_per_key %}
        bool biased = false;
    {% if counts_unbiased_keys %}
        if (min(start + KEYS, length) > first_biased)
    {% endif %}
#pragma unroll
        for (int t = lane; t < KEYS; t += 32) biased |= bias(b, h, 0, min(start + t, length - 1)) != 0.0f;
  {% else %}
        bool biased = true;
  {% endif %}
        if (__any_sync(~0u, biased))
#pragma unroll
          for (int i = 0; i < KEYS / 2; i++) {
            const int s = min(warp_query + lane / 4 + i % 4 / 2 * 8, SEQUENCE - 1),
                      t = min(start + i / 4 * 8 + column + i % 2, length - 1);
            scores[i / 4][i % 4] += bias(b, h, s, t) * {{ inverse_scale | f32 }};
          }
{% endif %}
        // Mask the tile, unless all of the warp's queries see all of it.
{% if geometry.causal %}
        if (start < {{ first_key(geometry, "latest") }} || start + KEYS - 1 > earliest)
{% else %}
        if (start < {{ first_key(geometry, "latest") }} || start + KEYS - 1 >= length)
{% endif %}
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const int position = min(earliest + lane / 4 + 8 * half, length - 1);
            const int low = {{ first_key(geometry, "position") }} - start - column,
{% if geometry.causal %}
                      high = position - start - column;
{% else %}
                      high = length - 1 - start - column;
{% endif %}
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
{% if has_window %}
              if (i / 2 * 8 + i % 2 < low || i / 2 * 8 + i % 2 > high)
{% else %}
              if (i / 2 * 8 + i % 2 > high)
{% endif %}
                scores[i / 2][2 * half + i % 2] = from_bits(0xff800000u);  // minus infinity
          }
#pragma unroll
        for (int half = 0; half < 2; half++) {
          f32 local_max[2] = {max_score[half], max_score[half]},
              local_sum[2] = {};
#pragma unroll
          for (int i = 0; i < KEYS / 4; i++) local_max[i % 2] = max(local_max[i % 2], scores[i / 2][2 * half + i % 2]);
          f32 new_max = max(local_max[0], local_max[1]);
          new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 1));
          new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 2));
          factor[half] = fast_exp2((max_score[half] - new_max) * EXP2_SCALE),
          max_score[half] = new_max;
#pragma unroll
          for (int i = 0; i < KEYS / 4; i++) {
            f32& x = scores[i / 2][2 * half + i % 2];
{% if has_bias %}
            // Under a huge bias, the scaled maximum would be too inexact to subtract.
            x = fast_exp2((x - new_max) * EXP2_SCALE),
{% else %}
            x = fast_exp2(fmaf(x, EXP2_SCALE, -new_max * EXP2_SCALE)),
{% endif %}
            local_sum[i % 2] += x;
          }
          weight_sum[half] = weight_sum[half] * factor[half] + (local_sum[0] + local_sum[1]);
        }
      };
      auto keep_weights = [&] {
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) as_left(weights[step], scores + 2 * step);
        tiles_done++;
      };

      // The pipeline: a tile's keys are multiplied together with the values of the tile before it.
      await(full + 8 * QUERY_SLOT, round);
      multiply_keys();
      pass_turn();
      {{ wait_for_wgmma(0) }}
      softmax(begin + (count - 1) * KEYS);
      keep_weights();
      for (int start = begin + (count - 2) * KEYS; start >= begin; start -= KEYS) {
        multiply_keys();
        multiply_values();
        pass_turn();
        {{ wait_for_wgmma(1) }}
        softmax(start);
        hold(scores, KEYS / 8);
        {{ wait_for_wgmma(0) }}
        hold(sums, D / 8);
        release((tiles_done - 1) % STAGES * 2 + 1);
#pragma unroll
        for (int i = 0; i < D / 2; i++) sums[i / 4][i % 4] *= factor[i % 4 / 2];
        keep_weights();
      }
      multiply_values();
      {{ wait_for_wgmma(0) }}
      hold(sums, D / 8);
      release((tiles_done - 1) % STAGES * 2 + 1);

      // Divide by the softmax denominator, and store.
#pragma unroll
      for (int half = 0; half < 2; half++) {
        f32 denominator = weight_sum[half],
            output_scale = 1.0f;
        denominator += __shfl_xor_sync(~0u, denominator, 1);
        denominator += __shfl_xor_sync(~0u, denominator, 2);
        const int s = warp_query + lane / 4 + 8 * half;
{% if splits > 1 %}
        if (s >= SEQUENCE) continue;
        float2* const row = (float2*)(partials + (((b * SEQUENCE + s) * HEADS + h) * SPLITS + split) * (D + 2));
        output_scale = is_idle ? 0.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < D / 8; i++)
          row[4 * i + lane % 4] = make_float2(sums[i][2 * half] * output_scale, sums[i][2 * half + 1] * output_scale);
        if (lane % 4 == 0)
          row[D / 2] = make_float2(max_score[half] * {{ geometry.scale | f32 }}, denominator * output_scale);
{% else %}
  {% if has_sink %}
        const f32 sink_logit = sink(h),
                  scaled_max = max_score[half] * {{ geometry.scale | f32 }},
                  local_max = max(scaled_max, sink_logit);
        output_scale = __expf(scaled_max - local_max),
        denominator = denominator * output_scale + __expf(sink_logit - local_max);
  {% endif %}
        output_scale = denominator > 0.0f ? output_scale / denominator : 0.0f;
        T* const row = out + ((size_t(b) * SEQUENCE + s) * HEADS + h) * D + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
        for (int i = 0; i < D / 8; i += 2) {  // neighbors trade, so that four threads write 32 contiguous bytes
          const u32 even = pack(sums[i][2 * half] * output_scale, sums[i][2 * half + 1] * output_scale),
                    odd = pack(sums[i + 1][2 * half] * output_scale, sums[i + 1][2 * half + 1] * output_scale);
          const u32 traded = __shfl_xor_sync(~0u, lane % 2 ? even : odd, 1);
          if (s < SEQUENCE) *(uint2*)(row + 8 * i) = lane % 2 ? make_uint2(traded, odd) : make_uint2(even, traded);
        }
{% endif %}
      }
    }
    if (consumer == 0) take_turn();
  }
