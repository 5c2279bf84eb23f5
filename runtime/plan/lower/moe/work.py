"""What a matmul of experts cannot avoid, for profiles."""

from __future__ import annotations

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir.kernel import Work
from runtime.plan.lower.moe.banks import Bank


def least_work(bank: Bank, pairs: Dim) -> Work:
    """For pairs that are spread evenly over the experts."""
    experts = bank.geometry.experts
    own_pairs = pairs * len(bank.experts) // experts
    expert_bytes = bank.buffer.size // len(bank.experts)
    row_bytes = (bank.k + len(bank.columns)) * bank.geometry.dtype.bitwidth // 8
    return Work(
        bytes_moved=expr.minimum(own_pairs, len(bank.experts)) * expert_bytes + own_pairs * row_bytes,
        operations=2 * own_pairs * len(bank.parts) * len(bank.columns) * bank.k,
    )
