{# The main loop of split_decode.cu for a single token of DynamicSparseAttention. A block has one tile of the token's
   list, which it attends to as decode_tensor_cores.cu does. key_address and value_address give a row's start, or 0.
   Rows are clamped, since the call is not validated yet. Split SPLITS has no tile: it validates, and the block that
   merges drops the sums of an invalid call. #}
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/decode_tensor_cores.cu" import define_tile, attend as attend_to_tile %}

{# Calls the block's rows into the L2 cache before the previous kernel has ended. The indices are probably written by
   then, but this is only a hint: they are read past the L1 cache, and again after the wait. #}
{% macro prefetch_rows() %}
  if (const int slot = split * TILE + thread % TILE; slot < SELECTED) {
    const int t = __ldcg((const int*)index_address(0, slot));
    if (t >= 0 && t < CAPACITY)
      if (const integer row = thread < TILE ? key_address(0, kv, t, 0) : value_address(0, kv, t, 0))
#pragma unroll
        for (int line = 0; line < D / 64; line++) asm volatile("prefetch.global.L2 [%0];" :: "l"(row + 128 * line));
  }
{% endmacro %}

{# Sets `listed_row` to the row of key `lane % 16` of the warp, as sparse_check.wgsl numbers them. #}
{% macro look_up_row(window) %}
  const int own_slot = split * TILE + thread / 32 * 16 + thread % 16,
            past_length = total_length(0) - 1,
            window_rows = max(min(past_length + 1, {{ window }}), 0),
            picked = index(0, max(min(own_slot - window_rows, SELECTED - 1), 0));
  int listed_row = own_slot < window_rows ? past_length - own_slot : picked;
  listed_row = listed_row >= past_length ? CAPACITY : min(listed_row, CAPACITY);  // which is the new token
{% if window %}
  if (own_slot >= window_rows) listed_row = AUXILIARY > 0 ? CAPACITY + 1 + max(min(picked, AUXILIARY - 1), 0) : -1;
{% endif %}
{% endmacro %}

{% macro define_load_tile(type, paged) %}
{{ tensor_cores(type) }}
{{ define_tile() }}
  if (own_slot >= length) listed_row = -1;
  auto row_at = [&](int t) { return __shfl_sync(~0u, listed_row, t % 16); };
  auto load_tile = [&](int start) {
    const integer own_key = listed_row < 0 ? 0 : key_address(0, kv, listed_row, 0),
                  own_value = listed_row < 0 ? 0 : value_address(0, kv, listed_row, 0);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint4* const row = (const uint4*)__shfl_sync(~0u, own_key, key_at(0, i) % 16);
#pragma unroll
      for (int j = 0; j < D / 32; j++) k[i][j] = row ? __ldcg(row + lane % 4 + 4 * j) : make_uint4(0, 0, 0, 0);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4* const row = (const uint4*)__shfl_sync(~0u, own_value, value_at(0, i) % 16);
#pragma unroll
      for (int j = 0; j < D / 64; j++) v[i][j] = row ? __ldcg(row + lane / 4 + 8 * j) : make_uint4(0, 0, 0, 0);
    }
  };
{% endmacro %}

{% macro attend(geometry, has_bias, tokens) %}
{{ attend_to_tile(geometry, has_bias, tokens, listed=true) }}
{% endmacro %}
