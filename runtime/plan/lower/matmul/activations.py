"""Matmuls whose second operand is not a constant matrix. They have no routes: the tiled kernel serves them all."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.rules import swapped
from runtime.plan.ir import scalar
from runtime.plan.ir.matmul import store_sums
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.tiled_matmul import tiled_matmul


@dataclass(frozen=True)
class _Operand:
    tensor: Tensor
    transposed: bool

    @property
    def is_vector(self) -> bool:
        return len(self.tensor.shape) == 1

    @property
    def is_plain_matrix(self) -> bool:
        return not self.is_vector and not self.transposed

    @property
    def matrix_shape(self) -> Shape:
        return swapped(self.tensor.shape, self.transposed)

    def element(self, batch_shape: Shape, batch: Dim, row: Dim, column: Dim) -> Scalar:
        if self.is_vector:
            return self.tensor.at((row + column,))  # one of the two is zero
        within = (column, row) if self.transposed else (row, column)
        index = (*expr.unravel(batch, batch_shape), *within)
        return self.tensor.broadcast(index, (*batch_shape, *self.tensor.shape[-2:]))


def _operand(ctx: LoweringContext, slot: int, transpose_attribute: str) -> _Operand:
    tensor = ctx.program.inline(ctx.input(slot), cheap=True)
    return _Operand(tensor, bool(ctx.op.attr(transpose_attribute, 0)))


def multiply_activations(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    left = _operand(ctx, 0, "transA")
    right = _operand(ctx, 1, "transB")
    # As in NumPy, a vector is one row on the left, and one column on the right.
    left_shape = (1, *left.tensor.shape) if left.is_vector else left.matrix_shape
    right_shape = (*right.tensor.shape, 1) if right.is_vector else right.matrix_shape
    batch_shape = program.dims.broadcast(left_shape[:-2], right_shape[:-2])
    m, k = left_shape[-2:]
    n = right_shape[-1]
    if k == 0:
        return ctx.moved(lambda _: scalar.constant(0), [])
    if k == 1 and left.is_plain_matrix and right.is_plain_matrix:
        return _outer_product(ctx, left.tensor, right.tensor)

    result, buffer = program.result(ctx.shape, ctx.dtype)
    batch = expr.product(batch_shape)
    kernel = tiled_matmul(
        program,
        ctx.node.op_type,
        batch=batch,
        m=m,
        n=n,
        k=k,
        left=partial(left.element, batch_shape),
        right=partial(right.element, batch_shape),
        epilogue=store_sums(buffer, rows=batch * m, columns=n, stride=n),
    )
    program.steps.append(kernel)
    return result


def _outer_product(ctx: LoweringContext, left: Tensor, right: Tensor) -> Tensor:
    """Nothing is summed, so it is elementwise work."""
    shape = ctx.shape
    return ctx.computed(lambda index: left.broadcast(index, shape) * right.broadcast(index, shape), [left, right])
