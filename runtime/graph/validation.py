"""What a model must satisfy before any work is spent on it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import onnx
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.walk import subgraphs

MAX_NODES = 1_000_000  # once local functions are inlined
MAX_DEPTH = 30  # of subgraphs and calls of local functions, together


def check_size(model: ir.Model, label: str) -> None:
    """Without inlining, as a few functions that call each other twice can stand for billions of nodes."""
    sizes: dict[tuple[int, int], int] = {}

    def size(graph: Sequence[ir.Node], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ModelError(f"{label} nests subgraphs or functions more than {MAX_DEPTH} deep, or one calls itself")
        if (key := (id(graph), depth)) not in sizes:
            called = [
                model.functions[node.op_identifier()] for node in graph if node.op_identifier() in model.functions
            ]
            inner = [*called, *(body for node in graph for body in subgraphs(node))]
            sizes[key] = len(graph) + sum(size(each, depth + 1) for each in inner)
        return sizes[key]

    if (count := size(model.graph, 0)) > MAX_NODES:
        raise ModelError(f"{label} has {count:,} nodes with its functions inlined; the limit is {MAX_NODES:,}")


@cache
def _onnxruntime_ops() -> frozenset[tuple[str, str]]:
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    return frozenset((schema.domain, schema.name) for schema in get_all_operator_schema())


def check_ops(model: ir.Model, label: str) -> None:
    newest, opset = onnx.defs.onnx_opset_version(), model.opset_imports.get("")
    if opset is not None and not 1 <= opset <= newest:
        raise ModelError(f"{label} has opset {opset}, and the newest known is {newest}; export it with an earlier one")
    for (domain, op_type), node in {(node.domain, node.op_type): node for node in model.graph.all_nodes()}.items():
        where = f"{label} has an op {op_type!r}{f' of domain {domain!r}' * bool(domain)} (node {node.name!r})"
        if not onnx.defs.has(op_type, domain) and (domain, op_type) not in _onnxruntime_ops():
            raise ModelError(f"{where} that neither ONNX nor onnxruntime defines; export it without custom ops")
        if not domain and opset is None:
            raise ModelError(f"{where} but declares no opset; export it again")


def check_operands(model: ir.Model, label: str) -> None:
    opset = model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        if not node.domain and len(node.inputs) < (least := _least_inputs(node.op_type, opset)):
            raise ModelError(
                f"{label} is not a valid ONNX model: {node.op_type} node {node.name!r} needs {least} inputs"
            )


@cache
def _least_inputs(op_type: str, opset: int) -> int:
    return onnx.defs.get_schema(op_type, opset).min_input if onnx.defs.has(op_type, opset) else 0


def check_defined(model: ir.Model, label: str) -> None:
    for graph in model.graphs():
        for value in (*(value for node in graph for value in node.inputs), *graph.outputs):
            if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"{label} is not a valid ONNX model: nothing defines {value.name!r}")


def check_weight(value: ir.Value, label: str) -> None:
    """A weight must have as many elements as its shape says."""
    tensor = value.const_value
    if tensor is None or tensor.dtype.is_string():
        return
    try:
        whole = min(tensor.shape.numpy(), default=0) >= 0 and (
            isinstance(tensor, ir.ExternalTensor) or tensor.numpy().size == tensor.size
        )
    except (ValueError, TypeError):
        whole = False
    if not whole:
        raise ModelError(f"{label} is damaged: the data of {value.name!r} does not fit its shape {tensor.shape}")
