// Attention on compute capability 9.0, with 16-bit operands and float32 sums. Layouts are those of flash_prefill.cu.
// A block stays on its multiprocessor, and takes pieces of work of 128 queries of one head, the longest first. One
// warpgroup has the copy engine fill a ring of tiles. Two own 64 queries each and take turns on the tensor cores, and
// each computes a tile's softmax while the previous tile's values are summed. Scores stay unscaled until the exponent.
{% from "portable/macros.wgsl" import first_key %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper, product, await_products %}
  using T = {{ keys_type }};
  constexpr int D = {{ g.head_size }}, HEADS = {{ g.heads }}, KEYS = {{ tile_keys }}, STAGES = {{ stages }}, TILE = KEYS * D * 2;
  constexpr f32 TO_EXPONENT = {{ (g.scale * 1.4426950408889634) | f32 }};
{{ tensor_cores(keys_type) }}
{{ hopper() }}
{{ product("add_scores", keys_type, tile_keys, false, false) }}
{{ product("add_values", keys_type, g.head_size, true, true) }}
  if (group >= GROUPS) { wait_for_inputs(); return; }
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 query_tile = (__cvta_generic_to_shared(tiles) + 1023) & ~1023u, ring = query_tile + 256 * D;
  // Slot 2 * stage holds keys, the next one values, and slot 2 * STAGES the queries. Each is full and empty in turn.
  const u32 full = ring + 2 * STAGES * TILE, empty = full + 8 * (2 * STAGES + 1);
  constexpr int QUERIES = 2 * STAGES;
  if (thread <= QUERIES) start_barrier(full + 8 * thread, 1), start_barrier(empty + 8 * thread, 8), publish_tiles();
  __syncthreads();
  wait_for_inputs();
  auto signal = [](u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory"); };

  const int pieces = (SEQUENCE + 127) / 128 * BATCH * HEADS;
  int h, b, top, length, past, begin, count;
  auto take = [&](int round) {  // blocks take their pieces back and forth, which evens out their loads
    const int piece = round * GROUPS + (round % 2 ? GROUPS - 1 - group : group);
    if (piece >= pieces) return false;
    h = piece % HEADS, b = piece / HEADS % BATCH, top = (pieces - 1 - piece) / (HEADS * BATCH) * 128;
    length = total(b), past = length - fresh(b), begin = {{ first_key(g, "min(past + top, length - 1)") }};
    count = max(({{ "min(past + top + 128, length)" if g.causal else "length" }} - begin + KEYS - 1) / KEYS, 1);
    return true;
  };
  int used = 0;  // pairs of tiles so far

  if (thread < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    auto request = [&](int slot, u32 tile, const TensorMap* map, int rows, int column, int row) {
      expect_bytes(full + 8 * slot, rows * D * 2);
#pragma unroll
      for (int panel = 0; panel < D / 64; panel++) fetch_panel(tile + panel * rows * 128, map, full + 8 * slot, column + 64 * panel, row);
    };
    if (warp == 0) {
      for (int round = 0; lane == 0 && take(round); round++) {
        const int first = (b * {{ g.kv_heads }} + h / {{ g.group }}) * KEY_CAPACITY + begin;
        for (int n = count - 1; n >= 0; n--, used++) {
          const int slot = used % STAGES * 2;
          await(empty + 8 * slot, used / STAGES + 1);
          request(slot, ring + slot * TILE, &keys_map, KEYS, 0, first + n * KEYS);
          if (n < count - 1) continue;
          await(empty + 8 * QUERIES, round + 1);
          request(QUERIES, query_tile, &queries_map, 128, h * D, b * SEQUENCE + top);
        }
      }
    } else if (warp == 1) {
      for (int round = 0; take(round); round++) {
        const int first = (b * {{ g.kv_heads }} + h / {{ g.group }}) * VALUE_CAPACITY;
        for (int start = begin + (count - 1) * KEYS; start >= begin; start -= KEYS, used++) {
          const int slot = used % STAGES * 2 + 1;
          await(empty + 8 * slot, used / STAGES + 1);
          if (start + KEYS <= length) {
            if (lane == 0) request(slot, ring + slot * TILE, &values_map, KEYS, 0, first + start);
          } else {  // rows past the end may hold NaN, which a weight of zero would not hide
#pragma unroll 4
            for (int i = lane; i < KEYS * D / 8; i += 32) {
              const int row = i / (D / 8), piece = i % (D / 8);
              copy_piece(swizzled(ring + slot * TILE, KEYS, row, piece), values + size_t(first + min(start + row, length - 1)) * D + 8 * piece, start + row < length);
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
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int team = __shfl_sync(~0u, thread / 128 - 1, 0), column = lane % 4 * 2;
    auto take_turn = [&] { asm volatile("bar.sync %0, 256;" :: "r"(1 + team) : "memory"); };
    auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" :: "r"(2 - team) : "memory"); };
    auto release = [&](int slot) { if (lane == 0) signal(empty + 8 * slot); };
    auto power_of_two = [](f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; };
    if (team == 1) pass_turn();
    for (int round = 0; take(round); round++) {
      const int own_top = top + (warp - 4) * 16, earliest = min(past + own_top, length - 1), latest = min(earliest + 15, length - 1);
      f32 sums[D / 8][4] = {}, scores[KEYS / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, mass[2] = {}, factor[2];
      u32 weights[KEYS / 16][4];

      auto multiply_keys = [&] {
        const int slot = used % STAGES * 2;
        await(full + 8 * slot, used / STAGES);
        take_turn();
        hold(scores, KEYS / 8), begin_products();
#pragma unroll
        for (int step = 0; step < D / 16; step++)
          add_scores(scores, along_channels(query_tile + team * 8192, 128, step), along_channels(ring + slot * TILE, KEYS, step), step > 0);
        end_products();
      };
      auto multiply_values = [&] {
        const int slot = (used - 1) % STAGES * 2 + 1;
        await(full + 8 * slot, (used - 1) / STAGES);
        hold(sums, D / 8), begin_products();
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) add_values(sums, weights[step], along_rows(ring + slot * TILE, KEYS, step), 1);
        end_products();
      };
      auto softmax = [&](int start) {
        hold(scores, KEYS / 8);
        release(used % STAGES * 2);
        if (start == begin) release(QUERIES);
{% if g.softcap %}
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
          const f32 e = power_of_two(scores[i / 4][i % 4] * {{ (2 * 1.4426950408889634 * g.scale / g.softcap) | f32 }});
          scores[i / 4][i % 4] = {{ (g.softcap / g.scale) | f32 }} - __fdividef({{ (2 * g.softcap / g.scale) | f32 }}, e + 1.0f);
        }
{% endif %}
{% if has_bias %}
        bool biased = {{ "false" if by_key else "true" }};
{% if by_key %}
#pragma unroll
        for (int t = lane; t < KEYS; t += 32) biased |= bias(b, h, 0, min(start + t, length - 1)) != 0.0f;
{% endif %}
        if (__any_sync(~0u, biased))
#pragma unroll
          for (int i = 0; i < KEYS / 2; i++) {
            const int s = min(own_top + lane / 4 + i % 4 / 2 * 8, SEQUENCE - 1), t = min(start + i / 4 * 8 + column + i % 2, length - 1);
            scores[i / 4][i % 4] += bias(b, h, s, t) * {{ (1 / g.scale) | f32 }};
          }
{% endif %}
        if (start < {{ first_key(g, "latest") }} || start + KEYS - 1 {{ "> earliest" if g.causal else ">= length" }})
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const int position = min(earliest + lane / 4 + 8 * half, length - 1);
            const int low = {{ first_key(g, "position") }} - start - column, high = {{ "position" if g.causal else "length - 1" }} - start - column;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
              if ({{ "i / 2 * 8 + i % 2 < low || " if g.window is not none else "" }}i / 2 * 8 + i % 2 > high) scores[i / 2][2 * half + i % 2] = from_bits(0xff800000u);
          }
#pragma unroll
        for (int half = 0; half < 2; half++) {
          f32 higher[2] = {peak[half], peak[half]}, added[2] = {};
#pragma unroll
          for (int i = 0; i < KEYS / 4; i++) higher[i % 2] = max(higher[i % 2], scores[i / 2][2 * half + i % 2]);
          f32 highest = max(higher[0], higher[1]);
          highest = max(highest, __shfl_xor_sync(~0u, highest, 1));
          highest = max(highest, __shfl_xor_sync(~0u, highest, 2));
          factor[half] = power_of_two((peak[half] - highest) * TO_EXPONENT), peak[half] = highest;
#pragma unroll
          for (int i = 0; i < KEYS / 4; i++) {
            f32& x = scores[i / 2][2 * half + i % 2];
            // Under a huge bias, the product of the maximum would be too inexact to subtract.
            x = power_of_two({{ "(x - highest) * TO_EXPONENT" if has_bias else "fmaf(x, TO_EXPONENT, -highest * TO_EXPONENT)" }}), added[i % 2] += x;
          }
          mass[half] = mass[half] * factor[half] + (added[0] + added[1]);
        }
      };
      auto keep_weights = [&] {
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) as_left(weights[step], scores + 2 * step);
        used++;
      };

      await(full + 8 * QUERIES, round);
      multiply_keys();
      pass_turn();
      {{ await_products(0) }}
      softmax(begin + (count - 1) * KEYS);
      keep_weights();
      for (int start = begin + (count - 2) * KEYS; start >= begin; start -= KEYS) {
        multiply_keys();
        multiply_values();
        pass_turn();
        {{ await_products(1) }}
        softmax(start);
        hold(scores, KEYS / 8);
        {{ await_products(0) }}
        hold(sums, D / 8);
        release((used - 1) % STAGES * 2 + 1);
#pragma unroll
        for (int i = 0; i < D / 2; i++) sums[i / 4][i % 4] *= factor[i % 4 / 2];
        keep_weights();
      }
      multiply_values();
      {{ await_products(0) }}
      hold(sums, D / 8);
      release((used - 1) % STAGES * 2 + 1);

#pragma unroll
      for (int half = 0; half < 2; half++) {
        f32 weight = mass[half], share = 1.0f;
        weight += __shfl_xor_sync(~0u, weight, 1);
        weight += __shfl_xor_sync(~0u, weight, 2);
{% if has_sink %}
        const f32 extra = sink(h), greatest = peak[half] * {{ g.scale | f32 }}, higher = max(greatest, extra);
        share = __expf(greatest - higher), weight = weight * share + __expf(extra - higher);
{% endif %}
        share = weight > 0.0f ? share / weight : 0.0f;
        const int s = own_top + lane / 4 + 8 * half;
        T* const row = out + ((size_t(b) * SEQUENCE + s) * HEADS + h) * D + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
        for (int i = 0; i < D / 8; i += 2) {  // neighbours trade, so that four threads write 32 bytes in a row
          const u32 even = pack(sums[i][2 * half] * share, sums[i][2 * half + 1] * share), odd = pack(sums[i + 1][2 * half] * share, sums[i + 1][2 * half + 1] * share);
          const u32 traded = __shfl_xor_sync(~0u, lane % 2 ? even : odd, 1);
          if (s < SEQUENCE) *(uint2*)(row + 8 * i) = lane % 2 ? make_uint2(traded, odd) : make_uint2(even, traded);
        }
      }
    }
    if (team == 0) take_turn();
  }
