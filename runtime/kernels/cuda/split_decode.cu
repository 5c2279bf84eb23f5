// One new token a request: rotates it, appends it, and attends, in one launch and in float32.
// keys and values are [batch, kv heads, capacity, D]. A block owns every SPLITS-th tile
// of one key head and reads it once for HEADS query heads.
// partials is [batch, heads, SPLITS, D + 2]. The block that finishes last joins them, always in the same order.
{% from "portable/macros.wgsl" import first_key, head_sums, summed, FLOOR %}
{% import "cuda/decode_tensor_cores.cu" if tensor_cores else "cuda/decode_lanes.cu" as way %}
  using T = {{ keys_type }};
  constexpr int D = {{ g.head_size }}, GROUP = {{ g.group }}, HEAD_TILES = {{ head_tiles }}, HEADS = (GROUP + HEAD_TILES - 1) / HEAD_TILES;
  constexpr int THREADS = {{ threads }}, WARPS = THREADS / 32, TILE = {{ tile }}, SPLITS = {{ splits }};
  if (group >= GROUPS) return;
  const int split = group % SPLITS, team = group / SPLITS, head_tile = team % HEAD_TILES;
  const int kv = team / HEAD_TILES % {{ g.kv_heads }}, b = team / (HEAD_TILES * {{ g.kv_heads }});
  const int first_head = kv * GROUP + head_tile * HEADS, heads = min(HEADS, GROUP - head_tile * HEADS);
  auto* const key_rows = keys + size_t(b * {{ g.kv_heads }} + kv) * KEY_CAPACITY * D;
  auto* const value_rows = values + size_t(b * {{ g.kv_heads }} + kv) * VALUE_CAPACITY * D;
{% if not early %}
  wait_for_inputs();
{% endif %}
  const int length = total(b), stored = length - fresh(b), low = {{ first_key(g, "length - 1") }};
  const int used = max(min((length - low + TILE - 1) / TILE, SPLITS), 1);
  if (split >= used) return;

{{ way.requests(keys_type) }}
  request(low + split * TILE);
{% if early %}
  wait_for_inputs();
{% endif %}

  __shared__ __align__(16) f32 queries[HEADS][D];
  __shared__ __align__(16) T newest[2][D];
  __shared__ f32 parts[32 * (HEADS + 1)];
{{ head_sums(sums, "parts", threads, g.head_size, (g.group + head_tiles - 1) // head_tiles, ("query", "b, first_head + min(head, heads - 1)"), ("key", "b, kv")) }}
  for (int i = thread; i < (HEADS + 1) * D; i += THREADS) {
    const int head = i / D, d = i % D;
    if (head < HEADS) {
      queries[head][d] = query(b, first_head + min(head, heads - 1), d{{ summed(sums, "query", "parts", "head") }});
    } else {
      const T new_key = T(key(b, kv, d{{ summed(sums, "key", "parts", "HEADS") }})), new_value = T(value(b, kv, d));
      newest[0][d] = new_key, newest[1][d] = new_value;
{% if not g.borrows %}
      if (split == 0 && head_tile == 0 && stored < length) key_rows[stored * D + d] = new_key, value_rows[stored * D + d] = new_value;
{% endif %}
    }
  }
  __syncthreads();

  __shared__ f32 warps[WARPS][HEADS][D + 2];
{{ way.attend(g, has_bias) }}
  __syncthreads();

  auto finish = [&](int head, int d, f32 sum, f32 greatest, f32 weight) {
{% if has_sink %}
    const f32 extra = sink(first_head + head), higher = max(greatest, extra), factor = __expf(greatest - higher);
    sum *= factor, weight = weight * factor + __expf(extra - higher);
{% endif %}
    put(b, 0, first_head + head, d, weight > 0.0f ? sum / weight : 0.0f);
  };
  f32* const own = partials + (b * {{ g.heads }} + first_head) * SPLITS * (D + 2);
  for (int i = thread; i < heads * D; i += THREADS) {
    const int head = i / D, d = i % D;
    f32 greatest = {{ FLOOR }}, sum = 0.0f, weight = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) greatest = max(greatest, warps[warp][head][D]);
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      const f32 factor = __expf(warps[warp][head][D] - greatest);
      sum += factor * warps[warp][head][d], weight += factor * warps[warp][head][D + 1];
    }
    if (used == 1) {
      finish(head, d, sum, greatest, weight);
    } else {
      f32* const row = own + (head * SPLITS + split) * (D + 2);
      row[d] = sum;
      if (d == 0) row[D] = greatest, row[D + 1] = weight;
    }
  }
  if (used == 1) return;

  __syncthreads();
  int ticket = 0;
  if (thread == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(tickets + team), "r"(used - 1) : "memory");
  if (!__syncthreads_or(thread == 0 && ticket == used - 1)) return;
  for (int i = 2 * thread; i < heads * D; i += 2 * THREADS) {
    const int head = i / D, d = i % D;
    constexpr int AT_ONCE = SPLITS < 16 ? SPLITS : 16;
    f32 greatest = {{ FLOOR }}, sums[2] = {}, weight = 0.0f;
    for (int base = 0; base < used; base += AT_ONCE) {
      f32 higher = greatest;
      float2 part[AT_ONCE], about[AT_ONCE];
#pragma unroll
      for (int j = 0; j < AT_ONCE; j++) {
        const f32* const row = own + (head * SPLITS + min(base + j, used - 1)) * (D + 2);
        part[j] = __ldcg((const float2*)(row + d)), about[j] = __ldcg((const float2*)(row + D));
      }
#pragma unroll
      for (int j = 0; j < AT_ONCE; j++) higher = max(higher, about[j].x);
      const f32 faded = __expf(greatest - higher);
      sums[0] *= faded, sums[1] *= faded, weight *= faded, greatest = higher;
#pragma unroll
      for (int j = 0; j < AT_ONCE; j++) {
        const f32 factor = base + j < used ? __expf(about[j].x - greatest) : 0.0f;
        sums[0] += factor * part[j].x, sums[1] += factor * part[j].y, weight += factor * about[j].y;
      }
    }
    finish(head, d, sums[0], greatest, weight), finish(head, d + 1, sums[1], greatest, weight);
  }
