// Validates a token's selected indices, and lists the rows that it attends to. A workgroup owns a token.
// A row is numbered through the old cache, the new tokens and the auxiliary keys, laid end to end. A fault is
// (token + 1) * 16 + code, so that the least one is the call's. Repeats are found with a bit for each possible index.
// Unless it `lists`, it is a part of sparse_attention.cu, and only validates and counts.
  {{ shared("seen", "atomic<u32>", words) if lists else "" }}{{ shared("lowest", "atomic<i32>", 1) }}
{% if prepares %}
  if (group >= TOKENS) {
    prepare((group - TOKENS) * {{ threads }} + thread);
    return;
  }
{% endif %}
  let count = max(min(chosen(group), SELECTED), 0);
  let keys = cached(group / SEQUENCE);
  let past = keys - SEQUENCE;
  let position = past + group % SEQUENCE;
  let local = max(min(position + 1, {{ window }}), 0);
  let extent = {{ "AUXILIARY" if window else "keys" }};
  let first = 1 + 2 * TOKENS + group * (SELECTED + {{ window }});
  if (thread == 0) { atomicStore(&lowest[0], 0x7ffffff0); }
  let before = fault(group);
{% if lists %}
  for (var i = thread; i < local; i += {{ threads }}) {
    candidates[first + i] = select(position - i, position - i - past + CAPACITY, position - i >= past);
  }
{% endif %}
  for (var base = 0; base < max(extent, 1); base += {{ 32 * words }}) {
    for (var i = thread; i < {{ words }} && 32 * i < extent - base; i += {{ threads }}) { atomicStore(&seen[i], 0u); }
    workgroupBarrier();
    for (var slot = thread; slot < SELECTED; slot += {{ threads }}) {
      let t = index(group, slot);
      var code = 0;
{% if not window %}
      if (t > position) { code = {{ Status.FUTURE.value }}; }
{% endif %}
      if (t >= extent) { code = {{ Status.OUTSIDE.value }}; }
      if (t < 0) { code = {{ Status.NEGATIVE.value }}; }
      if (slot >= count) { code = select({{ Status.PADDING.value }}, 0, t == -1); }
      if (code > 0) {
        atomicMin(&lowest[0], slot * 16 + code);
      } else if (slot < count && t >= base && t - base < {{ 32 * words }}) {
{% if lists %}
        candidates[first + local + slot] = {{ "t + CAPACITY + SEQUENCE" if window else "select(t, t - past + CAPACITY, t >= past)" }};
{% endif %}
        let bit = 1u << u32(t % 32);
        if ((atomicOr(&seen[(t - base) / 32], bit) & bit) != 0u) {
          var second = 0;
          for (var found = 0; found < 2; second++) { found += i32(index(group, second) == t); }
          atomicMin(&lowest[0], (second - 1) * 16 + {{ Status.REPEATED.value }});
        }
      }
    }
    workgroupBarrier();
  }
  if (thread == 0) {
    let own = atomicLoad(&lowest[0]) % 16;
    let code = select(before, own, own > 0 && (before == 0 || before == {{ Status.CURSOR.value }}));
    candidates[1 + group] = select(select(group, TOKENS, code == {{ Status.CURSOR.value }}), TOKENS + 1, code == 0) * 16 + 16 + code;
    candidates[1 + TOKENS + group] = local + count;
  }
