"""The lowering of MatMul, Gemm and MatMulNBits, and of each of their routes.

`node.py` turns a node with a constant weight into a `MatmulStep`, through `projection.py`. Once fusion has given the
step its prologue and epilogue, `registry.py` finds the module of its route, which makes the kernels.
"""
