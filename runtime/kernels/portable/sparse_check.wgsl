// Validates a token's selected indices, and lists the rows that it attends to. A workgroup owns a token.
// Rows are numbered through the old cache, the new tokens and the auxiliary keys, laid end to end.
// candidates is int32: the call's fault, a fault for each token, a count for each token, then [tokens, rows].
// A fault is (token + 1) * 16 + code, so that the minimum over the tokens is the call's.
// Repeats are found in a bitmap with a bit for each possible index, in several passes if they do not all fit.
// Unless it `lists_rows`, this is a part of split_decode.cu, which declares `seen`, and only validates and counts.
{% if check.lists_rows %}
  {{ shared("seen", "atomic<u32>", check.bitmap_words) }}
{% endif %}
  {{ shared("first_fault", "atomic<i32>", 1) }}
{% if check.prepares %}
  // The workgroups after those of the tokens store the new queries, keys and values.
  if (group >= TOKENS) {
    prepare((group - TOKENS) * {{ threads }} + thread);
    return;
  }
{% endif %}
  let count = max(min(chosen(group), SELECTED), 0);
  let num_keys = as_uniform(thread, total_length(group / SEQUENCE));
  let past = num_keys - SEQUENCE;
  let position = past + group % SEQUENCE;
  let local = max(min(position + 1, {{ check.window }}), 0);
{% if check.window %}
  let extent = AUXILIARY;
{% else %}
  let extent = num_keys;
{% endif %}
  let first = 1 + 2 * TOKENS + group * (SELECTED + {{ check.window }});
  if (thread == 0) { atomicStore(&first_fault[0], 0x7ffffff0); }
  let other_fault = fault(group);
{% if check.lists_rows %}
  // The local window comes first, from the token itself backwards.
  for (var i = thread; i < local; i += {{ threads }}) {
    candidates[first + i] = select(position - i, position - i - past + CAPACITY, position - i >= past);
  }
{% endif %}

  for (var base = 0; base < max(extent, 1); base += {{ check.bitmap_bits }}) {
    for (var i = thread; i < {{ check.bitmap_words }} && 32 * i < extent - base; i += {{ threads }}) {
      atomicStore(&seen[i], 0u);
    }
    workgroupBarrier();
    for (var slot = thread; slot < SELECTED; slot += {{ threads }}) {
      let t = index(group, slot);
      var code = 0;
{% if not check.window %}
      if (t > position) { code = {{ check.status.FUTURE.value }}; }
{% endif %}
      if (t >= extent) { code = {{ check.status.OUTSIDE.value }}; }
      if (t < 0) { code = {{ check.status.NEGATIVE.value }}; }
      if (slot >= count) { code = select({{ check.status.PADDING.value }}, 0, t == -1); }
      if (code > 0) {
        atomicMin(&first_fault[0], slot * 16 + code);
      } else if (slot < count && t >= base && t - base < {{ check.bitmap_bits }}) {
{% if check.lists_rows and check.window %}
        candidates[first + local + slot] = t + CAPACITY + SEQUENCE;
{% elif check.lists_rows %}
        candidates[first + local + slot] = select(t, t - past + CAPACITY, t >= past);
{% endif %}
        let bit = 1u << u32(t % 32);
        if ((atomicOr(&seen[(t - base) / 32], bit) & bit) != 0u) {
          // Slots race for the bit, so search for the index's second occurrence, which is the one at fault.
          var second = 0;
          for (var found = 0; found < 2; second++) { found += i32(index(group, second) == t); }
          atomicMin(&first_fault[0], (second - 1) * 16 + {{ check.status.REPEATED.value }});
        }
      }
    }
    workgroupBarrier();
  }

  // A fault outside the indices comes before one in them, except CURSOR, which comes after every token's other faults.
  if (thread == 0) {
    let own = atomicLoad(&first_fault[0]) % 16;
    let code = select(other_fault, own,
                      own > 0 && (other_fault == 0 || other_fault == {{ check.status.CURSOR.value }}));
    candidates[1 + group] =
      select(select(group, TOKENS, code == {{ check.status.CURSOR.value }}), TOKENS + 1, code == 0) * 16 + 16 + code;
    candidates[1 + TOKENS + group] = local + count;
  }
