"""Lowerings of ops that place elements by position or by index tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.rules import pad_amounts
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, map_kernel, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.scalar import Scalar, Unsupported, kind_of
from runtime.plan.ir.tensor import Tensor, from_buffer, pick
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows
from runtime.plan.lower.writable import writable_copy

_INLINE_PIECES = 4


def _concat(ctx: LoweringContext) -> Tensor:
    program, axis = ctx.program, ctx.op.axis(ctx.op.attr("axis"), len(ctx.shape))
    pieces = [piece for piece in ctx.inputs() if piece.count != 0] or ctx.inputs()[:1]
    cache = pieces[0].cache
    grows = cache is not None and cache.successor is ctx.node.outputs[0] and cache.capacity != pieces[0].shape
    if not grows and len(pieces) <= _INLINE_PIECES:

        def at(index: Index) -> Scalar:
            def read(piece: Tensor, position: Dim) -> Scalar:
                return piece.at(with_axis(index, axis, position))

            return pick(index[axis], [(piece.shape[axis], partial(read, piece)) for piece in pieces])

        joined = ctx.moved(at, pieces)
        joined.parts = axis, tuple(pieces)
        return joined
    buffer, layout = (
        (cache.buffer, cache.capacity)
        if cache and grows
        else (program.scratch(ctx.dtype, expr.product(ctx.shape)), ctx.shape)
    )
    start: Dim = 0
    for piece in pieces:
        if not (grows and piece is pieces[0]):  # state is appended to in place
            program.copy(program.inline(piece), buffer, layout, with_axis([0] * len(layout), axis, start))
        start = start + piece.shape[axis]
    result = from_buffer(buffer, ctx.shape, ctx.dtype, layout)
    result.cache = cache if grows else None
    return result


def _gathering(ctx: LoweringContext, source_index: Callable[[Index], Index]) -> Tensor:
    return ctx.moved(lambda index: ctx.input(0).at(source_index(index)), ctx.inputs()[:2])


def gather_index(ctx: LoweringContext, axis: int, extent: Dim) -> Callable[[Index], Index]:
    picks = ctx.input(1)
    end = axis + len(picks.shape)
    return lambda at: (*at[:axis], ctx.program.index(picks.at(at[axis:end]), extent, ctx.node), *at[end:])


def _gather(ctx: LoweringContext) -> Tensor:
    axis = ctx.op.axis(ctx.op.attr("axis", 0))
    return _gathering(ctx, gather_index(ctx, axis, ctx.op.shape()[axis]))


def _element_index(ctx: LoweringContext, at: Index) -> Index:
    axis = ctx.op.axis(ctx.op.attr("axis", 0))
    return with_axis(at, axis, ctx.program.index(ctx.input(1).at(at), ctx.op.shape()[axis], ctx.node))


def _nd_index(ctx: LoweringContext, at: Index) -> Index:
    picks, batch = ctx.input(1), ctx.op.attr("batch_dims", 0)
    outer, depth = len(picks.shape) - 1, picks.shape[-1]
    if not isinstance(depth, int):
        raise Unsupported("the length of its index tuples varies")
    extents = ctx.op.shape()[batch : batch + depth]
    values = [picks.at((*at[:outer], slot)) for slot in range(depth)]
    # Columns of one fed tensor have different limits, so only a single column is checked on the host.
    picked = [ctx.program.index(v, size, ctx.node, checked=depth == 1) for v, size in zip(values, extents, strict=True)]
    return (*at[:batch], *picked, *at[outer:])


def _scatter(
    ctx: LoweringContext,
    updates: Tensor,
    destination: Callable[[Index], Index],
    indices: Tensor | None,
    meeting: Sequence[int],
) -> Tensor:
    """Updates that differ only along the axes `meeting` may fall on one element."""
    reduction, program = ctx.op.attr("reduction", "none"), ctx.program
    if ctx.op.attr("mode", "linear") != "linear" or (reduction != "none" and ctx.dtype in scalar.BYTES):
        raise Unsupported("no kernel scatters in a circle, or reduces bytes")
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise Unsupported(f"no kernel scatters with the reduction {reduction!r}")
    for tensor in filter(None, (updates, indices)):
        program.inline(tensor)
    copy = writable_copy(ctx, ctx.input(0), output=0)
    result, buffer, layout = copy.tensor, copy.buffer, copy.layout

    def stores(at: Index) -> list[Store]:
        offset, value = expr.ravel(destination(at), layout), updates.at(at)
        if reduction != "none":
            value = scalar.apply(reduction.capitalize(), scalar.load(buffer, offset, value.kind), value)
        return [Store(buffer, offset, value)]

    if updates.count == 0:
        return result
    kernel: Kernel | LegacyKernel
    if reduction == "none":
        kernel = map_kernel(ctx.node.op_type, updates.count, lambda i: stores(expr.unravel(i, updates.shape)))
    else:
        rows = Rows(updates.shape, meeting)
        update = writer({"lane": rows.count, "turn": rows.width}, lambda *at: stores(rows.index(*at)), "")
        kernel = LegacyKernel(
            "portable/in_order.wgsl", ctx.node.op_type, expr.ceil_div(rows.count, 64), 64, {"update": update}
        )
        kernel.sizes, kernel.loop_iterations = {"LANES": rows.count, "TURNS": rows.width}, rows.width + 1
    program.steps.append(kernel)
    return result


def _overlaid(ctx: LoweringContext, axis: int, places: Sequence[int]) -> Tensor | None:
    """A scatter to evenly spaced whole slices, which is what assigning to a slice exports as, needs no launch."""
    source, updates, extent = ctx.input(0), ctx.input(2), ctx.shape[axis]
    if ctx.op.attr("reduction", "none") != "none" or not isinstance(extent, int) or source.cache or not places:
        return None
    first, step = places[0], places[1] - places[0] if len(places) > 1 else 1
    even = step > 0 and list(places) == list(range(first, places[-1] + 1, step))
    if not even or first < 0 or places[-1] >= extent or updates.shape != with_axis(ctx.shape, axis, len(places)):
        return None

    def at(index: Index) -> Scalar:
        slot = expr.minimum(expr.maximum(index[axis] - first, 0) // step, len(places) - 1)
        hit = scalar.apply("Equal", scalar.dim(first + slot * step), scalar.dim(index[axis]))
        return scalar.select(hit, lambda: updates.at(with_axis(index, axis, slot)), lambda: source.at(index))

    return ctx.moved(at, [source, updates])


def _scatter_elements(ctx: LoweringContext) -> Tensor:
    axis, indices = ctx.op.axis(ctx.op.attr("axis", 0)), ctx.input(1)
    place = indices.flat() if indices.count != 0 else None
    if place and place.op == "constant" and (overlaid := _overlaid(ctx, axis, [place.data])):
        return overlaid
    return _scatter(ctx, ctx.input(2), partial(_element_index, ctx), ctx.input(1), [axis])


def _scatter_nd(ctx: LoweringContext) -> Tensor:
    places = ctx.input(1).array
    if places is not None and places.shape[1:] == (1,) and (overlaid := _overlaid(ctx, 0, places[:, 0].tolist())):
        return overlaid
    return _scatter(ctx, ctx.input(2), partial(_nd_index, ctx), ctx.input(1), range(len(ctx.op.shape(1)) - 1))


def _one_hot(ctx: LoweringContext) -> Tensor:
    picks, values, axis = ctx.input(0), ctx.input(2), ctx.op.axis(ctx.op.attr("axis", -1), len(ctx.shape))

    def at(index: Index) -> Scalar:
        picked = scalar.convert(picks.at((*index[:axis], *index[axis + 1 :])), "i")
        ends = (scalar.apply("Equal", picked, scalar.dim(index[axis] - shift)) for shift in (0, ctx.shape[axis]))
        return scalar.apply("Where", scalar.apply("Or", *ends), values.at((1,)), values.at((0,)))

    return ctx.moved(at, [picks, values])


def _tensor_scatter(ctx: LoweringContext) -> Tensor:
    axis, starts = ctx.op.axis(ctx.op.attr("axis", -2)), ctx.optional(2)

    def destination(at: Index) -> Index:
        start = starts.at(at[:1]) if starts else scalar.dim(0)
        return with_axis(at, axis, scalar.as_index(start + scalar.dim(at[axis]), ctx.shape[axis]))

    return _scatter(ctx, ctx.input(1), destination, starts, ())


def _range(ctx: LoweringContext) -> Tensor:
    start, step, kind = ctx.input(0), ctx.input(2), kind_of(ctx.dtype)

    def at(index: Index) -> Scalar:
        return start.reshaped((), ()) + scalar.convert(scalar.dim(index[0]), kind) * step.reshaped((), ())

    return ctx.computed(at, [])


def _constant_of_shape(ctx: LoweringContext) -> Tensor:
    fill = ctx.op.attr("value")
    value = scalar.constant(0 if fill is None else fill.numpy().reshape(()), kind_of(ctx.dtype))
    return ctx.moved(lambda _: value, [])


def _pad(ctx: LoweringContext) -> Tensor:
    source, fill, mode = ctx.input(0), ctx.optional(2), ctx.op.attr("mode", "constant")
    if mode not in ("constant", "edge"):
        raise Unsupported(f"no kernel pads in {mode} mode")
    amounts = pad_amounts(ctx.op)

    def filler() -> Scalar:
        return fill.reshaped((), ()) if fill else scalar.constant(ctx.op.attr("value", 0), kind_of(ctx.dtype))

    def at(index: Index) -> Scalar:
        shifted = [position - before for position, (before, _) in zip(index, amounts, strict=True)]
        inside = scalar.constant(mode == "edge" or source.count != 0, "b")
        for position, size in zip(shifted, source.shape, strict=True) if mode == "constant" else ():
            inside = scalar.apply(
                "And", inside, scalar.apply("And", scalar.less(-1, position), scalar.less(position, size))
            )
        return scalar.select(
            inside,
            lambda: source.at(tuple(map(expr.clamp, shifted, source.shape))),
            filler,
        )

    padded, changed = ctx.moved(at, [source, fill]), [axis for axis, pair in enumerate(amounts) if pair != (0, 0)]
    if len(changed) == 1 and mode == "constant":
        (axis,), (before, after) = changed, amounts[changed[0]]
        if before == 0 and ctx.program.dims.holds(after):
            padded.parts = axis, (source, Tensor(with_axis(ctx.shape, axis, after), ctx.dtype, lambda _: filler()))
    return padded


def _trilu(ctx: LoweringContext) -> Tensor:
    source, diagonal = ctx.input(0), ctx.optional(1)

    def at(index: Index) -> Scalar:
        offset = diagonal.reshaped((), ()) if diagonal else scalar.dim(0)
        row = "GreaterOrEqual" if ctx.op.attr("upper", 1) else "LessOrEqual"
        kept = scalar.apply(row, scalar.dim(index[-1] - index[-2]), offset)
        return scalar.apply("Where", kept, source.at(index), scalar.constant(0, kind_of(ctx.dtype)))

    return ctx.moved(at, [source, diagonal])


LOWERINGS: dict[str, Lowering] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "GatherElements": lambda ctx: _gathering(ctx, partial(_element_index, ctx)),
    "GatherND": lambda ctx: _gathering(ctx, partial(_nd_index, ctx)),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "Trilu": _trilu,
}
