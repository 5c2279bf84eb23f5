"""Nodes that PyTorch writes in a 16-bit type which their op does not have. They compute in float32 instead."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def widen(graph: ir.Graph) -> None:
    opset = graph.opset_imports[""]
    for node in list(graph.all_nodes()):
        if node.domain or not onnx.defs.has(node.op_type, opset):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        _fill_in_types(node, schema)
        dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
        if ir.DataType.BFLOAT16 in dtypes and not _has_bfloat16(schema):
            _widen(node)
        elif node.op_type.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
            _widen(node)  # onnxruntime has no kernel that reduces in 16 bits


def _fill_in_types(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    """ONNX's inference gives up at a node of a wrong type, so the values after one may have none."""
    types = {formal.type_str: value.dtype for formal, value in zip(schema.inputs, node.inputs, strict=False) if value}
    for formal, value in zip(schema.outputs, node.outputs, strict=False):
        if value.dtype is None and (dtype := types.get(formal.type_str)):
            value.dtype = dtype


def _has_bfloat16(schema: onnx.defs.OpSchema) -> bool:
    return any("tensor(bfloat16)" in each.allowed_type_strs for each in schema.type_constraints)


def _widen(node: ir.Node) -> None:
    graph = node.graph
    assert graph is not None
    if node.op_type == "ConstantOfShape" and (fill := node.attributes.get_tensor("value")) is not None:
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.numpy().astype(np.float32)))
    for slot, value in enumerate(node.inputs):
        if value is not None and value.dtype in _NARROW:
            cast = _cast(value, ir.DataType.FLOAT, f"{node.name}.wide{slot}")
            graph.insert_before(node, cast)
            node.replace_input_with(slot, cast.outputs[0])
    for slot, value in enumerate(node.outputs):
        if value.dtype is None or value.dtype not in _NARROW:
            continue
        name = f"{node.name}.narrow{slot}"
        cast = _cast(value, value.dtype, name)
        (narrow,) = cast.outputs
        value.replace_all_uses_with(narrow, replace_graph_outputs=True)
        cast.replace_input_with(0, value)
        narrow.name = value.name  # which may be that of an output of the graph
        value.name = name
        value.type = ir.TensorType(ir.DataType.FLOAT)
        graph.insert_after(node, cast)


def _cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": dtype}, outputs=[result], name=name)
