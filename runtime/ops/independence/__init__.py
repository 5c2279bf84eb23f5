"""Prove that a prompt may be cut into chunks, that requests may share a batch, and that rows may differ in length.

The proof is a dataflow analysis of one step of generation, for all sizes. It finds what the element of each tensor at
a symbolic index depends on (`dependence`). At each fused op and at the logits, that must be no more than the token's
own request, the tokens up to it, and their slots (`judge`). An op without a rule proves nothing.
"""

from runtime.ops.independence.derive import causal_values, derive_independence, with_independence

__all__ = ["causal_values", "derive_independence", "with_independence"]
