"""What a model must satisfy before any work is spent on it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import onnx
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.walk import subgraphs
from runtime.graph.weight_data import weights

MAX_NODES = 1_000_000  # once local functions are inlined
MAX_DEPTH = 30  # of subgraphs and calls of local functions, together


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


def check_model(model: ir.Model, label: str) -> None:
    """The checks for a model whose functions are inlined. `label` names it in errors."""
    _check_defined(model, label)
    _check_ops(model, label)
    _check_operands(model, label)
    for value in weights(model):
        _check_weight(value, label)


@cache
def _onnxruntime_ops() -> frozenset[tuple[str, str]]:
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    return frozenset((schema.domain, schema.name) for schema in get_all_operator_schema())


def _check_ops(model: ir.Model, label: str) -> None:
    newest = onnx.defs.onnx_opset_version()
    opset = model.opset_imports.get("")
    if opset is not None and not 1 <= opset <= newest:
        raise ModelError(f"{label} has opset {opset}, and the newest known is {newest}; export it with an earlier one")
    one_of_each = {(node.domain, node.op_type): node for node in model.graph.all_nodes()}
    for (domain, op_type), node in one_of_each.items():
        of_domain = f" of domain {domain!r}" if domain else ""
        where = f"{label} has an op {op_type!r}{of_domain} (node {node.name!r})"
        if not onnx.defs.has(op_type, domain) and (domain, op_type) not in _onnxruntime_ops():
            raise ModelError(f"{where} that neither ONNX nor onnxruntime defines; export it without custom ops")
        if not domain and opset is None:
            raise ModelError(f"{where} but declares no opset; export it again")


def _check_operands(model: ir.Model, label: str) -> None:
    opset = model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        needed = 0 if node.domain else _min_inputs(node.op_type, opset)
        if len(node.inputs) < needed:
            raise ModelError(
                f"{label} is not a valid ONNX model: {node.op_type} node {node.name!r} needs {needed} inputs"
            )


@cache
def _min_inputs(op_type: str, opset: int) -> int:
    return onnx.defs.get_schema(op_type, opset).min_input if onnx.defs.has(op_type, opset) else 0


def _check_defined(model: ir.Model, label: str) -> None:
    for graph in model.graphs():
        node_inputs = [value for node in graph for value in node.inputs]
        for value in (*node_inputs, *graph.outputs):
            if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"{label} is not a valid ONNX model: nothing defines {value.name!r}")


def _check_weight(value: ir.Value, label: str) -> None:
    tensor = value.const_value
    if tensor is not None and not tensor.dtype.is_string() and not _fits_its_shape(tensor):
        raise ModelError(f"{label} is damaged: the data of {value.name!r} does not fit its shape {tensor.shape}")


def _fits_its_shape(tensor: ir.TensorProtocol) -> bool:
    """The size of external data is checked when its file is opened."""
    try:
        if any(dim < 0 for dim in tensor.shape.numpy()):
            return False
        return isinstance(tensor, ir.ExternalTensor) or tensor.numpy().size == tensor.size
    except (ValueError, TypeError):
        return False
