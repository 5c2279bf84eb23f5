// One token of the delta rule, in float32. The state is [request, head, value channel, key channel]. A block owns a
// head, and holds its state in registers: eight threads share each of ROWS value channels. With an epsilon, the head's
// results go through `normed` and an RMS norm before `put`.
  constexpr int DK = {{ g.key_size }}, DV = {{ g.value_size }}, THREADS = {{ threads }}, LOADS = (DK + 31) / 32, PADDED = 32 * LOADS;
  constexpr int TEAMS = THREADS / 8, ROWS = (DV + TEAMS - 1) / TEAMS;
  __shared__ __align__(16) f32 heads[3][PADDED];  // the query, the key and the decays
  __shared__ f32 values[DV], strength, parts[2][LOADS];
  if (group >= GROUPS) { wait_for_inputs(); return; }
  const int n = group / {{ g.heads }}, h = group % {{ g.heads }}, lane = thread % 8;
  auto column = [&](int row) { return row * TEAMS + thread / 8; };
  auto place = [&](int row, int load) { return column(row) < DV && 8 * load + lane < DK / 4 ? (group * DV + column(row)) * (DK / 4) + 8 * load + lane : -1; };
{% if not early %}
  wait_for_inputs();
{% endif %}
  vec4f state[ROWS][LOADS] = {};
{% if has_state %}
#pragma unroll
  for (int i = 0; i < ROWS * LOADS; i++)
    if (place(i / LOADS, i % LOADS) >= 0) state[i / LOADS][i % LOADS] = __ldcg((const vec4f*){{ "present" if aliased else "past" }} + place(i / LOADS, i % LOADS));
{% endif %}
{% if early %}
  wait_for_inputs();
{% endif %}
  const int result = lane * TEAMS + thread / 8;  // the channel that this thread writes, if lane < ROWS
  const auto end = put(n, h, min(result, DV - 1));

  // The first warps take the query and the key, and the last the values and the gates, so that all wait for memory together.
  const int which = thread / PADDED, d = min(thread % PADDED, DK - 1);
  const bool real = thread % PADDED < DK;
{% for name in sums %}
  if (which == {{ (name == "key") | int }}) {
    const f32 part = over_warp(real ? {{ name }}_term(n, h / {{ g.group }}, d) : 0.0f);
    if (thread % 32 == 0) parts[which][thread % PADDED / 32] = part;
  }
{% endfor %}
  for (int i = THREADS - 1 - thread; i < DV + PADDED; i += THREADS) {
    if (i < DV) {
      values[i] = value(n, h, i);
    } else {
      const f32 gate = {{ "beta(n, h, 0)" if g.delta else "1.0f" }};
      heads[2][i - DV] = {{ "exp(decay(n, h, %s))" % ("min(i - DV, DK - 1)" if g.per_key else 0) if g.gated else "1.0f" }};
      if (i == DV) strength = gate;
    }
  }
{% if sums %}
  __syncthreads();
{% endif %}
{% for name in ("query", "key") %}{% set slot = loop.index0 %}
  if (which == {{ slot }})
    heads[which][thread % PADDED] = real ? {{ name }}(n, h / {{ g.group }}, d{% for i in range((g.key_size + 31) // 32) if name in sums %}{{ " + " if i else ", " }}parts[{{ slot }}][{{ i }}]{% endfor %}) : 0.0f;
{% endfor %}
  __syncthreads();

  vec4f keys[LOADS];
  f32 read[ROWS] = {}, recalled[ROWS] = {}, overlap = 0.0f, query_size = 0.0f, key_size = 0.0f;
#pragma unroll
  for (int load = 0; load < LOADS; load++) {
    const vec4f q = quad(heads[0], 8 * load + lane), k = keys[load] = quad(heads[1], 8 * load + lane);
    const auto fade = {{ "quad(heads[2], 8 * load + lane)" if g.per_key else "heads[2][0]" }};
    overlap += dot(q, k), query_size += dot(q, q), key_size += dot(k, k);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      state[row][load] = fade * state[row][load];
      read[row] += dot(state[row][load], q), recalled[row] += dot(state[row][load], k);
    }
  }
  const f32 query_scale = {{ g.scale | f32 }}{{ " * rsqrtf(over_warp(query_size, 8) + 1e-12f)" if g.normalises else "" }};
  const f32 key_scale = {{ "rsqrtf(over_warp(key_size, 8) + 1e-12f)" if g.normalises else "1.0f" }};
  overlap = over_warp(overlap, 8);
  f32 own = 0.0f;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const f32 change = strength * (values[min(column(row), DV - 1)]{{ " - over_warp(recalled[row], 8) * key_scale" if g.delta else "" }}) * key_scale;
    const f32 output = query_scale * (over_warp(read[row], 8) + change * overlap);
    if (lane == row) own = output;
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      state[row][load] += change * keys[load];
      if (place(row, load) >= 0) ((vec4f*)present)[place(row, load)] = state[row][load];
    }
  }
{% if epsilon is not none %}
  own = result < DV ? normed(n, h, result, own) : 0.0f;
  own *= rsqrtf(over_block(own * own) / DV + {{ epsilon | f32 }});
{% endif %}
  if (result < DV) end(own);
