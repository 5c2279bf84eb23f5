"""Layout ops as index maps. One rule per op gives its shape, folds its constants and lets others follow its axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from runtime.graph import expr
from runtime.graph.dims import Mismatch, is_resolved
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index, Op, Unknown

_TO_THE_END = 2**31 - 1  # a slice bound this large means "to the end"
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


class View(NamedTuple):
    """One output of a layout op."""

    shape: Shape
    source_index: Callable[[Index], Index]  # from an index into the output to one into the op's first input


def reshaped(at: Index, shape: Shape, source: Shape) -> Index:
    """Index `at` of `shape`, in a tensor of shape `source` with the same row-major order."""
    result: list[Dim] = [0] * len(source)
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    source_axes = [axis for axis, dim in enumerate(source) if dim != 1]
    for end in (0, -1):  # leading and trailing axes that both shapes share need no division
        while axes and source_axes and shape[axes[end]] == source[source_axes[end]]:
            result[source_axes.pop(end)] = at[axes.pop(end)]
    offset = expr.ravel([at[axis] for axis in axes], [shape[axis] for axis in axes])
    positions = expr.unravel(offset, [source[axis] for axis in source_axes])
    for axis, position in zip(source_axes, positions, strict=True):
        result[axis] = position
    return tuple(result)


def broadcast_index(at: Index, shape: Shape, source: Shape) -> Index:
    """Index `at` of `shape`, in an operand of shape `source` that is broadcast to it."""
    skip = len(shape) - len(source)
    result: list[Dim] = []
    for position, dim, source_dim in zip(at[skip:], shape[skip:], source, strict=True):
        if source_dim == 1:
            result.append(0)
        elif source_dim == dim:
            result.append(position)
        else:  # only a run can tell whether it is 1 or `dim`
            result.append(expr.clamp(position, source_dim))
    return tuple(result)


def with_axis(at: Sequence[Dim], axis: int, position: Dim) -> Index:
    """An index or a shape with one entry replaced."""
    return (*at[:axis], position, *at[axis + 1 :])


def _reshape_to(op: Op, dims: Sequence[Dim]) -> list[View]:
    shape = tuple(dims)
    source = op.shape()
    return [View(shape, lambda at: reshaped(at, shape, source))]


def _reshape(op: Op) -> list[View]:
    source = op.shape()
    dims = op.values(1)
    if not op.attr("allowzero", 0):
        if any(dim == 0 for dim in dims[len(source) :]):
            raise Mismatch(f"cannot reshape {list(source)} to {dims}")
        dims = [source[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
        if -1 in dims:
            dims = [_copied_if_zero(dim, source, axis) for axis, dim in enumerate(dims)]
    may_guess = op.attr("allowzero", 0) and 0 in source
    is_ambiguous = dims.count(-1) > 1 or (-1 in dims and 0 in dims and not may_guess)
    if is_ambiguous or any(isinstance(dim, int) and dim < -1 for dim in dims):
        raise Mismatch(f"cannot reshape {list(source)} to {dims}")
    dims = [_remaining_size(dims, source) if dim == -1 else dim for dim in dims]
    _require_same_size(op, dims, source)
    return _reshape_to(op, dims)


def _remaining_size(dims: Sequence[Dim], source: Shape) -> Dim:
    """What the -1 in `dims` stands for. Beside a 0 ONNX leaves that open, and onnxruntime leaves out the zeros."""
    if 0 in dims:
        source = tuple(dim for dim in source if dim != 0)
    return expr.product(source) // expr.product(dim for dim in dims if dim not in (0, -1))


def _copied_if_zero(dim: Dim, source: Shape, axis: int) -> Dim:
    """A computed size of 0 copies the input's too. Beside a -1 that runs, even if the input is not empty then."""
    if isinstance(dim, int) or axis >= len(source) or expr.nonnegative(dim - 1) or not is_resolved((dim, *source)):
        return dim
    is_empty_with_it = expr.divide(expr.product(source), dim)[1] == 0
    return dim if is_empty_with_it else dim + source[axis] * (1 - expr.minimum(dim, 1))


def _require_same_size(op: Op, shape: Sequence[Dim], source: Shape) -> None:
    """The dimensions that both shapes have cancel first, which leaves a simpler equation.

    One that may be 0 stays if the equation is about it, or else `n * n == 8 * n` would be taken to mean that n is 8.
    """
    dims = list(shape)
    source_dims = list(source)
    may_be_zero = []
    for dim in shape:
        if dim in source_dims and dim != 0:
            dims.remove(dim)
            source_dims.remove(dim)
            if not expr.nonnegative(dim - 1):
                may_be_zero.append(dim)
    kept = [dim for dim in may_be_zero if expr.symbols(dim) & expr.symbols(*dims, *source_dims)]
    dims += kept
    source_dims += kept
    op.dims.equal(expr.product(dims), expr.product(source_dims))


def _flatten(op: Op) -> list[View]:
    source = op.shape()
    axis = op.attr("axis", 1)
    return _reshape_to(op, [expr.product(source[:axis]), expr.product(source[axis:])])


def _squeeze(op: Op) -> list[View]:
    source = op.shape()
    given = op.ints(1, "axes")
    if given is None:
        return _squeeze_all(op)
    axes = {op.axis(axis) for axis in given}
    for axis in axes:
        op.dims.equal(source[axis], 1)
    return _reshape_to(op, [dim for axis, dim in enumerate(source) if axis not in axes])


