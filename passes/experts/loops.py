"""A Loop over the experts is read as a copy of its body for each step."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from passes.builder import Builder
from runtime.graph.facts import FOLD_LIMIT
from runtime.graph.walk import subgraphs


class Unrolled(NamedTuple):
    nodes: list[ir.Node]  # in the order in which they run
    results: dict[ir.Value, ir.Value]  # for each output of the Loop, the copy that computes it


def unrolled(build: Builder, loop: ir.Node, steps: int) -> Unrolled | None:
    """None unless the Loop takes exactly `steps` steps, and only carries values. Nothing reads the new nodes yet."""
    (body,) = subgraphs(loop)
    count, condition, *carried = loop.inputs

    def holds(value: ir.Value | None, number: int) -> bool:
        array = None if value is None else build.facts[value].constant
        return array is not None and array.size == 1 and array.item() == number

    is_plain = len(loop.outputs) == len(carried) and not any(map(subgraphs, body))
    if not is_plain or not holds(count, steps) or not (condition is None or holds(condition, True)):
        return None
    weights = {value: _lifted(build, value.const_value) for value in body.initializers.values() if value.const_value}
    nodes = []
    for step in range(steps):
        starts = [build.constant(step), build.constant(True, ir.DataType.BOOL), *carried]
        copies = dict(zip(body.inputs, starts, strict=True)) | weights
        for node in body:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            inputs = [value and copies.get(value, value) for value in node.inputs]
            copy = build.node(node.op_type, inputs, domain=node.domain, outputs=len(node.outputs), **attributes)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
            nodes.append(copy)
        goes_on, *carried = (copies.get(value, value) for value in body.outputs)
        if not holds(goes_on, True):
            return None
    results = {output: copy for output, copy in zip(loop.outputs, carried, strict=True) if copy is not None}
    return Unrolled(list(dict.fromkeys(nodes)), results)


def _lifted(build: Builder, tensor: ir.TensorProtocol) -> ir.Value:
    """A body's initializer as one of the graph. The tensor itself keeps its name."""
    if tensor.size <= FOLD_LIMIT:
        return build.constant(tensor.numpy(), tensor.dtype)
    return build.weight(ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy())))
