"""The lowering of DynamicSparseAttention, and of each of its routes."""