def _squeeze_all(op: Op) -> list[View]:
    source = op.shape()
    stays = [op.dims.holds(dim - 2) or dim == 0 for dim in source]
    dims = []
    for dim, dim_stays in zip(source, stays, strict=True):
        if dim_stays:
            dims.append(dim)
        elif op.dims.holds(1 - dim) is None:  # it may or may not be 1
            raise Unknown
    return _reshape_to(op, dims)


def _unsqueeze(op: Op) -> list[View]:
    dims = list(op.shape())
    given = op.ints(1, "axes") or []
    rank = len(dims) + len(given)
    for axis in sorted(op.axis(axis, rank) for axis in given):
        dims.insert(axis, 1)
    return _reshape_to(op, dims)


def _transpose(op: Op) -> list[View]:
    source = op.shape()
    axes = range(len(source))
    order = list(op.attr("perm", axes[::-1]))
    if sorted(order) != list(axes):
        raise Mismatch(f"{order} is not a permutation of {len(source)} axes")
    shape = tuple(source[axis] for axis in order)
    inverse = [order.index(axis) for axis in axes]
    return [View(shape, lambda at: tuple(at[axis] for axis in inverse))]


def _expand(op: Op) -> list[View]:
    source = op.shape()
    shape = op.dims.broadcast(source, tuple(op.values(1)))
    return [View(shape, lambda at: broadcast_index(at, shape, source))]


def _tile(op: Op) -> list[View]:
    source = op.shape()
    shape = tuple(dim * count for dim, count in zip(source, op.values(1), strict=True))

    def source_index(at: Index) -> Index:
        return tuple(position % dim if dim != 0 else 0 for position, dim in zip(at, source, strict=True))

    return [View(shape, source_index)]


def _slice_bound(op: Op, bound: Dim, extent: Dim, step: int) -> Dim:
    """A start or an end, counted from the front and clamped to the axis."""
    low = 0 if step > 0 else -1
    high = extent + low
    if isinstance(bound, int) and abs(bound) >= _TO_THE_END:
        return high if bound > 0 else low
    from_front = op.dims.holds(bound)
    if from_front is None:
        raise Unknown
    return op.dims.resolve(expr.minimum(bound, high) if from_front else expr.maximum(bound + extent, low))


def _slice(op: Op) -> list[View]:
    source = op.shape()
    starts = op.ints(1, "starts") or []
    ends = op.ints(2, "ends") or []
    axes = op.ints(3, "axes") or range(len(starts))
    steps = op.ints(4) or [1] * len(starts)
    shape = list(source)
    offsets: list[Dim] = [0] * len(source)
    strides = [1] * len(source)
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if not isinstance(step, int):
            raise Unknown
        if step == 0:
            raise Mismatch("a slice cannot have step 0")
        axis = op.axis(given)
        start = _slice_bound(op, start, source[axis], step)
        end = _slice_bound(op, end, source[axis], step)
        if step < 0:
            start = expr.clamp(start, source[axis]) if source[axis] != 0 else end
        distance = end - start if step > 0 else start - end
        shape[axis] = expr.ceil_div(expr.maximum(distance, 0), abs(step))
        offsets[axis] = start
        strides[axis] = step

    def source_index(at: Index) -> Index:
        return tuple(offset + position * stride for position, offset, stride in zip(at, offsets, strides, strict=True))

    return [View(tuple(shape), source_index)]


def _split(op: Op) -> list[View]:
    source = op.shape()
    axis = op.axis(op.attr("axis", 0))
    count = len(op.node.outputs)
    even = expr.ceil_div(source[axis], count)
    sizes = op.ints(1, "split") or [even] * (count - 1) + [source[axis] - even * (count - 1)]
    op.dims.equal(sum(sizes), source[axis])

    def piece(start: Dim, size: Dim) -> View:
        return View(with_axis(source, axis, size), lambda at: with_axis(at, axis, at[axis] + start))

    return [piece(sum(sizes[:slot]), size) for slot, size in enumerate(sizes)]


def _gather(op: Op) -> list[View] | None:
    """A Gather is a view when its indices are one known number, or `first + arange(n) // repeats * step`."""
    source = op.shape()
    axis = op.axis(op.attr("axis", 0))
    indices = op.fact(1).contents
    if indices is None or indices.size == 0 or indices.ndim > 1 or (indices.dtype == object and indices.size > 1):
        return None
    first = indices.reshape(-1).tolist()[0]
    step = 0
    repeats = 1
    if indices.size > 1:
        repeats = int(np.argmax(indices != first)) or indices.size
        step = int(indices[repeats % indices.size]) - first
        if indices.min() < 0 or not np.array_equal(indices, first + np.arange(indices.size) // repeats * step):
            return None
    from_front = op.dims.holds(first)
    if from_front is None:
        return None
    if not from_front:
        first = first + source[axis]
    last = first + (indices.size - 1) // repeats * step
    for index in (first, last):
        if op.dims.holds(index) is False or op.dims.holds(source[axis] - 1 - index) is False:
            raise Mismatch(f"index {index} is outside an axis of {source[axis]}")
    shape = (*source[:axis], *indices.shape, *source[axis + 1 :])
    if indices.ndim == 0:
        return [View(shape, lambda at: (*at[:axis], first, *at[axis:]))]
    return [View(shape, lambda at: with_axis(at, axis, first + at[axis] // repeats * step))]


# A rule gives None for a node that is not a view after all.
VIEWS: dict[str, Callable[[Op], list[View] | None]] = {
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda op: _reshape_to(op, op.shape()),
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
