// Attention on tensor cores (compute capability 8.0 and up), with 16-bit operands and float32 sums.
// queries and out are [batch, sequence, heads, D]; keys and values are [batch, kv heads, capacity, D].
// A block owns 64 queries of one head, and a warp 16 of them. It walks the keys 64 at a time with a running softmax,
// copying the values while it multiplies the keys, and the next keys while it multiplies the values.
{% from "portable/macros.wgsl" import score, first_key, HIDDEN, FLOOR %}
  using T = {{ keys_type }};
  constexpr int D = {{ g.head_size }}, STEPS = (D + 15) / 16, ROW = STEPS * 16 + 8, HEADS = {{ g.heads }};
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
  const u32 query_tile = __cvta_generic_to_shared(tiles), key_tile = query_tile + 128 * ROW, value_tile = key_tile + 128 * ROW;
  const int h = group % HEADS, b = group / HEADS % BATCH, lane = thread % 32, warp = thread / 32;
  const int top = (GROUPS - 1 - group) / (HEADS * BATCH) * 64;  // the blocks with most keys start first
  const int length = total(b), past = length - fresh(b), kv = b * {{ g.kv_heads }} + h / {{ g.group }};
  const T* const key_rows = keys + size_t(kv) * KEY_CAPACITY * D;
  const T* const value_rows = values + size_t(kv) * VALUE_CAPACITY * D;

  // Rows from `end` on, and channels from D on, arrive as zeros.
  auto copy = [&](u32 tile, const T* rows, int stride, int start, int end) {
#pragma unroll
    for (int pass = 0; pass < STEPS; pass++) {
      const int i = pass * 128 + thread, row = i / (2 * STEPS), channel = i % (2 * STEPS) * 8;
      const bool real = start + row < end && channel < D;
      const T* const from = real ? rows + size_t(start + row) * stride + channel : rows;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(tile + 2 * (row * ROW + channel)), "l"(from), "r"(real ? 16 : 0) : "memory");
    }
  };
  auto arrive = [] {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  };
{% for name, suffix in (("fragments", ""), ("transposed", ".trans")) %}
  auto {{ name }} = [](u32* to, u32 tile, int row, int channel) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ suffix }}.shared.b16 { %0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(tile + 2 * (row * ROW + channel)) : "memory");
  };
{% endfor %}
  auto multiply = [](f32* sum, const u32* left, const u32* right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.{{ keys_type }}.{{ keys_type }}.f32 { %0, %1, %2, %3}, { %4, %5, %6, %7}, { %8, %9}, { %0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
  };
  auto pack = [](f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.{{ keys_type }}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  };

  // A thread holds rows lane / 4 and 8 more of its warp's 16, and two neighbouring columns of every 8.
  const int first_row = top + warp * 16 + lane / 4, column = lane % 4 * 2;
  const int earliest = min(past + top, length - 1), latest = min(past + top + 63, length - 1);
  const int begin = {{ first_key(g, "earliest") }}, end = {{ "latest + 1" if g.causal else "length" }};
  copy(query_tile, queries + (size_t(b) * SEQUENCE * HEADS + h) * D, HEADS * D, top, SEQUENCE);
  copy(key_tile, key_rows, D, begin, length);
  f32 sums[2 * STEPS][4] = {}, peak[2] = { {{ FLOOR }}, {{ FLOOR }} }, mass[2] = {};
  for (int start = begin; start < end; start += 64) {
    arrive();
    copy(value_tile, value_rows, D, start, length);
    f32 scores[8][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      u32 left[4], right[4];
      fragments(left, query_tile, warp * 16 + lane % 16, step * 16 + lane / 16 * 8);
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        fragments(right, key_tile, pair * 16 + lane / 16 * 8 + lane % 8, step * 16 + lane / 8 % 2 * 8);
        multiply(scores[2 * pair], left, right);
        multiply(scores[2 * pair + 1], left, right + 2);
      }
    }
    arrive();
    if (start + 64 < end) copy(key_tile, key_rows, D, start + 64, length);

    const bool all_seen = start >= {{ first_key(g, "latest") }} && start + 63 {{ "<= earliest" if g.causal else "< length" }};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int s = min(first_row + 8 * half, SEQUENCE - 1), position = min(past + s, length - 1);
#pragma unroll
      for (int i = 0; i < 16; i++) {
        f32& x = scores[i / 2][2 * half + i % 2];
        x = {{ score("x", g, has_bias, "b, h, s, min(start + i / 2 * 8 + column + i % 2, length - 1)") }};
      }
      if (!all_seen)
#pragma unroll
        for (int i = 0; i < 16; i++) {
          const int t = start + i / 2 * 8 + column + i % 2;
          if (t < {{ first_key(g, "position") }} || t {{ "> position" if g.causal else ">= length" }}) scores[i / 2][2 * half + i % 2] = {{ HIDDEN }};
        }
      f32 higher = peak[half];
#pragma unroll
      for (int i = 0; i < 16; i++) higher = max(higher, scores[i / 2][2 * half + i % 2]);
      higher = max(higher, __shfl_xor_sync(~0u, higher, 1));
      higher = max(higher, __shfl_xor_sync(~0u, higher, 2));
      const f32 factor = __expf(peak[half] - higher);
      peak[half] = higher, mass[half] *= factor;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        f32& x = scores[i / 2][2 * half + i % 2];
        x = __expf(x - higher), mass[half] += x;
      }
#pragma unroll
      for (int i = 0; i < 4 * STEPS; i++) sums[i / 2][2 * half + i % 2] *= factor;
    }

#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      const f32 *low = scores[2 * pair], *high = scores[2 * pair + 1];
      const u32 left[4] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]), pack(high[2], high[3])};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        u32 right[4];
        transposed(right, value_tile, pair * 16 + lane % 16, step * 16 + lane / 16 * 8);
        multiply(sums[2 * step], left, right);
        multiply(sums[2 * step + 1], left, right + 2);
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll
  for (int half = 0; half < 2; half++) {
    f32 weight = mass[half], factor = 1.0f;
    weight += __shfl_xor_sync(~0u, weight, 1);
    weight += __shfl_xor_sync(~0u, weight, 2);
{% if has_sink %}
    const f32 extra = sink(h), higher = max(peak[half], extra);
    factor = __expf(peak[half] - higher), weight = weight * factor + __expf(extra - higher);
{% endif %}
    factor = weight > 0.0f ? factor / weight : 0.0f;
    const int s = first_row + 8 * half;
    if (s >= SEQUENCE) continue;
    T* const row = out + ((size_t(b) * SEQUENCE + s) * HEADS + h) * D + column;
#pragma unroll
    for (int i = 0; i < D / 8; i++) *(u32*)(row + 8 * i) = pack(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
  }
