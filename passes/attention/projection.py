"""A projection from which each head reads its own columns, and its weight as one matrix for each head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.attention.products import CONTRACTIONS, factors_of
from passes.axes import Place, extent, input_of
from passes.builder import Builder, is_random
from runtime.graph import expr
from runtime.graph.defaults import constant_tensor
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.graph.inference import Analysis
from runtime.graph.walk import cone, operands, subgraphs
from runtime.graph.weight_data import release
from runtime.ops.host import HostRegion

_QUANTIZED = f"{MICROSOFT}.MatMulNBits"
_QUANTIZED_BIAS = 5  # its slot
_INT8_ACTIVATIONS = 4  # an accuracy level, at which the op is not linear


@dataclass(frozen=True)
class Projection:
    """Channel `d` of head `h` is the sum over `channel` of `source * matrix[channel, columns[h, d]]`.

    The matrix is `weight` with `axis` moved to the front, and its other axes flattened.
    """

    source: Place
    channel: Dim
    weight: ir.Value
    axis: int
    columns: np.ndarray

    def by_head(self, build: Builder, *, transposed: bool = False) -> ir.Value:
        """The weight as `[heads, channel, d]`, or as `[heads, d, channel]`. A constant is made when it is read."""
        order = (1, 2, 0) if transposed else (1, 0, 2)
        axis = self.axis
        columns = self.columns
        shape = expr.fixed(build.analysis.shape(self.weight))
        dtype = build.facts[self.weight].dtype
        read = _reader(build.analysis.model, self.weight)
        if read is None or dtype is None:
            moved = build.transpose(self.weight, [axis, *(other for other in range(len(shape)) if other != axis)])
            matrix = build.reshape(moved, (shape[axis], expr.product(shape) // shape[axis]))
            return build.transpose(build.op("Gather", matrix, build.constant(columns), axis=1), order)

        def make() -> ir.Tensor:
            matrix = np.moveaxis(read(), axis, 0).reshape(shape[axis], -1)
            return ir.Tensor(np.ascontiguousarray(matrix[:, columns].transpose(order), dtype.numpy()), dtype)

        sizes = (shape[axis], *columns.shape)
        return build.weight(ir.LazyTensor(make, dtype, ir.Shape([sizes[each] for each in order])))


def find_projection(build: Builder, place: Place, head: Dim, d: Dim) -> Projection | None:
    """If `place` is a product with a weight, and only that weight depends on the head and on the channel `d`."""
    analysis = build.analysis
    found = _quantized_factors(build, place) if place.op == _QUANTIZED else _plain_factors(analysis, place)
    if found is None:
        return None
    left, right, channel = found
    source, weight = (right, left) if expr.mentions(left.at, head, d) else (left, right)
    if expr.mentions(source.at, head, d) or channel == 0 or channel not in weight.at:
        return None
    shape = analysis.shape(weight.value)
    axis = weight.at.index(channel)
    column = expr.ravel(weight.at[:axis] + weight.at[axis + 1 :], shape[:axis] + shape[axis + 1 :])
    if expr.symbols(*shape, extent(d)) or not expr.symbols(column) <= expr.symbols(head, d):
        return None
    if any(expr.symbols(*analysis.shape(each)) for each in cone([weight.value]).sources):
        return None
    grids = np.indices(expr.fixed([extent(head), extent(d)]))
    sizes = {symbol.name: grid for index, grid in zip((head, d), grids, strict=True) for symbol in expr.symbols(index)}
    columns = np.broadcast_to(expr.evaluate(column, sizes), grids[0].shape)
    return Projection(source, channel, weight.value, axis, columns)


def times_by_head(build: Builder, rows: ir.Value, weight: ir.Value) -> ir.Value:
    """`[batch, sequence, heads, n]` times `[heads, n, m]`."""
    batch, sequence, heads, width = build.analysis.shape(rows)
    stacked = build.transpose(build.reshape(rows, (batch * sequence, heads, width)), (1, 0, 2))
    dtype = build.facts[weight].dtype
    assert dtype is not None
    product = build.transpose(build.op("MatMul", build.cast(stacked, dtype), weight), (1, 0, 2))
    return build.reshape(product, (batch, sequence, heads, build.analysis.shape(weight)[2]))


def _plain_factors(analysis: Analysis, place: Place) -> tuple[Place, Place, Dim] | None:
    if place.op in CONTRACTIONS:
        return factors_of(analysis, place, "c")
    op = analysis.op(place.node) if place.op == "Gemm" else None
    if op is None or op.has(2) or op.attr("alpha", 1.0) != 1:
        return None
    channel = expr.index("c", op.shape()[0 if op.attr("transA", 0) else 1])
    left = (channel, place.at[0]) if op.attr("transA", 0) else (place.at[0], channel)
    right = (place.at[1], channel) if op.attr("transB", 0) else (channel, place.at[1])
    return Place(input_of(op.node, 0), left), Place(input_of(op.node, 1), right), channel


def _quantized_factors(build: Builder, place: Place) -> tuple[Place, Place, Dim] | None:
    """The weight is what the node makes of an identity matrix."""
    node = place.node
    op = build.analysis.op(node)
    if op.has(_QUANTIZED_BIAS) or op.attr("accuracy_level", 0) == _INT8_ACTIVATIONS:
        return None
    if any(constant_tensor(each) is None for each in operands(node)[1:]):
        return None
    attributes = {name: each.value for name, each in node.attributes.items() if name != "accuracy_level"}
    identity = build.constant(np.eye(op.required("K")), op.dtype())
    weight = build.node(node.op_type, [identity, *node.inputs[1:]], domain=MICROSOFT, **attributes).outputs[0]
    channel = expr.index("c", op.required("K"))
    return Place(input_of(node, 0), (*place.at[:-1], channel)), Place(weight, (channel, place.at[-1])), channel


def _reader(model: ir.Model, weight: ir.Value) -> Callable[[], np.ndarray] | None:
    """What gives the contents of a constant, even after its nodes have left the graph. None if a feed can change it."""
    nodes, sources = cone([weight])
    tensors = [tensor for tensor in map(constant_tensor, sources) if tensor is not None]
    if len(tensors) < len(sources) or any(is_random(node) or subgraphs(node) for node in nodes):
        return None
    outputs = ir.GraphView([], [weight], nodes=nodes, initializers=sources).clone().outputs

    def read() -> np.ndarray:
        array: np.ndarray = HostRegion(model, {}, outputs).run({})[0] if nodes else np.array(tensors[0].numpy())
        for tensor in tensors:
            release(tensor)
        return array

    return read
