// A token's heads over its own list of rows, on tensor cores (compute capability 8.0 and up), with float32 sums.
// A block owns up to HEADS heads of one group, and every SPLITS-th tile of 64 rows, which it copies once for them all.
// A warp scores 16 rows of a tile, and then sums every fourth run of 16 channels over all 64. key and value give the
// address of 8 channels, or 0 for zeros. partials is [tokens, heads, SPLITS, D + 2], as merge_splits.wgsl reads it.
// With `checks`, the first blocks validate while the others attend to rows that they clamp, and compute the new token's
// queries, key and value themselves. The merge then drops the sums of an invalid call.
{% from "portable/macros.wgsl" import HIDDEN, FLOOR %}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
  constexpr int D = {{ g.head_size }}, STEPS = (D + 15) / 16, PITCH = STEPS * 16 + 8, OWN = (STEPS + 3) / 4, GROUP = {{ g.group }};
  constexpr int HEADS = {{ heads }}, TILES = HEADS / 16, HALVES = GROUP > 8 ? 2 : 1, TEAMS = (GROUP + HEADS - 1) / HEADS, SPLITS = {{ splits }};
  constexpr bool SAME = {{ "true" if same else "false" }};  // the values are the keys, so the two tiles take turns
  using T = {{ type }};
{{ tensor_cores(type) }}
  wait_for_inputs();
  if (group >= GROUPS) return;
  extern __shared__ __align__(16) unsigned char tiles[];
{% if checks %}
  if (group < BATCH) {
    int* const staged = (int*)tiles;
    u32* const seen = (u32*)staged + {{ turns * 128 }};
    int own[{{ turns }}];
#pragma unroll
    for (int turn = 0; turn < {{ turns }}; turn++) own[turn] = index(group, max(min(turn * 128 + thread, SELECTED - 1), 0));
#pragma unroll
    for (int turn = 0; turn < {{ turns }}; turn++) staged[turn * 128 + thread] = own[turn];
    auto index = [&](int, int slot) { return staged[slot]; };
{% include "portable/sparse_check.wgsl" %}

    return;
  }
{% endif %}
  // Neighbouring blocks read one key head, whose rows then stay in the L2 cache.
  const int block = group{{ " - BATCH" if checks else "" }}, split = block % SPLITS, team = block / SPLITS % TEAMS;
  const int b = block / (SPLITS * TEAMS) % BATCH, kv = block / (SPLITS * TEAMS) / BATCH;
  const int first_head = kv * GROUP + team * HEADS, heads = min(HEADS, GROUP - team * HEADS), column = lane % 4 * 2;
{% if checks %}
  const int old = cached(b) - 1, near = max(min(old + 1, {{ window }}), 0), count = near + max(min(chosen(b), SELECTED), 0);
  auto entry = [&](int, int slot) {
    const int picked = index(b, max(min(slot - {{ "near" if window else 0 }}, SELECTED - 1), 0)), t = slot < near ? old - slot : picked;
{% if window %}
    if (slot >= near) return AUXILIARY > 0 ? CAPACITY + 1 + max(min(picked, AUXILIARY - 1), 0) : -1;
{% endif %}
    return t >= old ? CAPACITY : min(t, CAPACITY);
  };
{% else %}
  const int count = total(b);
{% endif %}
  const u32 query_tile = __cvta_generic_to_shared(tiles);
  u32 key_tile = query_tile + 2 * HEADS * PITCH, value_tile = key_tile + 128 * PITCH;
  f32* const scores = (f32*)(tiles + 2 * (HEADS + 128) * PITCH);

  auto copy = [&](u32 to, integer from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from ? (const void*)from : (const void*){{ "partials" if checks else "prepared" }}), "r"(from ? 16 : 0) : "memory");
  };
  int rows[4], next_rows[4] = {};  // eight threads copy a row
  auto look_up = [&](int* found, int start) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int slot = start + 16 * i + thread / 8;
{% if checks %}
      const int row = entry(b, slot);  // whose load does not wait for the count
{% endif %}
      found[i] = slot < count ? {{ "row" if checks else "entry(b, slot)" }} : -1;
    }
  };
{% for name in ("key", "value") %}
  auto copy_{{ name }}s = [&](u32 tile, const int* listed) {
#pragma unroll
    for (int i = 0; i < 4 * OWN; i++) {
      const int piece = i / 4 * 8 + thread % 8, row = listed[i % 4];
      if (piece < 2 * STEPS{{ " && (row != CAPACITY || 8 * piece >= D)" if checks else "" }})
        copy(tile + 2 * ((i % 4 * 16 + thread / 8) * PITCH + 8 * piece), row >= 0 && 8 * piece < D ? {{ name }}(b, kv, row, piece) : 0);
    }
{% if checks %}
    const int newest = listed[0] == CAPACITY ? 0 : listed[1] == CAPACITY ? 1 : listed[2] == CAPACITY ? 2 : listed[3] == CAPACITY ? 3 : -1;
    if (newest < 0) return;
#pragma unroll 16
    for (int d = 0; d < D; d += 8)
      ((T*)(tiles + (tile - query_tile)))[(newest * 16 + thread / 8) * PITCH + d + thread % 8] = T(new_{{ name }}(b, kv, d + thread % 8));
{% endif %}
  };
{% endfor %}
  look_up(rows, split * 64);
{% if checks %}
  f32 channels[(GROUP * D + 127) / 128];
