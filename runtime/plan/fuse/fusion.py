"""Fewer launches: drop unread steps, join maps, and move norms and elementwise work into the products beside them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import TypeGuard

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, map_kernel
from runtime.plan.ir.options import NormOptions
from runtime.plan.ir.program import Step
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.lower.matmul.kernels import MatmulStep

_MAX_JOINED_BUFFERS = {"cuda": 40, "webgpu": 8}


def live_steps(steps: list[Step], outputs: Collection[Buffer]) -> list[Step]:
    needed, live = set(outputs), []
    for step in reversed(steps):
        if any(buffer in needed or buffer.kind == "external" for buffer in step.writes()):
            needed |= step.reads()
            live.append(step)
    return live[::-1]


def _is_map(step: Step | None) -> TypeGuard[Kernel]:
    return isinstance(step, Kernel) and step.is_map


def merge_maps(steps: list[Step], target: Target) -> list[Step]:
    """Join neighbouring maps of one size, where the second reads the first's results only at its own element."""
    merged: list[Step] = []
    for step in steps:
        first = merged[-1] if merged else None
        joined = _joined(first, step, target) if _is_map(first) and _is_map(step) else None
        merged[len(merged) - bool(joined) :] = [joined or step]
    return merged


def _joined(first: Kernel, second: Kernel, target: Target) -> Kernel | None:
    count, touched = first.sizes["COUNT"], first.reads() | first.writes()
    if count != second.sizes["COUNT"] or touched & second.writes():
        return None
    if len(touched | second.reads() | second.writes()) >= min(target.bindings, _MAX_JOINED_BUFFERS[target.backend]):
        return None
    stores = first.functions["element"].stores
    known = {(s.buffer, s.offset): scalar.cast(s.value, s.buffer.dtype) for s in stores if s.condition is None}
    later = _rebuilt(second, scalar.Substitution({}, lambda buffer, offset: known.get((buffer, offset))))
    if scalar.buffers_of(*Function((), stores=later).scalars()) & first.writes():
        return None
    return map_kernel(f"{first.label}, {second.label}", count, lambda _: stores + later)


def _rebuilt(kernel: Kernel, change: scalar.Substitution) -> tuple[Store, ...]:
    return tuple(store.rebuilt(change) for store in kernel.functions["element"].stores)


def fuse(steps: list[Step], outputs: Collection[Buffer], target: Target) -> list[Step]:
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for table, buffers in ((readers, step.reads()), (writers, step.writes())):
            for buffer in buffers:
                table[buffer].append(step)

    def is_private(buffer: Buffer) -> bool:
        return buffer.kind == "scratch" and buffer not in outputs and len(readers[buffer]) == len(writers[buffer]) == 1

    moved: dict[Step, Step | None] = {}  # what runs in a step's place
    for product in (step for step in steps if isinstance(step, MatmulStep) and step.max_parts):
        if is_private(product.x) and product.takes_norm:
            (before,) = writers[product.x]
            if isinstance(before, Kernel) and isinstance(before.options, NormOptions):
                norm = before.options.as_prologue
                if norm and norm.width == product.k:
                    product.x, product.norm, moved[before] = norm.source, norm, None
        if is_private(product.out) and product.x.kind == "scratch":
            (after,) = readers[product.out]
            if after not in moved and _is_map(after) and _absorb(product, after, target):
                moved[product], moved[after] = None, product
    return [found for step in steps if (found := moved.get(step, step)) is not None]


def _absorb(product: MatmulStep, kernel: Kernel, target: Target) -> bool:
    """Make a map part of the product, if each element of it reads the product only at its own row and column."""
    if len(kernel.reads() | kernel.writes()) + 5 > target.bindings:
        return False
    columns, rest = expr.divide(kernel.sizes["COUNT"], product.m)
    if rest != 0 or not isinstance(columns, int) or not 1 < columns <= product.n or columns % product.run:
        return False
    row, column = expr.index("row", product.m), expr.index("column", columns)
    shifts: list[Dim] = []

    def on_load(buffer: Buffer, offset: Dim) -> Scalar | None:
        if buffer is not product.out:
            return None
        if (shift := offset - row * product.stride - column) not in shifts:
            shifts.append(shift)
        return scalar.argument(f"a{shifts.index(shift)}")

    rebuilt = scalar.Substitution(
        {expr.as_atom(expr.index("i", kernel.sizes["COUNT"])): row * columns + column}, on_load
    )
    stores = _rebuilt(kernel, rebuilt)
    parts = tuple(shift for shift in shifts if isinstance(shift, int) and 0 <= shift <= product.n - columns)
    if not parts or len(parts) != len(shifts) or len(parts) > product.max_parts:
        return False
    arguments = tuple(scalar.argument(f"a{slot}") for slot in range(len(parts)))
    product.fused, product.parts, product.columns = (
        Function(("row", "column"), arguments, stores=stores),
        parts,
        columns,
    )
    return True
