"""What a model must satisfy before any work is spent on it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.facts import FUSED_OP_TYPES
from runtime.graph.inference import declared_dims
from runtime.graph.schemas import is_known_op, schema_of
from runtime.graph.walk import subgraphs
from runtime.graph.weight_data import weights

MAX_NODES = 1_000_000  # once local functions are inlined
MAX_DEPTH = 30  # of subgraphs and calls of local functions, together
_MAX_INT32 = 2**31 - 1
_DTYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
# Attributes that count something.
_COUNTS = frozenset(
    {"num_heads", "kv_num_heads", "q_num_heads", "num_outputs", "num_scan_inputs", "rotary_embedding_dim"}
)


def check_size(model: ir.Model, label: str) -> None:
    """Count the nodes without inlining, as a few functions that call each other twice can stand for billions."""
    sizes: dict[tuple[int, int], int] = {}  # by a graph's id and its depth

    def size(graph: Sequence[ir.Node], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ModelError(f"{label} nests subgraphs or functions more than {MAX_DEPTH} deep, or one calls itself")
        key = (id(graph), depth)
        if key not in sizes:
            total = len(graph)
            for node in graph:
                if node.op_identifier() in model.functions:
                    total += size(model.functions[node.op_identifier()], depth + 1)
                for body in subgraphs(node):
                    total += size(body, depth + 1)
            sizes[key] = total
        return sizes[key]

    count = size(model.graph, 0)
    if count > MAX_NODES:
        raise ModelError(f"{label} has {count:,} nodes with its functions inlined; the limit is {MAX_NODES:,}")


def check_nodes(model: ir.Model, label: str) -> None:
    """The checks for a model whose functions are inlined. `label` names it in errors."""
    _check_defined(model, label)
    _check_opsets(model, label)
    for node in model.graph.all_nodes():
        _check_node(node, model.opset_imports.get(node.domain), label)


def check_values(model: ir.Model, label: str) -> None:
    for value in model.graph.inputs:
        if not value.is_initializer() and (fault := _input_fault(value)):
            raise ModelError(f"input {value.name!r} of {label} {fault}")
    for value in weights(model):
        _check_data(value.const_value, value.name, label)


def check_not_empty(model: ir.Model, label: str) -> None:
    for index, value in enumerate(model.graph.inputs):
        dims = declared_dims(value)
        if not value.is_initializer() and 0 in dims and (index == 0 or not _may_be_empty(value, dims)):
            raise ModelError(
                f"input {value.name!r} of {label} has shape {dims}, so it is always empty; "
                "export it with a size or a name in place of the 0"
            )


def _check_opsets(model: ir.Model, label: str) -> None:
    newest = onnx.defs.onnx_opset_version()
    opset = model.opset_imports.get("")
    if opset is not None and not 1 <= opset <= newest:
        raise ModelError(f"{label} has opset {opset}, and the newest known is {newest}; export it with an earlier one")
    for domain, version in model.opset_imports.items():
        if not 0 <= version <= _MAX_INT32:
            raise ModelError(f"{label} has opset {version} for the domain {domain!r}; export it again")


def _check_node(node: ir.Node, opset: int | None, label: str) -> None:
    schema = schema_of(node.domain, node.op_type, 1 if opset is None else opset)
    if schema is None or (opset is None and not node.domain):
        of_domain = f" of domain {node.domain!r}" if node.domain else ""
        where = f"{label} has an op {node.op_type!r}{of_domain} (node {node.name!r})"
        if not is_known_op(node.domain, node.op_type):
            raise ModelError(f"{where} that neither ONNX nor onnxruntime defines; export it without custom ops")
        if opset is None:
            raise ModelError(f"{where} but declares no opset; export it again")
        raise ModelError(f"{where} that does not exist at its opset {opset}; export it again")
    if fault := schema.structure_fault(node) or _attribute_fault(node):
        raise ModelError(f"{label} is not a valid ONNX model: {node.op_type} node {node.name!r} {fault}")
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.TENSOR:
            _check_data(attribute.value, node.name, label)


def _attribute_fault(node: ir.Node) -> str | None:
    """What the schemas say of attributes only in words."""
    if node.op_type == "Constant" and len(node.attributes) != 1:
        return "needs exactly one attribute"
    if node.op_type == "Cast" and node.attributes["to"].value not in _DTYPES:
        return f"casts to the unknown type {node.attributes['to'].value}"
    for name in _COUNTS & node.attributes.keys():
        count = node.attributes[name].value
        if not isinstance(count, int) or not 0 <= count <= _MAX_INT32:
            return f"has {count} for its attribute {name}"
    return None


def _input_fault(value: ir.Value) -> str | None:
    if value.type is None or value.dtype == ir.DataType.UNDEFINED:
        return "has no type; export the model again"
    dims = declared_dims(value)
    if math.prod(dim for dim in dims if isinstance(dim, int) and dim) > _MAX_INT32:
        return f"has shape {dims}, and the most elements that an input can have are {_MAX_INT32:,}"
    return None


def _may_be_empty(value: ir.Value, dims: Sequence[int | str]) -> bool:
    """A list, an operand of fused ops, or a KV cache along one of its inner axes."""
    if len(dims) == 1 or all(node.op_type in FUSED_OP_TYPES for node in value.consumers()):
        return True
    return value.dtype is not None and value.dtype.is_floating_point() and 0 not in (dims[0], dims[-1])


def _check_defined(model: ir.Model, label: str) -> None:
    for graph in model.graphs():
        node_inputs = [value for node in graph for value in node.inputs]
        for value in (*node_inputs, *graph.outputs):
            if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"{label} is not a valid ONNX model: nothing defines {value.name!r}")


def _check_data(tensor: ir.TensorProtocol | None, name: str | None, label: str) -> None:
    if tensor is not None and not _fits_its_shape(tensor):
        raise ModelError(f"{label} is damaged: the data of {name!r} does not fit its shape {tensor.shape}")


def _fits_its_shape(tensor: ir.TensorProtocol) -> bool:
    """Whether external data lies within its file is checked when that is opened."""
    try:
        if any(dim < 0 for dim in tensor.shape.numpy()):
            return False
        if isinstance(tensor, ir.ExternalTensor):
            return not tensor.length or tensor.length >= tensor.nbytes
        return tensor.numpy().size == tensor.size
    except (ValueError, TypeError, AssertionError):  # onnx-ir asserts that the data is in the field for its type
        return False
