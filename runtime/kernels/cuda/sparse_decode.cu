// One token's heads over its list of rows, validation included, in one launch (compute capability 9.0).
// A cluster owns a key head and each of its blocks every SPLITS-th tile. Every block checks the whole list while its rows
// are on their way, and the blocks join their float32 sums through each other's shared memory, always in one order.
// Rows are numbered as in sparse_check.wgsl; key and value give the address of 8 channels, or 0 for zeros.
{% from "portable/macros.wgsl" import FLOOR %}
{% import "cuda/decode_tensor_cores.cu" as way %}
  using T = {{ out_type }};
  constexpr int D = {{ g.head_size }}, HEADS = {{ g.group }}, THREADS = {{ threads }}, WARPS = THREADS / 32, TILE = 16 * WARPS;
  constexpr int SPLITS = {{ cluster }}, SHARE = HEADS * D / SPLITS, TURNS = ({{ slots }} + THREADS - 1) / THREADS;
  extern __shared__ __align__(16) unsigned char memory[];
  auto& inbox = *(float4(*)[SPLITS][SHARE])memory;
  auto& queries = *(f32(*)[HEADS][D])(&inbox + 1);
  auto& newest = *(T(*)[2][D])(&queries + 1);
  auto& warps = *(f32(*)[WARPS][HEADS][D + 2])(&newest + 1);
  int* const indices = (int*)(&warps + 1);
  const int split = group % SPLITS, kv = group / SPLITS, heads = HEADS, low = 0;
  asm volatile("barrier.cluster.arrive.relaxed;");
  wait_for_inputs();

  const int old = cached(0) - 1, near = max(min(old + 1, {{ window }}), 0), length = near + max(min(chosen(0), SELECTED), 0), code_before = fault(0);
  auto listed_row = [&](int slot) {
    const int picked = index(0, max(min(slot - {{ "near" if window else 0 }}, SELECTED - 1), 0)), t = slot < near ? old - slot : picked;
{% if window %}
    if (slot >= near) return slot < length && AUXILIARY > 0 ? CAPACITY + 1 + max(min(picked, AUXILIARY - 1), 0) : -1;
{% endif %}
    return slot >= length || t < 0 ? -1 : t >= old ? CAPACITY : min(t, CAPACITY);
  };
{{ way.requests(out_type, listed=true) }}
  int own_indices[TURNS];
  f32 own_channels[((HEADS + 2) * D + THREADS - 1) / THREADS];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) own_indices[turn] = index(0, max(min(turn * THREADS + thread, SELECTED - 1), 0));
#pragma unroll
  for (int turn = 0; turn * THREADS < (HEADS + 2) * D; turn++) {
    const int head = (turn * THREADS + thread) / D, d = (turn * THREADS + thread) % D;
    own_channels[turn] = head < HEADS ? query(kv * HEADS + head, d) : head == HEADS ? new_key(kv, d) : new_value(kv, d);
  }
  request(split * TILE);
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) indices[turn * THREADS + thread] = own_indices[turn];
#pragma unroll
  for (int turn = 0; turn * THREADS < (HEADS + 2) * D; turn++) {
    const int head = (turn * THREADS + thread) / D, d = (turn * THREADS + thread) % D;
    if (head < HEADS) queries[head][d] = own_channels[turn];
    else if (head < HEADS + 2) newest[head - HEADS][d] = T(own_channels[turn]);
  }
  __shared__ int status;
  {
    const int group = 0;
    auto index = [&](int, int slot) { return indices[slot]; };
    auto fault = [&](int) { return code_before; };
    auto cached = [&](int) { return old + 1; };
{% include "portable/sparse_check.wgsl" %}

  }

{{ way.attend(g, false, listed=true) }}
  __syncthreads();
  asm volatile("barrier.cluster.wait;");  // every block of the cluster has started
  for (int i = thread; i < HEADS * D; i += THREADS) {
{{ way.over_warps() }}
    u32 to;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(u32(__cvta_generic_to_shared(&inbox[split][i % SHARE]))), "r"(i / SHARE));
    asm volatile("st.shared::cluster.v4.f32 [%0], { %1, %2, %3, %3};" :: "r"(to), "f"(sum), "f"(greatest), "f"(weight) : "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (thread < SHARE) {
    const int i = split * SHARE + thread;
    const f32 extra = {{ "sink(kv * HEADS + i / D)" if has_sink else FLOOR }};
    f32 greatest = max(extra, {{ FLOOR }}), sum = 0.0f;
#pragma unroll
    for (int from = 0; from < SPLITS; from++) greatest = max(greatest, inbox[from][thread].y);
    f32 weight = {{ "__expf(extra - greatest)" if has_sink else "0.0f" }};
#pragma unroll
    for (int from = 0; from < SPLITS; from++) {
      const float4 part = inbox[from][thread];
      sum += __expf(part.y - greatest) * part.x, weight += __expf(part.y - greatest) * part.z;
    }
    out[kv * HEADS * D + i] = T(status == 0 && weight > 0.0f ? sum / weight : 0.0f);
  }
