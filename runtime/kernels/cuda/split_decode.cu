// One new token a request: rotates it, appends it, and attends, in one launch and in float32.
// keys and values are [batch, kv heads, capacity, D]. A block owns every SPLITS-th tile
// of one key head and reads it once for HEADS query heads.
// partials is [batch, heads, SPLITS, D + 2]. The block that finishes last joins them, always in the same order.
{% from "portable/macros.wgsl" import first_key, FLOOR %}
{% import "cuda/decode_tensor_cores.cu" if tensor_cores else "cuda/decode_lanes.cu" as way %}
{% set most_heads = (g.group + head_tiles - 1) // head_tiles %}
  using T = {{ keys_type }};
  constexpr int D = {{ g.head_size }}, GROUP = {{ g.group }}, HEAD_TILES = {{ head_tiles }}, HEADS = {{ most_heads }};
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
  // A thread takes a channel of the key, the value and a few queries. All their loads start before any is used.
  constexpr int PIECES = (D + 31) / 32, PADDED = 32 * PIECES;
  const int new_channel = min(thread, D - 1);
  const auto key_of = key(b, kv, new_channel);
  const auto value_of = value(b, kv, new_channel);
  auto query_head = [&](int turn) { return min((turn * THREADS + thread) / PADDED, HEADS - 1); };
  auto query_channel = [&](int turn) { return (turn * THREADS + thread) % PADDED; };
{% set turns = range((most_heads * ((g.head_size + 31) // 32 * 32) + threads - 1) // threads) %}
{% macro at(turn) %}b, first_head + min(query_head({{ turn }}), heads - 1), min(query_channel({{ turn }}), D - 1){% endmacro %}
{% for turn in turns %}
  const auto query_of{{ turn }} = query({{ at(turn) }});
{% endfor %}
{% if sums %}
  __shared__ f32 parts[{{ turns | length + 1 }} * WARPS];
{% if "key" in sums %}
  const f32 key_part = over_warp(select(0.0f, key_term(b, kv, new_channel), thread < D));
{% endif %}
{% for turn in turns if "query" in sums %}
  const f32 part{{ turn }} = over_warp(select(0.0f, query_term({{ at(turn) }}), query_channel({{ turn }}) < D));
{% endfor %}
  if (thread % 32 == 0) {
    {{ "parts[thread / 32] = key_part;" if "key" in sums else "" }}
    {% for turn in turns if "query" in sums %}parts[{{ turn + 1 }} * WARPS + thread / 32] = part{{ turn }}; {% endfor %}

  }
  __syncthreads();
  auto summed = [&](int first) {
    f32 sum = 0.0f;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) sum += parts[first + piece];
    return sum;
  };
{% endif %}
{% for turn in turns %}
  if ({{ turn }} * THREADS + thread < HEADS * PADDED && query_channel({{ turn }}) < D)
    queries[query_head({{ turn }})][query_channel({{ turn }})] = query_of{{ turn }}({{ "summed(WARPS + query_head(%d) * PIECES)" % turn if "query" in sums else "" }});
{% endfor %}
  if (thread < D) {
    const T new_key = T(key_of({{ "summed(0)" if "key" in sums else "" }})), new_value = T(value_of());
    newest[0][thread] = new_key, newest[1][thread] = new_value;
{% if not g.shares_kv %}
    if (split == 0 && head_tile == 0 && stored < length) key_rows[stored * D + thread] = new_key, value_rows[stored * D + thread] = new_value;
{% endif %}
  }
  __syncthreads();

  __shared__ __align__(8) f32 warps[WARPS][HEADS][D + 2];
{{ way.attend(g, has_bias) }}
  __syncthreads();

  // From here a thread owns EACH channels of one head.
{% set each = range(2 if most_heads * g.head_size <= 2 * threads else 4) %}
  constexpr int EACH = {{ each | length }};
  const bool owns = EACH * thread < heads * D;
  const int own_head = min(EACH * thread / D, heads - 1), d = EACH * thread % D;
{% for i in each %}
  const auto end{{ i }} = put(b, 0, first_head + own_head, d + {{ i }});
{% endfor %}
  f32 greatest = {{ FLOOR }}, results[EACH] = {}, weight = 0.0f;
{# Adds the first `count` of `at_once` rows of sums, each with its greatest score and its weight. `row` is the address of row j. #}
{% macro join(at_once, count, row, load) %}
    float2 abouts[{{ at_once }}], pairs[{{ at_once }}][EACH / 2];
    f32 higher = greatest;
#pragma unroll
    for (int j = 0; j < {{ at_once }}; j++) {
      abouts[j] = {{ load }}((const float2*)({{ row }} + D)), higher = max(higher, abouts[j].x);
#pragma unroll
      for (int i = 0; i < EACH / 2; i++) pairs[j][i] = {{ load }}((const float2*)({{ row }} + d) + i);
    }
    const f32 faded = __expf(greatest - higher);
    weight *= faded, greatest = higher{% for i in each %}, results[{{ i }}] *= faded{% endfor %};
#pragma unroll
    for (int j = 0; j < {{ at_once }}; j++) {
      const f32 factor = j < {{ count }} ? __expf(abouts[j].x - greatest) : 0.0f;
      weight += factor * abouts[j].y;
#pragma unroll
      for (int i = 0; i < EACH / 2; i++) results[2 * i] += factor * pairs[j][i].x, results[2 * i + 1] += factor * pairs[j][i].y;
    }
{% endmacro %}
  if (owns) {
{{ join("WARPS", "WARPS", "warps[j][own_head]", "*") }}
  }

  if (used > 1) {
    f32* const rows = partials + (b * {{ g.heads }} + first_head + own_head) * SPLITS * (D + 2);
    if (owns) {
#pragma unroll
      for (int i = 0; i < EACH; i += 2) *(float2*)(rows + split * (D + 2) + d + i) = make_float2(results[i], results[i + 1]);
      if (d == 0) *(float2*)(rows + split * (D + 2) + D) = make_float2(greatest, weight);
    }
    __syncthreads();
    int ticket = 0;
    if (thread == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(tickets + team), "r"(used - 1) : "memory");
    if (!__syncthreads_or(thread == 0 && ticket == used - 1) || !owns) return;
    greatest = {{ FLOOR }}, weight = {% for i in each %}results[{{ i }}] = {% endfor %}0.0f;
    constexpr int AT_ONCE = SPLITS < 16 ? SPLITS : 16;
    for (int base = 0; base < used; base += AT_ONCE) {
{{ join("AT_ONCE", "used - base", "rows + min(base + j, used - 1) * (D + 2)", "__ldcg") }}
    }
  }
  if (!owns) return;
  f32 share = 1.0f;
{% if has_sink %}
  const f32 extra = sink(first_head + own_head), higher = max(greatest, extra);
  share = __expf(greatest - higher), weight = weight * share + __expf(extra - higher);
{% endif %}
  share = weight > 0.0f ? share / weight : 0.0f;
  {% for i in each %}end{{ i }}(results[{{ i }}] * share); {% endfor %}

