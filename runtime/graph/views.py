"""Layout ops as index maps. One rule per op gives its shape, folds its constants and lets others follow its axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index, Op, Unknown

IndexMap = Callable[[Index], Index]
View = tuple[Shape, IndexMap]

_ENDLESS = 2**31 - 1  # a slice bound this large means "to the end"
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


def reshaped(at: Index, shape: Shape, source: Shape) -> Index:
    """Index `at` of `shape`, in a tensor of shape `source` with the same row-major order."""
    result: list[Dim] = [0] * len(source)
    ours, theirs = ([axis for axis, dim in enumerate(dims) if dim != 1] for dims in (shape, source))
    for end in (0, -1):  # axes that both shapes share need no division
        while ours and theirs and shape[ours[end]] == source[theirs[end]]:
            result[theirs.pop(end)] = at[ours.pop(end)]
    offset = expr.ravel([at[axis] for axis in ours], [shape[axis] for axis in ours])
    for axis, position in zip(theirs, expr.unravel(offset, [source[axis] for axis in theirs]), strict=True):
        result[axis] = position
    return tuple(result)


def broadcast_index(at: Index, shape: Shape, source: Shape) -> Index:
    """Index `at` of `shape`, in an operand of shape `source` that is broadcast to it."""
    skip = len(shape) - len(source)
    return tuple(
        0 if own == 1 else position if own == full else expr.clamp(position, own)
        for position, full, own in zip(at[skip:], shape[skip:], source, strict=True)
    )


def with_axis(at: Sequence[Dim], axis: int, position: Dim) -> Index:
    return (*at[:axis], position, *at[axis + 1 :])


def _as(op: Op, dims: Sequence[Dim]) -> list[View]:
    shape, source = tuple(dims), op.shape()
    return [(shape, lambda at: reshaped(at, shape, source))]


def _reshape(op: Op) -> list[View]:
    source, dims = op.shape(), op.values(1)
    if not op.attr("allowzero", 0):
        if any(dim == 0 for dim in dims[len(source) :]):
            raise Mismatch(f"cannot reshape {list(source)} to {dims}")
        dims = [source[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
    size, known = expr.product(source), expr.product(dim for dim in dims if dim != -1)
    if dims.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in dims) or (-1 in dims and known == 0):
        raise Mismatch(f"cannot reshape {list(source)} to {dims}")
    dims = [size // known if dim == -1 else dim for dim in dims]
    ours, theirs = list(dims), list(source)
    for dim in dims:
        if dim in theirs and dim != 0:
            ours.remove(dim)
            theirs.remove(dim)
    op.dims.equal(expr.product(ours), expr.product(theirs))
    return _as(op, dims)


def _flatten(op: Op) -> list[View]:
    source, axis = op.shape(), op.attr("axis", 1)
    return _as(op, [expr.product(source[:axis]), expr.product(source[axis:])])


def _squeeze(op: Op) -> list[View]:
    source, given = op.shape(), op.ints(1, "axes")
    if given is None:
        longer = [op.dims.holds(dim - 2) or dim == 0 for dim in source]
        if any(not long and op.dims.holds(1 - dim) is None for dim, long in zip(source, longer, strict=True)):
            raise Unknown
        return _as(op, [dim for dim, long in zip(source, longer, strict=True) if long])
    axes = {op.axis(axis) for axis in given}
    for axis in axes:
        op.dims.equal(source[axis], 1)
    return _as(op, [dim for axis, dim in enumerate(source) if axis not in axes])


def _unsqueeze(op: Op) -> list[View]:
    dims, given = list(op.shape()), op.ints(1, "axes") or []
    for axis in sorted(op.axis(axis, len(dims) + len(given)) for axis in given):
        dims.insert(axis, 1)
    return _as(op, dims)


def _transpose(op: Op) -> list[View]:
    source = op.shape()
    order = list(op.attr("perm", range(len(source))[::-1]))
    if sorted(order) != list(range(len(source))):
        raise Mismatch(f"{order} is not a permutation of {len(source)} axes")
    return [(tuple(source[axis] for axis in order), lambda at: tuple(at[order.index(a)] for a in range(len(order))))]


def _expand(op: Op) -> list[View]:
    source = op.shape()
    shape = op.dims.broadcast(source, tuple(op.values(1)))
    return [(shape, lambda at: broadcast_index(at, shape, source))]


def _tile(op: Op) -> list[View]:
    source = op.shape()
    shape = tuple(dim * count for dim, count in zip(source, op.values(1), strict=True))
    return [(shape, lambda at: tuple(i % dim if dim != 0 else 0 for i, dim in zip(at, source, strict=True)))]


def _slice_bound(op: Op, bound: Dim, extent: Dim, step: int) -> Dim:
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return high if bound > 0 else low
    forward = op.dims.holds(bound)
    if forward is None:
        raise Unknown
    return op.dims.resolve(expr.minimum(bound, high) if forward else expr.maximum(bound + extent, low))


def _slice(op: Op) -> list[View]:
    source, starts, ends = op.shape(), op.ints(1, "starts") or [], op.ints(2, "ends") or []
    axes, steps = op.ints(3, "axes") or range(len(starts)), op.ints(4) or [1] * len(starts)
    shape = list(source)
    lines: list[tuple[Dim, int]] = [(0, 1)] * len(source)
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if not isinstance(step, int):
            raise Unknown
        if step == 0:
            raise Mismatch("a slice cannot have step 0")
        axis = op.axis(given)
        start, end = (_slice_bound(op, bound, source[axis], step) for bound in (start, end))
        if step < 0:
            start = expr.clamp(start, source[axis]) if source[axis] != 0 else end
        shape[axis] = expr.ceil_div(expr.maximum(end - start if step > 0 else start - end, 0), abs(step))
        lines[axis] = (start, step)
    return [(tuple(shape), lambda at: tuple(start + i * step for i, (start, step) in zip(at, lines, strict=True)))]


def _split(op: Op) -> list[View]:
    source, axis, count = op.shape(), op.axis(op.attr("axis", 0)), len(op.node.outputs)
    even = expr.ceil_div(source[axis], count)
    sizes = op.ints(1, "split") or [even] * (count - 1) + [source[axis] - even * (count - 1)]
    op.dims.equal(sum(sizes), source[axis])

    def piece(start: Dim, size: Dim) -> View:
        return with_axis(source, axis, size), lambda at: with_axis(at, axis, at[axis] + start)

    return [piece(sum(sizes[:slot]), size) for slot, size in enumerate(sizes)]


def gather_view(op: Op) -> list[View] | None:
    """A Gather is a view when its indices are one known number, or count evenly with each repeated alike."""
    source, axis, picks = op.shape(), op.axis(op.attr("axis", 0)), op.fact(1).contents
    if picks is None or picks.size == 0 or picks.ndim > 1 or (picks.dtype == object and picks.size > 1):
        return None
    first = picks.reshape(-1).tolist()[0]
    step, run = 0, picks.size
    if picks.size > 1:
        run = int(np.argmax(picks != first)) or picks.size
        step = int(picks[run % picks.size]) - first
        if picks.min() < 0 or not np.array_equal(picks, first + np.arange(picks.size) // run * step):
            return None
    forward = op.dims.holds(first)
    if forward is None:
        return None
    first = first if forward else first + source[axis]
    for pick in (first, first + (picks.size - 1) // run * step):
        if op.dims.holds(pick) is False or op.dims.holds(source[axis] - 1 - pick) is False:
            raise Mismatch(f"index {pick} is outside an axis of {source[axis]}")
    shape = (*source[:axis], *picks.shape, *source[axis + 1 :])
    if picks.ndim == 0:
        return [(shape, lambda at: (*at[:axis], first, *at[axis:]))]
    return [(shape, lambda at: with_axis(at, axis, first + at[axis] // run * step))]


VIEWS: dict[str, Callable[[Op], list[View] | None]] = {
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": gather_view,
    "Identity": lambda op: _as(op, op.shape()),
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
