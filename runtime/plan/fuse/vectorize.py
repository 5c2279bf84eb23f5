"""Wider maps: an invocation takes several neighbouring elements, so that it can load and store 16 bytes at once."""

from __future__ import annotations

from dataclasses import replace

from runtime.graph import expr
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Function, Kernel, Store
from runtime.plan.ir.program import Program
from runtime.plan.ir.vectors import LANES, within_vector

_LEAST_COUNT = 1 << 16  # a smaller map is over sooner with an invocation for each element
_MOST_STEPS = 400  # of one element: longer code is not bound by memory


def widened(kernel: Kernel, program: Program) -> Kernel:
    """The kernel as it is, unless it is a large map for CUDA."""
    if not kernel.is_map or program.target.backend != "cuda" or kernel.functions["element"].vectors:
        return kernel
    count, element = kernel.sizes["COUNT"], kernel.functions["element"]
    fewer, rest = expr.divide(count, LANES)
    if rest != 0 or program.bound(count) < _LEAST_COUNT or len(list(scalar.walk(*element.scalars()))) > _MOST_STEPS:
        return kernel
    old, new = expr.as_atom(expr.index("i", count)), expr.index("i", fewer)
    lanes = [scalar.Substitution({old: new * LANES + lane}, lambda *_: None) for lane in range(LANES)]
    stores: tuple[Store, ...] = tuple(store.rebuilt(lane) for store in element.stores for lane in lanes)
    if not any(within_vector(store.buffer, store.offset) for store in stores):
        return kernel
    functions = {"element": Function(("i",), stores=stores, vectors=True)}
    return replace(kernel, groups=expr.ceil_div(fewer, MAP_THREADS), functions=functions, sizes={"COUNT": fewer})
