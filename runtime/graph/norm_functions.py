"""Norms that an opset has no op for, as calls of local functions.

onnxruntime knows `SimplifiedLayerNormalization`, and `LayerNormalization` before opset 17, but `onnx.checker` does not.
So a file holds each as a function of that name, made of standard ops in the spelling that onnxruntime fuses again.
Loading turns the calls back into the ops.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

DOMAIN = "fusewright"
_LAYER_NORM_OPSET = 17
_AXES_AS_INPUT_OPSET = 18  # of ReduceMean

_HEADER = '<domain: "{domain}", opset_import: ["" : {opset}]>'
_BODIES = {
    "SimplifiedLayerNormalization": """
        SimplifiedLayerNormalization <epsilon, dtype> (x, gain) => (y) {{
            {constants}
            wide = Cast <to = 1> (x)
            square = Pow (wide, two)
            mean_square = {mean} (square {axes})
            variance = Add (mean_square, small)
            root = Sqrt (variance)
            normed = Div (wide, root)
            wide_gain = Cast <to = 1> (gain)
            scaled = Mul (normed, wide_gain)
            y = Cast <to: int = @dtype> (scaled)
        }}""",
    "LayerNormalization": """
        LayerNormalization <epsilon, dtype> (x, gain, bias) => (y) {{
            {constants}
            wide = Cast <to = 1> (x)
            mean = {mean} (wide {axes})
            centred = Sub (wide, mean)
            square = Pow (centred, two)
            mean_square = {mean} (square {axes})
            variance = Add (mean_square, small)
            root = Sqrt (variance)
            normed = Div (centred, root)
            wide_gain = Cast <to = 1> (gain)
            scaled = Mul (normed, wide_gain)
            wide_bias = Cast <to = 1> (bias)
            shifted = Add (scaled, wide_bias)
            y = Cast <to: int = @dtype> (shifted)
        }}""",
}


def needs_function(op_type: str, opset: int) -> bool:
    return op_type == "SimplifiedLayerNormalization" or (op_type == "LayerNormalization" and opset < _LAYER_NORM_OPSET)


def _definition(op_type: str, opset: int) -> ir.Function:
    constants = "two = Constant <value = float {2}> () small = Constant <value: tensor = @epsilon> ()"
    if opset < _AXES_AS_INPUT_OPSET:
        body = _BODIES[op_type].format(constants=constants, mean="ReduceMean <axes = [-1]>", axes="")
    else:
        constants += " last = Constant <value = int64[1] {-1}> ()"
        body = _BODIES[op_type].format(constants=constants, mean="ReduceMean", axes=", last")
    text = _HEADER.format(domain=DOMAIN, opset=opset) + body
    return ir.serde.deserialize_function(onnx.parser.parse_function(text))


def make_call(model: ir.Model, node: ir.Node, dtype: ir.DataType) -> None:
    """Turn a norm over the last axis, whose operands are all given and of type `dtype`, into a call."""
    if (DOMAIN, node.op_type, "") not in model.functions:
        model.functions[DOMAIN, node.op_type, ""] = _definition(node.op_type, model.opset_imports[""])
        model.opset_imports.setdefault(DOMAIN, 1)
    epsilon = ir.tensor(np.array(node.attributes.get_float("epsilon", 1e-5), np.float32))
    node.domain = DOMAIN
    _set_attributes(node, epsilon=epsilon, dtype=int(dtype))


def restore_norms(model: ir.Model) -> None:
    """Undo `make_call`. A function whose body was changed is no such norm, and is left to be inlined."""
    intact = [op_type for op_type in _BODIES if _is_intact(model, op_type)]
    if not intact:
        return
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN and node.op_type in intact and not node.overload and _is_plain_call(model, node):
            epsilon = node.attributes["epsilon"].as_tensor().numpy().item()
            node.domain = ""
            _set_attributes(node, axis=-1, epsilon=epsilon, stash_type=1)
    others = (node for function in model.functions.values() for node in function.all_nodes())
    if not any(node.domain == DOMAIN for node in (*model.graph.all_nodes(), *others)):
        for op_type in intact:
            del model.functions[DOMAIN, op_type, ""]
        model.opset_imports.pop(DOMAIN, None)


def _is_intact(model: ir.Model, op_type: str) -> bool:
    function = model.functions.get((DOMAIN, op_type, ""))
    opset = model.opset_imports.get("", 0)
    return function is not None and opset > 0 and _spelling(function) == _spelling(_definition(op_type, opset))


def _spelling(function: ir.Function) -> object:
    proto = ir.serde.serialize_function(function)
    for node in proto.node:
        node.ClearField("name")
    return list(proto.input), list(proto.output), list(proto.node)


def _is_plain_call(model: ir.Model, node: ir.Node) -> bool:
    """Whether the call has every operand, one number as its epsilon, and gives the type of its gain."""
    function = model.functions[node.op_identifier()]
    if len(node.inputs) != len(function.inputs) or None in node.inputs or len(node.outputs) != 1:
        return False
    epsilon = node.attributes.get("epsilon")
    if epsilon is None or epsilon.type != ir.AttributeType.TENSOR or epsilon.is_ref():
        return False
    is_number = epsilon.value.dtype == ir.DataType.FLOAT and len(epsilon.value.shape) == 0
    dtype = node.attributes.get("dtype")
    gain = node.inputs[1]
    return is_number and dtype is not None and gain is not None and dtype.value == gain.dtype


def _set_attributes(node: ir.Node, **attributes: ir.TensorProtocol | float) -> None:
    node.attributes.clear()
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)
