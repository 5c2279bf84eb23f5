"""Norms whose rows a CUDA block holds in registers. They read memory once, and can take over the map before them."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import add

from runtime.graph import expr
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, calling, map_kernel
from runtime.plan.ir.options import NormOptions
from runtime.plan.ir.program import Step
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.vectors import LANES

_WIDTHS = range(32 * LANES, 1024 * LANES + 1, LANES)


def hold_norms(steps: list[Step], target: Target) -> list[Step]:
    done: list[Step] = []
    for step in steps:
        if target.backend != "cuda" or not isinstance(step, Kernel) or not _fits(step):
            done.append(step)
        elif done and isinstance(before := done[-1], Kernel) and (kept := _store_before(step, before)):
            done[-1] = _held(replace(step, label=f"{before.label}, {step.label}"), kept)
        else:
            done.append(_held(step, None))
    return done


def _fits(kernel: Kernel) -> bool:
    return (
        isinstance(kernel.options, NormOptions) and isinstance(width := kernel.sizes["WIDTH"], int) and width in _WIDTHS
    )


def _store_before(norm: Kernel, before: Kernel) -> Store | None:
    """That of a map which writes just the rows that the norm reads, as a residual sum does."""
    if not before.is_map:
        return None
    store, rows, width = before.functions["element"].plain_store, norm.sizes["ROWS"], norm.sizes["WIDTH"]
    if store is None or before.sizes["COUNT"] != rows * width or store.offset != expr.index("i", rows * width):
        return None
    own = expr.index("row", rows) * width + expr.index("column", width)
    if norm.functions["element"].result is not scalar.load(store.buffer, own):
        return None
    loaded = before.reads() | scalar.buffers_of(*norm.functions["put"].scalars())
    return None if loaded & (before.writes() | norm.writes()) else store


def _held(norm: Kernel, kept: Store | None) -> Kernel:
    """A map with a block for each row, and a thread for each run of columns. Spare threads repeat the last run."""
    rows, (width,), put = norm.sizes["ROWS"], expr.fixed([norm.sizes["WIDTH"]]), norm.functions["put"]
    assert isinstance(norm.options, NormOptions)
    threads = -(-width // (32 * LANES)) * 32
    row, run = expr.unravel(expr.index("i", rows * threads), (rows, threads))
    places = [{"row": row, "column": expr.clamp(run, width // LANES) * LANES + lane} for lane in range(LANES)]

    def mean(terms: list[Scalar]) -> Scalar:
        own = scalar.apply("Where", scalar.less(run, width // LANES), reduce(add, terms), scalar.constant(0))
        return scalar.apply("Div", scalar.over_block(own), scalar.constant(width))

    if kept:
        stores = [kept.rebuilt(calling(kept.scalars(), {"i": row * width + at["column"]})) for at in places]
        numbers = [scalar.cast(store.value, kept.buffer.dtype) for store in stores]
    else:
        (element,), stores = norm.functions["element"].scalars(), []
        numbers = [calling([element], at).scalar(element) for at in places]
    if norm.options.centered:
        middle = mean(numbers)
        numbers = [x - middle for x in numbers]
    size = scalar.apply("Sqrt", mean([x * x for x in numbers]) + scalar.constant(norm.options.epsilon))
    changes = [
        calling(put.scalars(), at, x * scalar.apply("Reciprocal", size)) for at, x in zip(places, numbers, strict=True)
    ]
    stores += [store.rebuilt(change) for store in put.stores for change in changes]
    functions = {"element": Function(("i",), stores=tuple(stores), vectors=True)}
    kernel = map_kernel(norm.label, rows * threads, lambda _: ())
    return replace(kernel, groups=rows, threads=threads, functions=functions, elements=rows * width)
