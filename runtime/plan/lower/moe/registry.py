"""The lowering of each route in `runtime/ops/moe/routes.py`, by backend and name."""

from __future__ import annotations

from collections.abc import Callable

from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.moe import cuda_matvec, hopper_grouped, portable, tensor_grouped
from runtime.plan.lower.moe.call import ExpertsCall

ROUTE_LOWERINGS: dict[tuple[str, str], Callable[[ExpertsCall], Tensor]] = {
    ("cuda", "matvec"): cuda_matvec.lower,
    ("cuda", "generic_matvec"): portable.lower_one_token,
    ("cuda", "hopper_grouped"): hopper_grouped.lower,
    ("cuda", "tensor_grouped"): tensor_grouped.lower,
    ("cuda", "generic"): portable.lower_grouped,
    ("webgpu", "matvec"): portable.lower_one_token,
    ("webgpu", "grouped"): portable.lower_grouped,
}
