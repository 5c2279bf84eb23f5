"""Comparing a rewritten copy with a user's model, and putting it in that model's place."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from passes.builder import attribute_key
from runtime.graph.facts import FOLD_LIMIT

_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def fingerprint(model: ir.Model) -> list[Hashable]:
    """All that a pass may change. Large weights are not read: none is ever changed under its name."""
    parts: list[Hashable] = [model.ir_version, tuple(model.functions)]
    parts += [tuple(model.opset_imports.items()), tuple(model.metadata_props.items())]
    for graph in model.graphs():
        parts += [tuple(map(_value_key, values)) for values in (graph.inputs, graph.outputs)]
        parts += map(_weight_key, graph.initializers.values())
        parts += map(_node_key, graph)
    return parts


def _value_key(value: ir.Value) -> Hashable:
    return value.name, str(value.type), str(value.shape)


def _weight_key(value: ir.Value) -> Hashable:
    tensor = value.const_value
    if tensor is None or tensor.size > FOLD_LIMIT or tensor.dtype.is_string() or isinstance(tensor, ir.ExternalTensor):
        return value.name
    return value.name, tensor.tobytes()


def _node_key(node: ir.Node) -> Hashable:
    attributes = attribute_key(each for each in node.attributes.values() if each.type not in _GRAPH_TYPES)
    inputs = tuple(value and value.name for value in node.inputs)
    outputs = tuple(map(_value_key, node.outputs))
    return node.name, node.op_identifier(), inputs, outputs, attributes, tuple(node.metadata_props.items())


def transfer(source: ir.Model, target: ir.Model) -> None:
    """Move the contents of `source` into `target`, which keeps its graph object and its own external tensors."""
    for name, value in source.graph.initializers.items():
        own = target.graph.initializers.get(name)
        if own is not None and isinstance(own.const_value, ir.ExternalTensor):
            value.const_value = own.const_value
    inputs = list(source.graph.inputs)
    outputs = list(source.graph.outputs)
    weights = list(source.graph.initializers.values())
    nodes = list(source.graph)
    for graph in (source.graph, target.graph):
        graph.inputs.clear()
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(list(graph))
    target.graph.inputs.extend(inputs)
    for value in weights:
        target.graph.register_initializer(value)
    target.graph.extend(nodes)
    target.graph.outputs.extend(outputs)
    target.ir_version = source.ir_version
    target.metadata_props.update(source.metadata_props)
    target.opset_imports.clear()
    target.opset_imports.update(source.opset_imports)
    target.functions.clear()
    target.functions.update(source.functions)
