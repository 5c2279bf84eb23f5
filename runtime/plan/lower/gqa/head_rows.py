"""Queries, keys and values that attention reads where they lie, such as side by side in the result of one matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.plan.ir import scalar
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor, from_buffer


@dataclass(frozen=True, kw_only=True)
class HeadRows:
    """A buffer as rows of one head's channels. The steps count rows."""

    buffer: Buffer
    head_size: int
    first: int
    request_step: Dim
    head_step: Dim
    token_step: int
    is_ready_early = False  # an earlier kernel of the step may write it

    def _row(self, b: Dim, head: Dim, token: Dim) -> Dim:
        return self.first + b * self.request_step + head * self.head_step + token * self.token_step

    def row(self, b: Dim, head: Dim, token: Dim) -> Scalar:
        return scalar.dim(self._row(b, head, token))

    def read(self, b: Dim, head: Dim, token: Dim, d: Dim) -> Scalar:
        return scalar.load(self.buffer, self._row(b, head, token) * self.head_size + d)


class GivenHeads(NamedTuple):
    queries: HeadRows
    keys: HeadRows
    values: HeadRows


def given_heads(program: Program, tensors: Sequence[Tensor], head_size: int) -> GivenHeads:
    """Each tensor is `[batch, tokens, heads * size]` or `[batch, heads, tokens, size]`. Queries are the former.

    Only what is not yet in memory is put there.
    """
    for tensor in tensors:
        program.inline(tensor)
    if not all(_rows_in_memory(program, tensor, head_size) for tensor in tensors):
        _store_side_by_side(program, tensors)
    queries, keys, values = tensors
    return GivenHeads(
        _rows(program, queries, head_size, by_token=True),
        _rows(program, keys, head_size, by_token=False),
        _rows(program, values, head_size, by_token=False),
    )


