"""The kernels of latent attention, which GroupQueryAttention and DynamicSparseAttention share."""
