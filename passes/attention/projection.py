"""A projection from which each head reads its own columns, and its weight as one matrix for each head."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.axes import Place, extent, follow, input_of, variables
from passes.builder import Builder
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis
from runtime.graph.walk import cone
from runtime.graph.weight_data import release


@dataclass(frozen=True)
class Projection:
    """Channel `d` of head `h` is the sum over `channel` of `source * weight[channel, columns[h, d]]`."""

    source: Place
    channel: Dim
    weight: ir.Value
    columns: np.ndarray

    def by_head(self, build: Builder, *, transposed: bool = False) -> ir.Value:
        """The weight as `[heads, channel, d]`, or as `[heads, d, channel]`."""
        order = (1, 2, 0) if transposed else (1, 0, 2)
        stored = _stored(build.analysis, self.weight)
        if stored is None:
            return build.transpose(build.op("Gather", self.weight, build.constant(self.columns), axis=1), order)
        columns = self.columns
        shape = (len(stored.rows), *columns.shape)

        def make() -> ir.Tensor:
            picked = stored.tensor.numpy().reshape(-1)[stored.rows[:, None, None] + stored.step * columns]
            release(stored.tensor)
            return ir.Tensor(np.ascontiguousarray(picked.transpose(order), stored.dtype.numpy()), stored.dtype)

        return build.weight(ir.LazyTensor(make, stored.dtype, ir.Shape([shape[axis] for axis in order])))


def find_projection(analysis: Analysis, place: Place, head: Dim, d: Dim) -> Projection | None:
    """If `place` is a product with a weight, and only its columns depend on the head and on the channel `d`."""
    if place.op != "MatMul" or expr.mentions(place.at[:-1], head, d):
        return None
    weight = input_of(place.node, 1)
    shape = analysis.shape(weight)
    sources = cone([weight]).sources
    if len(shape) != 2 or any(expr.symbols(*analysis.shape(each), extent(d)) for each in sources):
        return None
    if not expr.symbols(place.at[-1]) <= expr.symbols(head, d) or expr.symbols(*shape):
        return None
    grids = dict(zip((head, d), np.indices(expr.fixed([extent(head), extent(d)])), strict=True))
    sizes = {symbol.name: grid for variable, grid in grids.items() for symbol in expr.symbols(variable)}
    columns = np.broadcast_to(expr.evaluate(place.at[-1], sizes), grids[d].shape)
    channel = expr.index("c", shape[0])
    return Projection(Place(input_of(place.node, 0), (*place.at[:-1], channel)), channel, weight, columns)


def times_by_head(build: Builder, rows: ir.Value, weight: ir.Value) -> ir.Value:
    """`[batch, sequence, heads, n]` times `[heads, n, m]`."""
    batch, sequence, heads, width = build.analysis.shape(rows)
    stacked = build.transpose(build.reshape(rows, (batch * sequence, heads, width)), (1, 0, 2))
    dtype = build.facts[weight].dtype
    assert dtype is not None
    product = build.transpose(build.op("MatMul", build.cast(stacked, dtype), weight), (1, 0, 2))
    return build.reshape(product, (batch, sequence, heads, build.analysis.shape(weight)[2]))


@dataclass(frozen=True)
class _Stored:
    """Element `[i, j]` of a matrix is element `rows[i] + step * j` of the flat `tensor`, as `dtype`."""

    tensor: ir.TensorProtocol
    rows: np.ndarray
    step: int
    dtype: ir.DataType


def _stored(analysis: Analysis, matrix: ir.Value) -> _Stored | None:
    """None unless the matrix is an initializer that was at most cast and rearranged."""
    dtype = analysis.facts[matrix].dtype
    shape = analysis.shape(matrix)
    row, column = variables(shape)
    origin = follow(analysis, Place(matrix, (row, column)), rounding=dtype)[-1]
    tensor = origin.value.const_value
    if dtype is None or tensor is None or tensor.dtype.bitwidth < 8 or origin.value.is_graph_input():
        return None
    step, rest = expr.divide(expr.ravel(origin.at, analysis.shape(origin.value)), column or 1)
    if not isinstance(step, int) or column == 0 or expr.mentions([rest], column):
        return None
    numbers = np.arange(expr.fixed(shape)[0])
    rows = expr.evaluate(rest, {symbol.name: numbers for symbol in expr.symbols(row)})
    return _Stored(tensor, np.broadcast_to(rows, numbers.shape), step, dtype)