def _rows(program: Program, tensor: Tensor, head_size: int, *, by_token: bool) -> HeadRows:
    """With `by_token`, a token's heads must be neighbors, and each request must follow the one before."""
    rows = _rows_in_memory(program, tensor, head_size)
    if rows and (not by_token or _is_by_token(rows, tensor)):
        return rows
    buffer = program.materialize(tensor)
    if len(tensor.shape) == 4:
        _, heads, tokens, _ = tensor.shape
        return HeadRows(
            buffer=buffer, head_size=head_size, first=0, request_step=heads * tokens, head_step=tokens, token_step=1
        )
    (heads,) = expr.fixed([tensor.shape[2] // head_size])
    request_step = tensor.shape[1] * heads
    return HeadRows(
        buffer=buffer, head_size=head_size, first=0, request_step=request_step, head_step=1, token_step=heads
    )


def _is_by_token(rows: HeadRows, tensor: Tensor) -> bool:
    batch, tokens, width = tensor.shape
    (heads,) = expr.fixed([width // rows.head_size])
    are_neighbors = (heads == 1 or rows.head_step == 1) and rows.first + heads <= rows.token_step
    return are_neighbors and (batch == 1 or rows.request_step == tokens * rows.token_step)


def _rows_in_memory(program: Program, tensor: Tensor, head_size: int) -> HeadRows | None:
    """The rows, if the tensor's elements are loads of its own type at even steps."""
    if len(tensor.shape) == 4:
        batch, heads, tokens, _ = tensor.shape
    else:
        batch, tokens, width = tensor.shape
        heads = width // head_size
    indices = (expr.index("b", batch), expr.index("h", heads), expr.index("t", tokens))
    b, h, t = indices
    d = expr.index("d", head_size)
    element = tensor.at((b, h, t, d) if len(tensor.shape) == 4 else (b, t, h * head_size + d))
    if element.op != "load" or element.data[0].dtype != program.target.storage(tensor.dtype):
        return None
    buffer, offset = element.data
    row, remainder = expr.divide(offset - d, head_size)
    if remainder != 0 or buffer.paged_offset:
        return None

    origin = {expr.as_atom(index): 0 for index in indices if index != 0}
    first = expr.substitute(row, origin)
    steps = [expr.substitute(row, origin | {expr.as_atom(index): 1}) - first if index != 0 else 0 for index in indices]
    request_step, head_step, token_step = steps
    if tokens == 1:
        token_step = request_step or expr.divide(buffer.count, head_size)[0]
    if not isinstance(first, int) or not isinstance(token_step, int) or token_step < 1:
        return None
    is_even = row == first + b * request_step + h * head_step + t * token_step
    if not is_even or any(symbol.end is not None for symbol in expr.symbols(request_step, head_step)):
        return None
    if expr.divide(buffer.count, token_step * head_size)[1] != 0:  # the copy engine sees whole tokens only
        return None
    return HeadRows(
        buffer=buffer,
        head_size=head_size,
        first=first,
        request_step=request_step,
        head_step=head_step,
        token_step=token_step,
    )


def _store_side_by_side(program: Program, tensors: Sequence[Tensor]) -> None:
    """If the tensors are computed from the columns of one matrix, as by adding their biases, store them as one too.

    That is a single map of the whole matrix, which the matmul that made it can take as its epilogue.
    """
    row_shape = tensors[0].shape[:-1]
    if any(tensor.shape[:-1] != row_shape for tensor in tensors):
        return
    stride = sum(expr.fixed(tensor.shape[-1] for tensor in tensors))
    sources = [_source_columns(tensor, stride) for tensor in tensors]
    parts = sorted(
        ((source, tensor) for source, tensor in zip(sources, tensors, strict=True) if source), key=lambda p: p[0].first
    )
    if len(parts) < len(tensors) or len({source.matrix for source, _ in parts}) > 1:
        return
    ends = [source.first + tensor.shape[-1] for source, tensor in parts]
    if [0, *ends] != [*(source.first for source, _ in parts), stride]:
        return
    matrix = parts[0][0].matrix
    shape = (*row_shape, stride)
    dtype = tensors[0].dtype
    unit = math.gcd(*expr.fixed(ends))  # so that the columns of a vector share their comparisons

    biases = [_added_constant(tensor, matrix) for _, tensor in parts]

    def element(at: Index) -> Scalar:
        own_sum = scalar.load(matrix, expr.ravel(at, shape))
        if all(biases):  # one load, in place of one for each tensor
            arrays = [array for bias in filter(None, biases) for array in bias.parts]
            return own_sum + scalar.load(program.constant_buffer(arrays, dtype), at[-1])
        same_sum = scalar.Substitution({}, lambda buffer, _offset: own_sum if buffer is matrix else None)
        column = at[-1]
        result = None
        for source, tensor in parts:
            width = tensor.shape[-1]
            value = same_sum.scalar(tensor.at((*at[:-1], (column + -source.first % width) % width)))
            is_earlier = scalar.less(column // unit, source.first // unit)
            result = scalar.apply("Where", is_earlier, result, value) if result else value
        assert result is not None
        return result

    buffer = program.scratch(dtype, expr.product(shape))
    program.copy(Tensor(shape, dtype, element, label="projection biases"), buffer)
    stored = from_buffer(buffer, shape, dtype)
    for source, tensor in parts:
        tensor.read_from(_columns(stored, source.first, tensor))


class _SourceColumns(NamedTuple):
    matrix: Buffer
    first: int


def _source_columns(tensor: Tensor, stride: int) -> _SourceColumns | None:
    """The matrix of `stride` columns, if each element reads its own row and column of that, and no other scratch."""
    at = tuple(expr.index(f"i{axis}", extent) for axis, extent in enumerate(tensor.shape))
    loads = [each.data for each in scalar.walk(tensor.at(at)) if each.op == "load" and each.data[0].kind == "scratch"]
    if len(loads) != 1:
        return None
    ((matrix, offset),) = loads
    first = offset - expr.ravel(at, (*tensor.shape[:-1], stride))
    return _SourceColumns(matrix, first) if isinstance(first, int) else None


def _added_constant(tensor: Tensor, matrix: Buffer) -> Buffer | None:
    """The vector, if the tensor is just that added to each row of columns of `matrix`."""
    at = tuple(expr.index(f"i{axis}", extent) for axis, extent in enumerate(tensor.shape))
    element = tensor.at(at)
    if element.op != "Add" or any(each.op != "load" for each in element.args):
        return None
    others = [each.data for each in element.args if each.data[0] is not matrix]
    if len(others) != 1:
        return None
    ((vector, offset),) = others
    is_plain = vector.kind == "constant" and vector.dtype == matrix.dtype and all(x.ndim == 1 for x in vector.parts)
    return vector if is_plain and offset == at[-1] and vector.count == tensor.shape[-1] else None


def _columns(matrix: Tensor, first: int, like: Tensor) -> Tensor:
    return Tensor(like.shape, like.dtype, lambda at: matrix.at((*at[:-1], first + at[-1])))
