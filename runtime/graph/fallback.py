"""Facts for a node that no shape rule covers: from ONNX's own inference, or else from what the file declares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from runtime.graph.dims import UNRESOLVED
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Op

_SUBGRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


class _TensorType(NamedTuple):
    dtype: ir.DataType | None = None
    shape: ir.Shape | None = None


def fallback_facts(op: Op, opsets: Mapping[str, int], input_dims: Iterable[Dim]) -> list[Fact]:
    """ONNX knows a symbolic dimension only by its text.

    One that is spelled like a dimension of the node's inputs, or like one of the model's `input_dims`, is taken to be
    it. Any other becomes an unresolved symbol.
    """
    dims_by_text = {str(dim): dim for dim in input_dims}
    for fact in op.inputs:
        if fact is None:
            continue
        if fact.dtype is None:  # such as a sequence, with which ONNX is not asked at all
            break
        dims_by_text.update({str(dim): dim for dim in fact.shape or ()})
    inferred = _infer_with_onnx(op, opsets)

    facts = []
    for value in op.node.outputs:
        found = inferred.get(value.name or "", _TensorType())
        shape = value.shape if found.shape is None else found.shape
        dims: list[Dim] = []
        for axis, dim in enumerate(shape or ()):
            if isinstance(dim, int):
                dims.append(dim)
            elif str(dim) in dims_by_text:
                dims.append(dims_by_text[str(dim)])
            else:
                dims.append(op.dims.symbol(f"{UNRESOLVED}{value.name}[{axis}]", 0))
        facts.append(Fact(found.dtype or value.dtype, None if shape is None else tuple(dims)))
    return facts


def _infer_with_onnx(op: Op, opsets: Mapping[str, int]) -> dict[str, _TensorType]:
    """By the outputs' names. Empty if ONNX cannot tell."""
    node = op.node
    if any(attribute.type in _SUBGRAPH_TYPES for attribute in node.attributes.values()):
        return {}
    types = {}
    contents = {}
    for value, fact in zip(node.inputs, op.inputs, strict=True):
        if value is None or fact is None:
            continue
        if fact.dtype is None:
            return {}
        dims = None if fact.shape is None else [dim if isinstance(dim, int) else str(dim) for dim in fact.shape]
        types[value.name or ""] = onnx.helper.make_tensor_type_proto(fact.dtype, dims)
        if fact.constant is not None:
            contents[value.name or ""] = onnx.numpy_helper.from_array(fact.constant)
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, contents)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {
        name: _TensorType(ir.DataType(proto.tensor_type.elem_type), ir.serde.deserialize_type_proto_for_shape(proto))
        for name, proto in found.items()
        if proto.tensor_type.elem_type
    }
