"""Outputs that start as a copy of an input, and are then overwritten in part."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from runtime.graph.expr import Dim, Shape
from runtime.graph.views import with_axis
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import LoweringContext


@dataclass(frozen=True)
class WritableTensor:
    """A tensor whose element at `index` a kernel may overwrite, at offset `ravel(index, layout)` of `buffer`."""

    tensor: Tensor
    buffer: Buffer
    layout: Shape


def copy_end_to_end(
    program: Program, pieces: Iterable[Tensor], *, buffer: Buffer, layout: Shape, axis: int, start: Dim = 0
) -> None:
    """Write `pieces` one after another along `axis` of a buffer, from position `start` on."""
    for piece in pieces:
        corner = with_axis([0] * len(layout), axis, start)
        program.copy(program.inline(piece), buffer, layout, corner)
        start = start + piece.shape[axis]


def append_in_place(program: Program, state: Tensor, pieces: Iterable[Tensor], *, axis: int, shape: Shape) -> Tensor:
    """Write `pieces` behind `state` in its own memory. Returns the whole, which has `shape`."""
    cache = state.cache
    assert cache is not None
    copy_end_to_end(program, pieces, buffer=cache.buffer, layout=cache.capacity, axis=axis, start=state.shape[axis])
    result = from_buffer(cache.buffer, shape, state.dtype, cache.capacity)
    result.cache = cache
    return result


def writable_copy(ctx: LoweringContext, source: Tensor, *, output: int, appends: bool = False) -> WritableTensor:
    """The node's output number `output`, which starts as `source`.

    If `source` is state, perhaps with rows appended, and the output is its next value, it is the state's own memory.
    `appends` promises that only the new tokens' rows are written, which are read no more if those are taken back.
    """
    program = ctx.program
    axis, (first, *appended) = source.parts or (0, (source,))
    cache = first.cache
    is_private = first.uses == source.uses == 1
    if cache and cache.successor is ctx.node.outputs[output] and is_private and (appends or not cache.is_tentative):
        result = append_in_place(program, first, appended, axis=axis, shape=source.shape)
        return WritableTensor(result, cache.buffer, cache.capacity)
    result, buffer = program.result(source.shape, source.dtype)
    program.copy(program.inline(source), buffer)
    return WritableTensor(result, buffer, source.shape)
