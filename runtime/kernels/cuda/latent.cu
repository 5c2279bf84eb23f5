{# What the two tensor-core kernels of latent attention share. It is included after `take_work`, and after
   `place(tile, row, piece)`, which says where 8 channels lie in shared memory. A tile has KEYS rows, which COPIERS
   threads copy, eight to a row. A thread holds the sums of two queries: `own_query`, and the one 8 after it. #}
{% from "portable/macros.wgsl" import score, HIDDEN, FLOOR %}
{% from "portable/latent_macros.wgsl" import token_of, head_of, exists, output_row, output_scale %}
  constexpr int PASSES = KEYS * 8 / COPIERS,  // the rows of a tile in which a thread has a part
                RUNS = {{ runs | length }};
  struct Sources { integer at[PASSES][RUNS]; };
  auto copied_row = [&](int pass) { return pass * (COPIERS / 8) + thread / 8; };
  // Starts copying the thread's pieces of a run. The instruction needs a valid address even where it copies nothing.
  auto copy_run = [&](u32 tile, int pass, int first_piece, int pieces, integer source) {
    const u32 to = place(tile, thread / 8, first_piece + thread % 8) + place(0, pass * (COPIERS / 8), 0);
    const integer from = (source ? source : integer({{ result_array }})) + thread % 8 * 16;
#pragma unroll
    for (int piece = 0; piece < pieces; piece += 8)
      if (piece + 8 <= pieces || piece + thread % 8 < pieces)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(to + place(0, 0, piece)), "l"(from + 16 * piece), "r"(source ? 16 : 0) : "memory");
  };
  auto copy_queries = [&](u32 tile) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int query = copied_row(pass),
                s = {{ token_of(tiling, "query") }},
                h = {{ head_of(geometry, tiling, "query") }};
      const bool is_real = {{ exists(geometry, tiling, "query") }};
{% for run in query_runs %}
      copy_run(tile, pass, {{ run.start // 8 }}, {{ run.width // 8 }}, is_real ? query{{ loop.index0 }}(b, s, h) : 0);
{% endfor %}
    }
  };
  // Rows past the end arrive as zeros, since a weight of zero would not hide a NaN.
  auto find_rows = [&](int start) {
    Sources found;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int slot = start + copied_row(pass),
{% if listed %}
                t = entry(b, min(slot, end - 1));
{% else %}
                t = min(slot, end - 1);
{% endif %}
{% for run in runs %}
      found.at[pass][{{ loop.index0 }}] = select(integer(0), row{{ loop.index0 }}(b, t), slot < end);
{% endfor %}
    }
    return found;
  };
  auto copy_rows = [&](u32 tile, const Sources& sources) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
{% for run in runs %}
      copy_run(tile, pass, {{ run.start // 8 }}, {{ run.width // 8 }}, sources.at[pass][{{ loop.index0 }}]);
{% endfor %}
    }
  };

  const int column = lane % 4 * 2;
  int own_token[2], own_head[2], low[2], high[2];
#pragma unroll
  for (int half = 0; half < 2; half++)
    own_token[half] = {{ token_of(tiling, "own_query + 8 * half") }},
    own_head[half] = {{ head_of(geometry, tiling, "own_query + 8 * half") }},
    low[half] = first_key(b, own_token[half]),
    high[half] = end_key(b, own_token[half]);
  f32 max_score[2] = { {{ FLOOR }}, {{ FLOOR }} },
      weight_sum[2] = {},  // of this thread's keys
      factor[2];           // by which the sums so far shrink

  // Turns the dot products of a tile into weights, by the online softmax.
  auto softmax = [&](f32 (*scores)[4], int start) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        f32& x = scores[i / 2][2 * half + i % 2];
        x = {{ score("x", geometry, has_bias,
                     "b, own_head[half], own_token[half], min(start + i / 2 * 8 + column + i % 2, end - 1)") }};
      }
      if (start < low[half] || start + KEYS > high[half])
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
          const int t = start + i / 2 * 8 + column + i % 2;
          if (t < low[half] || t >= high[half]) scores[i / 2][2 * half + i % 2] = {{ HIDDEN }};
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      f32 new_max = max_score[half];
#pragma unroll
      for (int i = 0; i < KEYS / 8; i++) new_max = max(new_max, max(scores[i][2 * half], scores[i][2 * half + 1]));
      new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 1));
      new_max = max(new_max, __shfl_xor_sync(~0u, new_max, 2));
      auto weight_of = [&](f32 x) {
        x = (x - new_max) * 1.44269504f;
        asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
        return x;
      };
      factor[half] = weight_of(max_score[half]),
      max_score[half] = new_max,
      weight_sum[half] *= factor[half];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        f32& x = scores[i / 2][2 * half + i % 2];
        x = weight_of(x),
        weight_sum[half] += x;
      }
    }
  };
  auto rescale = [&](f32 (*sums)[4], int count) {
#pragma unroll
    for (int i = 0; i < 4 * count; i++) sums[i / 4][i % 4] *= factor[i % 4 / 2];
  };

  // Where the thread's two queries have their results, or null for one that does not exist.
  struct Results { decltype({{ result_array }}) at[2]; };
  auto find_results = [&] {
    Results found;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int query = own_query + 8 * half;
      const integer row = {{ output_row(geometry, tiling, "query") }};
{% if is_split %}
      found.at[half] = partials + (row * {{ splits }} + split) * {{ partial_size }};
{% else %}
      found.at[half] = out + row * {{ geometry.head_size }};
{% endif %}
      if (!{{ exists(geometry, tiling, "query") }}) found.at[half] = nullptr;
    }
    return found;
  };
  // Sets `factor` to what the sums are multiplied by before they are stored.
  auto finish_softmax = [&](const Results& results, bool stores_totals) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const f32 total = over_warp(weight_sum[half], 4);
{% if is_split %}
      if (stores_totals && column == 0 && results.at[half])
        *(float2*)(results.at[half] + {{ value_size }}) = make_float2(max_score[half], total);
      factor[half] = 1.0f;
{% else %}
{{ output_scale(has_sink, "max_score[half]", "total", "own_head[half]") }}
      factor[half] = scale;
{% endif %}
    }
  };
  // Stores the 16 channels from `channel` on.
  auto store = [&](const Results& results, const f32 (*sums)[4], int channel) {
    if (channel >= {{ value_size }}) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const f32 *const first = sums[0] + 2 * half,
                *const second = sums[1] + 2 * half;
      auto* const row = results.at[half];
{% if is_split %}
      if (row)
        *(float2*)(row + column + channel) = make_float2(first[0], first[1]),
        *(float2*)(row + column + channel + 8) = make_float2(second[0], second[1]);
{% else %}
      // Neighbors trade, so that four threads write 32 contiguous bytes.
      const u32 even = pack(first[0] * factor[half], first[1] * factor[half]),
                odd = pack(second[0] * factor[half], second[1] * factor[half]),
                traded = __shfl_xor_sync(~0u, lane % 2 ? even : odd, 1);
      const uint2 four = make_uint2(lane % 2 ? traded : even, lane % 2 ? odd : traded);
      if (row) *(uint2*)(row + (lane % 2 * 8 + lane % 4 / 2 * 4) + channel) = four;
{% endif %}
    }
  };
