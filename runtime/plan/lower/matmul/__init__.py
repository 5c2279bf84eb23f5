"""The lowering of MatMul, Gemm and MatMulNBits, and of each of their routes."""