#pragma unroll
  for (int i = 0; i < GROUP * D; i += 128) channels[i / 128] = query(b, first_head + min((i + thread) / D, GROUP - 1), (i + thread) % D);
{% endif %}
  if (SPLITS > 1 && split * 64 >= count) return;
  copy_keys(key_tile, rows);
  if (!SAME) copy_values(value_tile, rows);
  for (int i = thread; i < HEADS * 2 * STEPS; i += 128) {
    const int head = i / (2 * STEPS), channel = i % (2 * STEPS) * 8;
{% if checks %}
    if (head >= GROUP || channel >= D) copy(query_tile + 2 * (head * PITCH + channel), 0);
  }
#pragma unroll
  for (int i = 0; i < GROUP * D; i += 128)
    if (i + thread < GROUP * D) ((T*)tiles)[(i + thread) / D * PITCH + (i + thread) % D] = T(channels[i / 128]);
{% else %}
    copy(query_tile + 2 * (head * PITCH + channel), head < heads && channel < D ? integer(prepared + (b * {{ g.heads }} + first_head + head) * D + channel) : 0);
  }
{% endif %}

  f32 sums[TILES][2 * OWN][4] = {}, peak[TILES][2], mass[TILES][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) peak[i / 2][i % 2] = {{ FLOOR }};
  for (int start = split * 64; start < count; start += 64 * SPLITS) {
    const bool more = start + 64 * SPLITS < count;
    if (more) look_up(next_rows, start + 64 * SPLITS);
    arrive();
    if (SAME && more) copy_keys(value_tile, next_rows);
    if (!SAME && start > split * 64) copy_values(value_tile, rows);
    f32 dots[TILES][2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      u32 left[4], right[4];
      load_right(right, key_tile, PITCH, warp * 16, step * 16);
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        load_left(left, query_tile, PITCH, tile * 16, step * 16);
        multiply(dots[tile], left, right);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * TILES; i++) {
      const int half = i % 4 / 2, t = warp * 16 + i / 4 % 2 * 8 + column + i % 2;
      if (half < HALVES) scores[(i / 8 * 16 + half * 8 + lane / 4) * 72 + t] = start + t < count ? dots[i / 8][i / 4 % 2][i % 4] * {{ g.scale | f32 }} : {{ HIDDEN }};
    }
    if (SAME) __syncthreads(); else arrive();
    if (!SAME && more) copy_keys(key_tile, next_rows);

#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      f32 weights[8][4] = {};
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        f32 higher = peak[tile][half];
#pragma unroll
        for (int i = 0; i < 8; i++) {
          const float2 pair = *(const float2*)(scores + (tile * 16 + half * 8 + lane / 4) * 72 + 8 * i + column);
          weights[i][2 * half] = pair.x, weights[i][2 * half + 1] = pair.y, higher = max(higher, max(pair.x, pair.y));
        }
        higher = max(higher, __shfl_xor_sync(~0u, higher, 1));
        higher = max(higher, __shfl_xor_sync(~0u, higher, 2));
        const f32 factor = __expf(peak[tile][half] - higher);
        peak[tile][half] = higher, mass[tile][half] *= factor;
#pragma unroll
        for (int i = 0; i < 16; i++) {
          f32& x = weights[i / 2][2 * half + i % 2];
          x = __expf(x - higher), mass[tile][half] += x;
        }
#pragma unroll
        for (int i = 0; i < 4 * OWN; i++) sums[tile][i / 2][2 * half + i % 2] *= factor;
      }
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        u32 left[4], right[4];
        as_left(left, weights + 2 * pair);
#pragma unroll
        for (int own = 0; own < OWN; own++)
          if (4 * own + warp < STEPS) {
            load_right_transposed(right, SAME ? key_tile : value_tile, PITCH, pair * 16, (4 * own + warp) * 16);
            multiply(sums[tile] + 2 * own, left, right);
          }
      }
    }
    if (SAME) {
      const u32 used = key_tile;
      key_tile = value_tile, value_tile = used;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) rows[i] = next_rows[i];
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll
  for (int row = 0; row < TILES * HALVES; row++) {
    const int tile = row / HALVES, half = row % HALVES, h = first_head + tile * 16 + half * 8 + lane / 4;
    f32 weight = mass[tile][half];
    weight += __shfl_xor_sync(~0u, weight, 1);
    weight += __shfl_xor_sync(~0u, weight, 2);
    if (h >= first_head + heads) continue;
{% if splits > 1 %}
    f32* const own = partials + ((b * {{ g.heads }} + h) * SPLITS + split) * (D + 2);
    if (warp == 0 && column == 0) own[D] = peak[tile][half], own[D + 1] = weight;
{% else %}
    f32 factor = 1.0f;
{% if has_sink %}
    const f32 extra = sink(h), higher = max(peak[tile][half], extra);
    factor = __expf(peak[tile][half] - higher), weight = weight * factor + __expf(extra - higher);
{% endif %}
    factor = weight > 0.0f ? factor / weight : 0.0f;
{% endif %}
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) {
      const int d = (i / 2 * 4 + warp) * 16 + i % 2 * 8 + column;
      const f32* const pair = sums[tile][i] + 2 * half;
{% if splits > 1 %}
      if (d < D) *(float2*)(own + d) = make_float2(pair[0], pair[1]);
{% else %}
      if (d < D) *(u32*)(out + (b * {{ g.heads }} + h) * D + d) = pack(pair[0] * factor, pair[1] * factor);
{% endif %}
    }
  }
