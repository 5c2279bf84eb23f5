"""Which weights are quantized, and why each other one is not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from compiler.quantization.blocks import Format
from compiler.quantization.experts import Experts
from compiler.quantization.matrices import FLOATS, Matrix, find_matrices, tensor_of
from compiler.quantization.sensitive import Sensitivity
from passes.interface import describe
from passes.log import Record, record
from runtime.graph.facts import FOLD_LIMIT, MICROSOFT, Unknown
from runtime.graph.inference import Analysis
from runtime.graph.interface import Interface
from runtime.graph.weight_data import weights
from runtime.ops import moe
from runtime.ops.shape_rules import analyse

PASS = "quantize"


def note(reason: str, node: ir.Node | None = None, **fields: Any) -> Record:
    return record(PASS, "note", reason, op=node.op_type if node else None, anchor=node.name if node else None, **fields)


def _kept(reason: str, node: ir.Node | None, weight: ir.Value | None) -> Record:
    return note(f"left as it is: {reason}", node, decision="kept", weight=weight.name if weight else None)


@dataclass
class Selection:
    matrices: list[Matrix] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    log: list[Record] = field(default_factory=list)  # of what is left as it is


def select(model: ir.Model, form: Format) -> Selection:
    analysis = analyse(model)
    interface = Interface.read_if_stored(model) or describe(analysis, {})
    sensitivity = Sensitivity(model)
    selection = Selection()
    for matrix in find_matrices(model, interface):
        if reason := sensitivity.reason_to_keep(matrix, form):
            selection.log.append(_kept(reason, matrix.readers[0], matrix.stored.value))
        else:
            selection.matrices.append(matrix)
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == (MICROSOFT, moe.OP_TYPE):
            _select_experts(selection, analysis, node, form)
    return selection


def _select_experts(selection: Selection, analysis: Analysis, node: ir.Node, form: Format) -> None:
    try:
        if node.graph is not analysis.model.graph:
            raise Unknown
        experts = Experts.of(analysis.op(node))
    except Unknown:
        reason: str | None = "its sizes are known only when it runs"
    else:
        reason = experts.reason_to_keep(form)
    if reason:
        selection.log.append(_kept(reason, node, node.inputs[2]))
    else:
        selection.experts.append(experts)


def remaining(model: ir.Model, log: list[Record]) -> Iterator[Record]:
    """Records for the large float weights that a quantized model still has, and that the log does not explain."""
    explained = {entry.get("weight") for entry in log if entry.get("decision") == "kept"}
    for value in weights(model):
        tensor = tensor_of(value)
        readers = list(value.consumers())
        is_large = tensor.dtype in FLOATS and len(tensor.shape) > 1 and tensor.size > FOLD_LIMIT
        is_ours = any(node.op_type.endswith(("NBits", "MoE", "Quantized")) for node in readers)
        if is_large and readers and not is_ours and value.name not in explained:
            yield _kept("it is not the plain weight of a matmul, nor a table of tokens", readers[0], value)
