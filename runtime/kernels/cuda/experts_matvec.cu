// One token's x times the weights of its experts, which are laid out as [part, expert, column, K]. They are 16-bit, or
// levels of which each 16 bytes have one scale and zero point. Sums are float32. A block owns OWNED columns, and has a
// warp for each expert that `scores` pick. Each block finds those itself.
// The first matmul calls put(slot, column, result). The second has a row of x for each slot, and calls put(column, sum)
// with the weighted sum of the slots' results. It starts only once the first has seen the scores, so it picks the
// experts and requests its weights before the first has ended.
{% from "portable/macros.wgsl" import ordered_bits %}
  using T = {{ x_type }};
  constexpr int EXPERTS = {{ geometry.experts }},
                PICKS = {{ geometry.top_k }},
                SCORES = (EXPERTS + 31) / 32;  // of a lane
  constexpr int PARTS = {{ parts }},
                COLUMNS = {{ columns }},
                CHUNKS = {{ k }} / {{ chunk_size }},  // of 16 bytes
                OWNED = {{ block_columns }},
                LOADS = {{ loads }};
  constexpr bool MIXES = {{ mixes | lower }};
  const int lane = thread % 32,
            slot = thread / 32,
            first_column = group * OWNED,
            own_column = min(first_column + lane % OWNED, COLUMNS - 1);
{% if not mixes %}
  wait_for_inputs();
  let_next_kernel_start();
{% endif %}

  __shared__ int picks[PICKS];
  __shared__ f32 shares[PICKS];
  if (slot == 0) {
    // A 16-bit score leaves room for the expert's number in the low bits of its key, so the higher wins a tie.
    const auto score_bits = (const {{ "volatile " if mixes }}unsigned short*)scores;
    f32 values[SCORES];
    u32 keys[SCORES];
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
      T score;
      score.bits = score_bits[min(32 * i + lane, EXPERTS - 1)];
      values[i] = f32(score) == 0.0f ? 0.0f : f32(score);
      keys[i] = 32 * i + lane < EXPERTS ? {{ ordered_bits("values[i]") }} & ~1023u | 32 * i + lane : 0;
    }
    u32 own_key = 0;  // lane n keeps that of slot n
#pragma unroll
    for (int pick = 0; pick < PICKS; pick++) {
      u32 best = 0;
#pragma unroll
      for (int i = 0; i < SCORES; i++) best = max(best, keys[i]);
      asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(best));
#pragma unroll
      for (int i = 0; i < SCORES; i++) keys[i] = keys[i] == best ? 0 : keys[i];
      own_key = lane == pick ? best : own_key;
    }
    if (lane < PICKS) picks[lane] = own_key & 1023;
    if constexpr (MIXES) {
      const f32 value = from_bits((own_key >> 31 ? own_key & 0x7fffffffu : ~own_key) & ~1023u),
                top = __shfl_sync(~0u, value, 0),
                term = lane < PICKS ? expf(value - top) : 0.0f;
{% if geometry.normalizes %}
      const f32 total = over_warp(term);
{% else %}
      f32 total = 0.0f;
#pragma unroll
      for (int i = 0; i < SCORES; i++) total += 32 * i + lane < EXPERTS ? expf(values[i] - top) : 0.0f;
      total = over_warp(total);
{% endif %}
      if (lane < PICKS) shares[lane] = __fdividef(term, total);
    }
  }
  __syncthreads();
  const int expert = picks[slot];

  uint4 weights[LOADS][OWNED][PARTS] = {};
{% if geometry.bits %}
  constexpr int BITS = {{ geometry.bits }};
  f32 scales[LOADS][OWNED][PARTS], zero_points[LOADS][OWNED][PARTS];
{% endif %}
  auto load_weights = [&](int base) {
#pragma unroll
    for (int i = 0; i < LOADS * OWNED * PARTS; i++) {
      const int load = i / (OWNED * PARTS),
                owned = i / PARTS % OWNED,
                part = i % PARTS,
                chunk = base + load * 32 + lane,
                row = (part * EXPERTS + expert) * COLUMNS + min(first_column + owned, COLUMNS - 1);
      if (CHUNKS % (LOADS * 32) == 0 || chunk < CHUNKS)
        weights[load][owned][part] = streamed((const uint4*)weight + size_t(row) * CHUNKS + chunk);
    }
{% for part in range(parts) if geometry.bits %}
#pragma unroll
    for (int i = 0; i < LOADS * OWNED; i++) {
      const int column = min(first_column + i % OWNED, COLUMNS - 1),
                depth = min(base + i / OWNED * 32 + lane, CHUNKS - 1) * {{ chunk_size }};
      scales[i / OWNED][i % OWNED][{{ part }}] = scale{{ part }}(expert, column, depth),
      zero_points[i / OWNED][i % OWNED][{{ part }}] = zero_point{{ part }}(expert, column, depth);
    }
{% endfor %}
  };
  const auto finish_column = finish(expert, own_column);  // starts its loads
  load_weights(0);
{% if mixes %}
  wait_for_inputs();
  const auto put_column = put(own_column);
{% else %}
  const auto put_column = put(slot, own_column);
{% endif %}

  f32 sums[OWNED][PARTS] = {};
