"""Lowerings of gathers, and the index maps that scatters share with them.

An index map leads from an index of a gather's result, or of a scatter's updates, to the index of the data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store, map_kernel
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext


def elements_index(ctx: LoweringContext, index: Index) -> Index:
    """The index map of GatherElements and ScatterElements."""
    axis = ctx.op.axis(ctx.op.attr("axis", 0))
    position = ctx.program.index(ctx.input(1).at(index), ctx.op.shape()[axis], ctx.node)
    return with_axis(index, axis, position)


def nd_index(ctx: LoweringContext, index: Index) -> Index:
    """The index map of GatherND and ScatterND."""
    indices = ctx.input(1)
    batch_dims = ctx.op.attr("batch_dims", 0)
    last_axis = len(indices.shape) - 1
    tuple_length = indices.shape[-1]
    if not isinstance(tuple_length, int):
        raise Unsupported("the length of its index tuples varies")
    extents = ctx.op.shape()[batch_dims : batch_dims + tuple_length]
    values = [indices.at((*index[:last_axis], column)) for column in range(tuple_length)]
    # Columns of one fed tensor have different limits, so only a single column is checked on the host.
    positions = [
        ctx.program.index(value, extent, ctx.node, checked=tuple_length == 1)
        for value, extent in zip(values, extents, strict=True)
    ]
    return (*index[:batch_dims], *positions, *index[last_axis:])


def _gather(ctx: LoweringContext, index_map: Callable[[Index], Index]) -> Tensor:
    return ctx.moved(lambda index: ctx.input(0).at(index_map(index)), ctx.inputs()[:2])


def _gather_slices(ctx: LoweringContext) -> Tensor:
    axis = ctx.op.axis(ctx.op.attr("axis", 0))
    extent = ctx.op.shape()[axis]
    indices = ctx.input(1)
    end = axis + len(indices.shape)

    def index_map(index: Index) -> Index:
        position = ctx.program.index(indices.at(index[axis:end]), extent, ctx.node)
        return (*index[:axis], position, *index[end:])

    table = ctx.input(0).array
    if axis == 0 and table is not None and table.size:
        blocks = ctx.program.row_blocks(table, ctx.dtype)
        if len(blocks) >= ctx.program.target.bindings - 1:
            return _gather_in_turns(ctx, blocks, index_map)
    return _gather(ctx, index_map)


def _gather_in_turns(ctx: LoweringContext, blocks: Sequence[np.ndarray], index_map: Callable[[Index], Index]) -> Tensor:
    """Rows of a table that has more blocks than one kernel can bind. A kernel for each block writes its rows."""
    program = ctx.program
    program.inline(ctx.input(1), cheap=True)
    result, buffer = program.result(ctx.shape, ctx.dtype)

    def stores(block: np.ndarray, first_row: int, offset: Dim) -> list[Store]:
        row, *rest = index_map(expr.unravel(offset, ctx.shape))
        is_inside = scalar.apply("And", scalar.less(first_row - 1, row), scalar.less(row, first_row + len(block)))
        element = program.constant(block, ctx.dtype).at((expr.clamp(row - first_row, len(block)), *rest))
        return [Store(buffer, offset, element, is_inside)]

    first_row = 0
    for block in blocks:
        program.steps.append(map_kernel(ctx.node.op_type, result.count, partial(stores, block, first_row)))
        first_row += len(block)
    return result


LOWERINGS: dict[str, Lowering] = {
    "Gather": _gather_slices,
    "GatherElements": lambda ctx: _gather(ctx, partial(elements_index, ctx)),
    "GatherND": lambda ctx: _gather(ctx, partial(nd_index, ctx)),
}
