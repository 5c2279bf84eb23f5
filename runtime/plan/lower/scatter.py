"""Lowerings of scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from runtime.graph import expr
from runtime.graph.facts import Index
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, map_kernel, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.gather import elements_index, nd_index
from runtime.plan.lower.rows import Rows
from runtime.plan.lower.writable import writable_copy

_IN_ORDER_THREADS = 64


@dataclass(frozen=True, kw_only=True)
class InOrderOptions(Options):
    """One invocation for each of `LANES` calls `update(lane, step)` for each of `STEPS`, in order."""

    template = "portable/in_order.wgsl"


def _in_order_kernel(label: str, rows: Rows, stores: Callable[[Index], list[Store]]) -> Kernel:
    """Updates in one row may fall on the same element, so one invocation applies them all."""
    extents = {"lane": rows.count, "step": rows.width}
    update = writer(extents, lambda lane, step: stores(rows.index(lane, step)), kinds="")
    return Kernel(
        label=label,
        options=InOrderOptions(),
        groups=expr.ceil_div(rows.count, _IN_ORDER_THREADS),
        threads=_IN_ORDER_THREADS,
        functions={"update": update},
        sizes={"LANES": rows.count, "STEPS": rows.width},
        loop_iterations=rows.width + 1,
    )


def _scatter(
    ctx: LoweringContext,
    *,
    updates: Tensor,
    indices: Tensor | None,
    destination: Callable[[Index], Index],
    colliding_axes: Sequence[int],
) -> Tensor:
    """Updates that differ only along `colliding_axes` may fall on one element."""
    program = ctx.program
    label = ctx.node.op_type
    reduction = ctx.op.attr("reduction", "none")
    if reduction != "none" and ctx.dtype in scalar.LEVELS:
        raise Unsupported("no kernel reduces bytes")
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise Unsupported(f"no kernel scatters with the reduction {reduction!r}")
    program.inline(updates)
    if indices:
        program.inline(indices)
    result = writable_copy(ctx, ctx.input(0), output=0)

    def stores(index: Index) -> list[Store]:
        offset = expr.ravel(destination(index), result.layout)
        value = updates.at(index)
        if reduction != "none":
            value = scalar.apply(reduction.capitalize(), scalar.load(result.buffer, offset, value.kind), value)
        return [Store(result.buffer, offset, value)]

    if updates.count == 0:
        return result.tensor
    if reduction == "none":
        kernel = map_kernel(label, updates.count, lambda i: stores(expr.unravel(i, updates.shape)))
    else:
        kernel = _in_order_kernel(label, Rows(updates.shape, colliding_axes), stores)
    program.steps.append(kernel)
    return result.tensor


def _as_slice(positions: list[int], extent: int) -> range | None:
    """The positions as a range, if they rise in even steps within `[0, extent)`."""
    if not positions or positions[0] < 0 or positions[-1] >= extent:
        return None
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    if step <= 0:
        return None
    span = range(positions[0], positions[-1] + 1, step)
    return span if positions == list(span) else None


def _slice_assignment(ctx: LoweringContext, axis: int, positions: list[int]) -> Tensor | None:
    """A scatter to evenly spaced whole slices, which is what assigning to a slice exports as, needs no launch."""
    source = ctx.input(0)
    updates = ctx.input(2)
    extent = ctx.shape[axis]
    if ctx.op.attr("reduction", "none") != "none" or not isinstance(extent, int) or source.cache:
        return None
    span = _as_slice(positions, extent)
    if span is None or updates.shape != with_axis(ctx.shape, axis, len(span)):
        return None

    def at(index: Index) -> Scalar:
        nearest = expr.minimum(expr.maximum(index[axis] - span.start, 0) // span.step, len(span) - 1)
        is_updated = scalar.apply("Equal", scalar.dim(span.start + nearest * span.step), scalar.dim(index[axis]))
        return scalar.select(is_updated, lambda: updates.at(with_axis(index, axis, nearest)), lambda: source.at(index))

    return ctx.moved(at, [source, updates])


def _scatter_elements(ctx: LoweringContext) -> Tensor:
    axis = ctx.op.axis(ctx.op.attr("axis", 0))
    indices = ctx.input(1)
    position = indices.flat() if indices.count != 0 else None
    if position and position.op == "constant":
        assigned = _slice_assignment(ctx, axis, [position.data])
        if assigned:
            return assigned
    destination = partial(elements_index, ctx)
    return _scatter(ctx, updates=ctx.input(2), indices=indices, destination=destination, colliding_axes=[axis])


def _scatter_nd(ctx: LoweringContext) -> Tensor:
    indices = ctx.input(1)
    if indices.array is not None and indices.array.shape[1:] == (1,):
        assigned = _slice_assignment(ctx, 0, indices.array[:, 0].tolist())
        if assigned:
            return assigned
    return _scatter(
        ctx,
        updates=ctx.input(2),
        indices=indices,
        destination=partial(nd_index, ctx),
        colliding_axes=range(len(ctx.op.shape(1)) - 1),
    )


def _tensor_scatter(ctx: LoweringContext) -> Tensor:
    axis = ctx.op.axis(ctx.op.attr("axis", -2))
    starts = ctx.optional(2)

    def destination(index: Index) -> Index:
        start = starts.at(index[:1]) if starts else scalar.dim(0)
        position = start + scalar.dim(index[axis])
        if ctx.op.attr("mode", "linear") == "circular":
            position = scalar.apply("Mod", position, scalar.dim(ctx.shape[axis]))
        return with_axis(index, axis, scalar.as_index(position, ctx.shape[axis]))

    return _scatter(ctx, updates=ctx.input(1), indices=starts, destination=destination, colliding_axes=())


LOWERINGS: dict[str, Lowering] = {
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}
