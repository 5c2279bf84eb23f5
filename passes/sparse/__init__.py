"""Attention over selected keys, however it is spelled, as DynamicSparseAttention."""
