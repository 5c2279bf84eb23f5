"""The lowering of GroupQueryAttention, and of each of its routes."""