#pragma unroll 1
  for (int base = 0; base < CHUNKS; base += LOADS * 32) {
    if (base) load_weights(base);
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      const int chunk = base + load * 32 + lane;
      if (CHUNKS % (LOADS * 32) && chunk >= CHUNKS) continue;
{% if geometry.bits %}
      // A level is masked into the low bits of 2^23 where it lies in its half of a word, and x undoes that shift.
      constexpr int CHUNK_SIZE = 128 / BITS;
      f32 inputs[CHUNK_SIZE];
#pragma unroll
      for (int i = 0; i < CHUNK_SIZE / 8; i++)
        unpack<T>(((const uint4*)x)[((MIXES ? slot * CHUNKS : 0) + chunk) * (CHUNK_SIZE / 8) + i], inputs + 8 * i);
#pragma unroll
      for (int i = 0; i < OWNED * PARTS; i++) {
        const int owned = i / PARTS,
                  part = i % PARTS;
        const uint4 levels = weights[load][owned][part];
        const u32 words[4] = {levels.x, levels.y, levels.z, levels.w};
        f32 sum = 0.0f;
#pragma unroll
        for (int j = 0; j < CHUNK_SIZE; j++) {
          const int bit = j * BITS,
                    unit = 1 << bit % 16;
          u32 biased = words[bit / 32] >> (bit & 16);
          asm("lop3.b32 %0, %0, %1, 0x4b000000, 0xea;" : "+r"(biased) : "r"(((1 << BITS) - 1) * unit));
          sum += (from_bits(biased) - (0x1p23f + zero_points[load][owned][part] * unit)) * (inputs[j] * (1.0f / unit));
        }
        sums[owned][part] += sum * scales[load][owned][part];
      }
{% else %}
      f32 inputs[8], factors[8];
      unpack<T>(((const uint4*)x)[(MIXES ? slot * CHUNKS : 0) + chunk], inputs);
#pragma unroll
      for (int i = 0; i < OWNED * PARTS; i++) {
        unpack<T>(weights[load][i / PARTS][i % PARTS], factors);
#pragma unroll
        for (int j = 0; j < 8; j++) sums[i / PARTS][i % PARTS] += inputs[j] * factors[j];
      }
{% endif %}
    }
  }

  // Lane n takes the sums of the block's column n.
  f32 totals[PARTS] = {};
#pragma unroll
  for (int i = 0; i < OWNED * PARTS; i++) {
    const f32 sum = over_warp(sums[i / PARTS][i % PARTS]);
    if (lane == i / PARTS) totals[i % PARTS] = sum;
  }
  const f32 result = finish_column(totals[0]{% if parts > 1 %}, totals[1]{% endif %});
  const bool has_column = lane < OWNED && first_column + lane < COLUMNS;
{% if mixes %}
  __shared__ f32 results[PICKS][OWNED];
  if (has_column) results[slot][lane] = shares[slot] * result;
  __syncthreads();
  if (slot == 0 && has_column) {
    f32 mixed = 0.0f;
#pragma unroll
    for (int pick = 0; pick < PICKS; pick++) mixed += results[pick][lane];
    put_column(mixed);
  }
{% else %}
  if (has_column) put_column(result);
{% endif %}
