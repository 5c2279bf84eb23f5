"""Vectorized maps: an invocation takes several consecutive elements, so that it can load and store 16 bytes at once."""

from __future__ import annotations

from dataclasses import replace

from runtime.graph import expr
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Function, Kernel
from runtime.plan.ir.program import Program
from runtime.plan.ir.vectors import LANES, vector_lane

_MIN_ELEMENTS = 1 << 16  # a smaller map is over sooner with an invocation for each element
_MAX_EXPRESSIONS = 400  # for one element: longer code is not bound by memory


def vectorized(kernel: Kernel, program: Program) -> Kernel:
    """The kernel as it is, unless it is a large map for CUDA."""
    if not kernel.is_map or program.target.backend != "cuda":
        return kernel
    element = kernel.functions["element"]
    if element.vectors:
        return kernel
    if program.stacking and not all(map(program.stacking.is_aligned, kernel.reads() | kernel.writes())):
        return kernel
    count = kernel.sizes["COUNT"]
    invocations, remainder = expr.divide(count, LANES)
    if remainder != 0 or program.total_bound(count) < _MIN_ELEMENTS:
        return kernel
    if len(list(scalar.walk(*element.scalars()))) > _MAX_EXPRESSIONS:
        return kernel
    old_index = expr.as_atom(expr.index("i", count))
    new_index = expr.index("i", invocations)
    lanes = [scalar.Substitution({old_index: new_index * LANES + lane}, lambda *_: None) for lane in range(LANES)]
    stores = tuple(store.rebuilt(lane) for store in element.stores for lane in lanes)
    if not any(vector_lane(store.buffer, store.offset) for store in stores):
        return kernel
    return replace(
        kernel,
        groups=expr.ceil_div(invocations, MAP_THREADS),
        functions={"element": Function(("i",), stores=stores, vectors=True)},
        sizes={"COUNT": invocations},
    )
