"""Lowerings of ops that place elements by position or by index tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.rules import pad_amounts
from runtime.graph.views import with_axis
from runtime.plan import scalar
from runtime.plan.kernel import Kernel, Store, map_kernel, writer
from runtime.plan.lower_rows import Rows
from runtime.plan.scalar import Buffer, Scalar, Unsupported, kind_of
from runtime.plan.site import Lowering, Site
from runtime.plan.tensor import Tensor, from_buffer, pick

_INLINE_PIECES = 4


def _concat(site: Site) -> Tensor:
    program, axis = site.program, site.op.axis(site.op.attr("axis"), len(site.shape))
    pieces = [piece for piece in site.inputs() if piece.count != 0] or site.inputs()[:1]
    cache = pieces[0].cache
    grows = cache is not None and cache.successor is site.node.outputs[0] and cache.capacity != pieces[0].shape
    if not grows and len(pieces) <= _INLINE_PIECES:

        def at(index: Index) -> Scalar:
            def read(piece: Tensor, position: Dim) -> Scalar:
                return piece.at(with_axis(index, axis, position))

            return pick(index[axis], [(piece.shape[axis], partial(read, piece)) for piece in pieces])

        joined = site.moved(at, pieces)
        joined.parts = axis, tuple(pieces)
        return joined
    buffer, layout = (
        (cache.buffer, cache.capacity)
        if cache and grows
        else (program.scratch(site.dtype, expr.product(site.shape)), site.shape)
    )
    start: Dim = 0
    for piece in pieces:
        if not (grows and piece is pieces[0]):  # state is appended to in place
            program.copy(program.inline(piece), buffer, layout, with_axis([0] * len(layout), axis, start))
        start = start + piece.shape[axis]
    result = from_buffer(buffer, site.shape, site.dtype, layout)
    result.cache = cache if grows else None
    return result


def _gathering(site: Site, source_index: Callable[[Index], Index]) -> Tensor:
    return site.moved(lambda index: site.input(0).at(source_index(index)), site.inputs()[:2])


def gather_index(site: Site, axis: int, extent: Dim) -> Callable[[Index], Index]:
    picks = site.input(1)
    end = axis + len(picks.shape)
    return lambda at: (*at[:axis], site.program.index(picks.at(at[axis:end]), extent, site.node), *at[end:])


def _gather(site: Site) -> Tensor:
    axis = site.op.axis(site.op.attr("axis", 0))
    return _gathering(site, gather_index(site, axis, site.op.shape()[axis]))


def _element_index(site: Site, at: Index) -> Index:
    axis = site.op.axis(site.op.attr("axis", 0))
    return with_axis(at, axis, site.program.index(site.input(1).at(at), site.op.shape()[axis], site.node))


def _nd_index(site: Site, at: Index) -> Index:
    picks, batch = site.input(1), site.op.attr("batch_dims", 0)
    outer, depth = len(picks.shape) - 1, picks.shape[-1]
    if not isinstance(depth, int):
        raise Unsupported("the length of its index tuples varies")
    extents = site.op.shape()[batch : batch + depth]
    values = [picks.at((*at[:outer], slot)) for slot in range(depth)]
    # Columns of one fed tensor have different limits, so only a single column is checked on the host.
    picked = [
        site.program.index(v, size, site.node, checked=depth == 1) for v, size in zip(values, extents, strict=True)
    ]
    return (*at[:batch], *picked, *at[outer:])


def writable_copy(site: Site, source: Tensor, output: int) -> tuple[Tensor, Buffer, Shape]:
    """An output that starts as `source`, with its buffer and that buffer's layout.

    If `source` is state, perhaps with rows added, and the output is its next value, it is the state's own memory.
    """
    program, (axis, (old, *added)) = site.program, source.parts or (0, (source,))
    cache = old.cache
    if cache and cache.successor is site.node.outputs[output] and old.uses == source.uses == 1:
        start = old.shape[axis]
        for part in added:
            program.copy(
                program.inline(part), cache.buffer, cache.capacity, with_axis([0] * len(old.shape), axis, start)
            )
            start = start + part.shape[axis]
        result = from_buffer(cache.buffer, source.shape, source.dtype, cache.capacity)
        result.cache = cache
        return result, cache.buffer, cache.capacity
    result, buffer = program.result(source.shape, source.dtype)
    program.copy(program.inline(source), buffer)
    return result, buffer, source.shape


def _scatter(
    site: Site, updates: Tensor, destination: Callable[[Index], Index], indices: Tensor | None, meeting: Sequence[int]
) -> Tensor:
    """Updates that differ only along the axes `meeting` may fall on one element."""
    reduction, program = site.op.attr("reduction", "none"), site.program
    if site.op.attr("mode", "linear") != "linear" or (reduction != "none" and site.dtype in scalar.BYTES):
        raise Unsupported("no kernel scatters in a circle, or reduces bytes")
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise Unsupported(f"no kernel scatters with the reduction {reduction!r}")
    for tensor in filter(None, (updates, indices)):
        program.inline(tensor)
    result, buffer, layout = writable_copy(site, site.input(0), 0)

    def stores(at: Index) -> list[Store]:
        offset, value = expr.ravel(destination(at), layout), updates.at(at)
        if reduction != "none":
            value = scalar.apply(reduction.capitalize(), scalar.load(buffer, offset, value.kind), value)
        return [Store(buffer, offset, value)]

    if updates.count == 0:
        return result
    if reduction == "none":
        kernel = map_kernel(site.node.op_type, updates.count, lambda i: stores(expr.unravel(i, updates.shape)))
    else:
        rows = Rows(updates.shape, meeting)
        update = writer({"lane": rows.count, "turn": rows.width}, lambda *at: stores(rows.index(*at)), "")
        kernel = Kernel(
            "portable/in_order.wgsl", site.node.op_type, expr.ceil_div(rows.count, 64), 64, {"update": update}
        )
        kernel.sizes, kernel.loop_turns = {"LANES": rows.count, "TURNS": rows.width}, rows.width + 1
    program.steps.append(kernel)
    return result


def _overlaid(site: Site, axis: int, places: Sequence[int]) -> Tensor | None:
    """A scatter to evenly spaced whole slices, which is what assigning to a slice exports as, needs no launch."""
    source, updates, extent = site.input(0), site.input(2), site.shape[axis]
    if site.op.attr("reduction", "none") != "none" or not isinstance(extent, int) or source.cache or not places:
        return None
    first, step = places[0], places[1] - places[0] if len(places) > 1 else 1
    even = step > 0 and list(places) == list(range(first, places[-1] + 1, step))
    if not even or first < 0 or places[-1] >= extent or updates.shape != with_axis(site.shape, axis, len(places)):
        return None

    def at(index: Index) -> Scalar:
        slot = expr.minimum(expr.maximum(index[axis] - first, 0) // step, len(places) - 1)
        hit = scalar.apply("Equal", scalar.dim(first + slot * step), scalar.dim(index[axis]))
        return scalar.select(hit, lambda: updates.at(with_axis(index, axis, slot)), lambda: source.at(index))

    return site.moved(at, [source, updates])


def _scatter_elements(site: Site) -> Tensor:
    axis, indices = site.op.axis(site.op.attr("axis", 0)), site.input(1)
    place = indices.flat() if indices.count != 0 else None
    if place and place.op == "constant" and (overlaid := _overlaid(site, axis, [place.data])):
        return overlaid
    return _scatter(site, site.input(2), partial(_element_index, site), site.input(1), [axis])


def _scatter_nd(site: Site) -> Tensor:
    places = site.input(1).array
    if places is not None and places.shape[1:] == (1,) and (overlaid := _overlaid(site, 0, places[:, 0].tolist())):
        return overlaid
    return _scatter(site, site.input(2), partial(_nd_index, site), site.input(1), range(len(site.op.shape(1)) - 1))


def _one_hot(site: Site) -> Tensor:
    picks, values, axis = site.input(0), site.input(2), site.op.axis(site.op.attr("axis", -1), len(site.shape))

    def at(index: Index) -> Scalar:
        picked = scalar.convert(picks.at((*index[:axis], *index[axis + 1 :])), "i")
        ends = (scalar.apply("Equal", picked, scalar.dim(index[axis] - shift)) for shift in (0, site.shape[axis]))
        return scalar.apply("Where", scalar.apply("Or", *ends), values.at((1,)), values.at((0,)))

    return site.moved(at, [picks, values])


def _tensor_scatter(site: Site) -> Tensor:
    axis, starts = site.op.axis(site.op.attr("axis", -2)), site.optional(2)

    def destination(at: Index) -> Index:
        start = starts.at(at[:1]) if starts else scalar.dim(0)
        return with_axis(at, axis, scalar.as_index(start + scalar.dim(at[axis]), site.shape[axis]))

    return _scatter(site, site.input(1), destination, starts, ())


def _range(site: Site) -> Tensor:
    start, step, kind = site.input(0), site.input(2), kind_of(site.dtype)

    def at(index: Index) -> Scalar:
        return start.reshaped((), ()) + scalar.convert(scalar.dim(index[0]), kind) * step.reshaped((), ())

    return site.computed(at, [])


def _constant_of_shape(site: Site) -> Tensor:
    fill = site.op.attr("value")
    value = scalar.constant(0 if fill is None else fill.numpy().reshape(()), kind_of(site.dtype))
    return site.moved(lambda _: value, [])


def _pad(site: Site) -> Tensor:
    source, fill, mode = site.input(0), site.optional(2), site.op.attr("mode", "constant")
    if mode not in ("constant", "edge"):
        raise Unsupported(f"no kernel pads in {mode} mode")
    amounts = pad_amounts(site.op)

    def filler() -> Scalar:
        return fill.reshaped((), ()) if fill else scalar.constant(site.op.attr("value", 0), kind_of(site.dtype))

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

    padded, changed = site.moved(at, [source, fill]), [axis for axis, pair in enumerate(amounts) if pair != (0, 0)]
    if len(changed) == 1 and mode == "constant":
        (axis,), (before, after) = changed, amounts[changed[0]]
        if before == 0 and site.program.dims.holds(after):
            padded.parts = axis, (source, Tensor(with_axis(site.shape, axis, after), site.dtype, lambda _: filler()))
    return padded


def _trilu(site: Site) -> Tensor:
    source, diagonal = site.input(0), site.optional(1)

    def at(index: Index) -> Scalar:
        offset = diagonal.reshaped((), ()) if diagonal else scalar.dim(0)
        row = "GreaterOrEqual" if site.op.attr("upper", 1) else "LessOrEqual"
        kept = scalar.apply(row, scalar.dim(index[-1] - index[-2]), offset)
        return scalar.apply("Where", kept, source.at(index), scalar.constant(0, kind_of(site.dtype)))

    return site.moved(at, [source, diagonal])


LOWERINGS: dict[str, Lowering] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "GatherElements": lambda site: _gathering(site, partial(_element_index, site)),
    "GatherND": lambda site: _gathering(site, partial(_nd_index, site)),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "Trilu": _trilu,
}
