"""MatMulInteger, with exact sums. Both operands are read as words of four unsigned bytes along `k`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.levels import as_unsigned, padded, unsigned_offset
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext

_WORD = ir.DataType.INT32
_THREADS = 128


@dataclass(frozen=True, kw_only=True)
class IntegerMatmulOptions(Options):
    template = "portable/integer_matmul.wgsl"

    height: int  # the rows of a patch, which a run of invocations computes together
    width: int = 4  # and its columns
    lanes: int  # the invocations in that run

    @property
    def patches_per_group(self) -> int:
        return _THREADS // self.lanes

    @property
    def patch_size(self) -> int:
        return self.height * self.width


def _rows_as_words(matrices: np.ndarray) -> np.ndarray:
    return padded(as_unsigned(matrices), 4).view(np.int32)


def _columns_as_words(matrices: np.ndarray) -> np.ndarray:
    return _rows_as_words(np.swapaxes(matrices, -1, -2))


def _words(ctx: LoweringContext, slot: int) -> Tensor:
    """`[..., rows, words]` of the left operand, or `[..., columns, words]` of the right. The padding is zeros."""
    value = ctx.node.inputs[slot]
    assert value is not None
    graph = ctx.values.graph
    if graph.array(value) is not None:
        return ctx.program.constant(graph.derived(value, _columns_as_words if slot else _rows_as_words), _WORD)
    if (value, slot) not in ctx.values.words:
        ctx.values.words[value, slot] = _packed(ctx, ctx.input(slot), by_column=bool(slot))
    return ctx.values.words[value, slot]


def _packed(ctx: LoweringContext, source: Tensor, *, by_column: bool) -> Tensor:
    *batch, lines, k = source.shape
    if by_column:
        k, lines = source.shape[-2:]
    offset = scalar.constant(unsigned_offset(source.dtype), "i")

    def byte(index: Index, place: int) -> Scalar:
        *outer, line, word = index
        depth = expr.clamp(4 * word + place, k)
        level = source.at((*outer, depth, line) if by_column else (*outer, line, depth)) + offset
        shifted = level * scalar.constant(1 << 8 * place, "i")
        return scalar.apply("Where", scalar.less(4 * word + place, k), shifted, scalar.constant(0, "i"))

    def element(index: Index) -> Scalar:
        return reduce(partial(scalar.apply, "Add"), (byte(index, place) for place in range(4)))

    words, buffer = ctx.program.result((*batch, lines, expr.ceil_div(k, 4)), _WORD)
    for inner in source.sources:  # the levels themselves go to memory only as words
        ctx.program.inline(inner)
    ctx.program.copy(Tensor(words.shape, _WORD, element, label="pack"), buffer)
    return words


def _zero_point(ctx: LoweringContext, slot: int, index: Index, shape: Shape) -> Scalar:
    """Of the operand at `slot`, for the result at `index`. It is shifted as the levels are."""
    offset = scalar.constant(unsigned_offset(ctx.op.dtype(slot)), "i")
    zero_points = ctx.optional(slot + 2)
    if zero_points is None:
        return offset
    if slot == 0 and len(zero_points.shape) == 1:  # one for each row
        return zero_points.broadcast(index[-2:-1], shape[-2:-1]) + offset
    return zero_points.broadcast(index, shape) + offset


def _check_zero_points(ctx: LoweringContext) -> None:
    for slot, other_axis in ((2, -1), (3, -2)):
        shape = ctx.op.shape(slot) if ctx.op.has(slot) else ()
        if slot == 2 and len(shape) == 1:
            shape = (*shape, 1)
        if len(shape) > len(ctx.shape) or (len(shape) > 1 and shape[other_axis] != 1):
            raise Mismatch("a zero point must belong to a whole operand, to a row on the left or a column on the right")
        for own, wanted in zip(reversed(shape), reversed(ctx.shape), strict=False):
            if own != 1:
                ctx.program.dims.equal(own, wanted)


def _matmul_integer(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    k = ctx.op.shape()[-1]
    if min(len(ctx.op.shape(0)), len(ctx.op.shape(1))) < 2 or k == 0:
        raise Unsupported("no kernel multiplies integer vectors or empty matrices")
    _check_zero_points(ctx)
    left = _words(ctx, 0)
    right = _words(ctx, 1)
    words = left.shape[-1]
    n = ctx.shape[-1]
    # One weight serves all rows alike, so a patch may hold rows of several matrices.
    is_shared = len(right.shape) == 2 and (not ctx.op.has(3) or len(ctx.op.shape(3)) < 3)
    outer = ctx.shape[:-1]
    batch = 1 if is_shared else expr.product(outer[:-1])
    m = expr.product(outer) if is_shared else outer[-1]

    def index(matrix: Dim, row: Dim, column: Dim) -> Index:
        if is_shared:
            return (*expr.unravel(row, outer), column)
        return (*expr.unravel(matrix, outer[:-1]), row, column)

    def left_word(matrix: Dim, row: Dim, word: Dim) -> Scalar:
        return left.broadcast(index(matrix, row, word), (*outer, words))

    def right_word(matrix: Dim, column: Dim, word: Dim) -> Scalar:
        return right.broadcast((*index(matrix, 0, 0)[:-2], column, word), (*outer[:-1], n, words))

    def left_zero(matrix: Dim, row: Dim) -> Scalar:
        return _zero_point(ctx, 0, index(matrix, row, 0), ctx.shape)

    def right_zero(matrix: Dim, column: Dim) -> Scalar:
        return _zero_point(ctx, 1, index(matrix, 0, column), ctx.shape)

    result, out = program.result(ctx.shape, ctx.dtype)

    def stores(row: Dim, column: Dim, total: Scalar) -> list[Store]:
        return [Store(out, row * n + column, total)]

    is_one_row = program.bound(m) == 1
    options = IntegerMatmulOptions(height=1, lanes=32) if is_one_row else IntegerMatmulOptions(height=4, lanes=8)
    group_columns = options.patches_per_group * options.width
    kernel = Kernel(
        label=ctx.node.op_type,
        options=options,
        groups=batch * expr.ceil_div(m, options.height) * expr.ceil_div(n, group_columns),
        threads=_THREADS,
        functions={
            "left": reader({"batch": batch, "row": m, "word": words}, left_word),
            "right": reader({"batch": batch, "column": n, "word": words}, right_word),
            "left_zero": reader({"batch": batch, "row": m}, left_zero),
            "right_zero": reader({"batch": batch, "column": n}, right_zero),
            "put": writer({"row": batch * m, "column": n}, stores, "i"),
        },
        sizes={"M": m, "N": n, "K": k},
        loop_iterations=words // options.lanes + options.lanes + 2,
        operations=2 * batch * m * n * k,
    )
    program.steps.append(kernel)
    return result


LOWERINGS: dict[str, Lowering] = {"MatMulInteger": _matmul_integer}
