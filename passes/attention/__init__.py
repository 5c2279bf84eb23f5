"""Attention, however it is spelled, as GroupQueryAttention."""
