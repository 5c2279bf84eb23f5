"""Reading a tensor where it lies, also when it is made of several pieces. Its last axis holds the channels of a row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.tensor import Tensor, pick
from runtime.plan.ir.vectors import LANES


class Run(NamedTuple):
    """Neighboring channels that come from one piece."""

    start: int
    width: int


def _any_index(tensor: Tensor) -> Index:
    return tuple(expr.index(f"i{axis}", size) for axis, size in enumerate(tensor.shape))


def _cuts(tensor: Tensor) -> Iterator[int]:
    """The channels at which an element's expression turns from one piece to the next."""
    at = _any_index(tensor)
    for value in scalar.walk(tensor.at(at)):
        if value.op != "Less":
            continue
        position, length = map(scalar.as_dim, value.args)
        if position is not None and length is not None and isinstance(cut := length - position + at[-1], int):
            yield cut


def runs_of(tensors: Sequence[Tensor], channels: int) -> tuple[Run, ...]:
    """The channels, cut wherever one of the tensors is, unless that is inside a vector."""
    cuts = {cut for tensor in tensors if tensor.count != 0 for cut in _cuts(tensor)}
    inner = sorted(cut for cut in cuts if 0 < cut < channels and cut % LANES == 0)
    if not inner:
        return (Run(0, channels),)
    runs: list[Run] = []
    for start, end in pairwise([0, *inner, channels]):  # a piece may itself be joined from pieces
        pieces = [narrowed(tensor, Run(start, end - start)) for tensor in tensors]
        runs += [Run(start + run.start, run.width) for run in runs_of(pieces, end - start)]
    return tuple(runs)


def narrowed(tensor: Tensor, run: Run) -> Tensor:
    """Those channels of a tensor."""
    if run.width == tensor.shape[-1]:
        return tensor
    axis, parts = tensor.parts or (0, ())
    if axis == len(tensor.shape) - 1:
        start = run.start
        for part, width in zip(parts, expr.fixed(part.shape[-1] for part in parts), strict=True):
            if 0 <= start <= width - run.width:
                return narrowed(part, Run(start, run.width))
            start -= width
        parts = ()
    shape = (*tensor.shape[:-1], run.width)
    view = Tensor(shape, tensor.dtype, lambda at: tensor.at((*at[:-1], run.start + at[-1])), (tensor,))
    view.label = tensor.label
    view.parts = (axis, tuple(narrowed(part, run) for part in parts)) if parts else None
    return view


def _is_addressable(program: Program, tensor: Tensor) -> bool:
    """Whether each row lies in one buffer, from a multiple of 16 bytes on, or is zeros."""
    at = _any_index(tensor)
    element = tensor.at(at)
    if element.op != "load":
        return element is scalar.constant(0)
    buffer, offset = element.data
    if buffer.dtype != program.target.storage(tensor.dtype):
        return False
    if program.stacking and not program.stacking.is_aligned(buffer):
        return False
    channel = at[-1]
    row_start = offset - channel
    is_aligned = all(coefficient % LANES == 0 for coefficient in expr.terms(row_start).values())
    return is_aligned and not expr.mentions([row_start], channel)


def stored_element(program: Program, tensor: Tensor, at: Index, *, as_address: bool) -> Scalar:
    """An element, or where it lies, which is 0 for zeros. A computed or unaligned piece goes to memory first."""
    axis, parts = tensor.parts or (0, ())
    cuts_vectors = axis == len(at) - 1 and any(part.shape[-1] % LANES != 0 for part in parts)
    if parts and not cuts_vectors:

        def inside(part: Tensor, position: Dim) -> Scalar:
            return stored_element(program, part, with_axis(at, axis, position), as_address=as_address)

        return pick(at[axis], [(part.shape[axis], partial(inside, part)) for part in parts if part.count != 0])
    if not _is_addressable(program, tensor):
        stored, buffer = program.result(tensor.shape, tensor.dtype)
        program.copy(program.inline(tensor), buffer)
        tensor.read_from(stored)
    if not as_address:
        return tensor.at(at)
    # A constant would give the number itself for an index that is known, so its load is made first.
    variables = _any_index(tensor)
    position = scalar.Substitution(dict(zip(map(expr.as_atom, variables), at, strict=True)), lambda *_: None)
    return scalar.address(position.scalar(tensor.at(variables)))
