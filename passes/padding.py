"""Decide whether a left-padded row of a batch gives what it gives alone. When in doubt, it does not."""

from __future__ import annotations

import onnx_ir as ir

from passes.attention.core import Axes, Term
from passes.attention.mask import MaskReader
from passes.axes import Place, extent, input_of
from passes.builder import Builder
from passes.log import Miss
from passes.probing import Prober
from runtime.graph.views import VIEWS, broadcast_index
from runtime.graph.walk import ancestors, operands
from runtime.ops.gqa import OP_TYPE, Slot, geometry_of

_DATA_SLOTS = (Slot.QUERY, Slot.KEY, Slot.VALUE, Slot.COS, Slot.SIN)
_ACROSS_TOKENS = ("Range", "CumSum", "Trilu", "Conv", "Scan", "Loop", "If", "Attention", "MultiHeadAttention")


def honours_padding(build: Builder, prober: Prober) -> bool:
    """True if tokens meet only in fused attention that hides padded keys, and positions come only from their input."""
    interface, graph = prober.interface, build.graph
    nodes = [node for node in graph if node.op_type == OP_TYPE]
    caches = {value.name for node in nodes for value in node.inputs[Slot.PAST_KEY : Slot.PAST_VALUE + 1] if value}
    logits = [value for value in graph.outputs if value.name == interface.logits]
    if not (nodes and logits and interface.named("mask") and caches >= set(interface.state)):
        return False
    masks = MaskReader(build, prober)
    return all(_hides_padding(build, masks, node) for node in nodes) and not any(
        _depends_on_slot(build, prober, value) for value in ancestors(logits[0], _data_operands)
    )


def _hides_padding(build: Builder, masks: MaskReader, node: ir.Node) -> bool:
    op = build.analysis.op(node)
    if not op.has(Slot.BIAS) or (op.attr("do_rotary", 0) and not op.has(Slot.POSITIONS)):
        return False
    geometry = geometry_of(op)
    axes = Axes.of(op.shape()[0], geometry.heads, op.shape()[1], op.shape(Slot.BIAS)[3], geometry.head_size)
    at = (axes.b, axes.h, axes.s, axes.t)
    bias = Place(input_of(node, Slot.BIAS), broadcast_index(at, tuple(map(extent, at)), op.shape(Slot.BIAS)))
    try:
        return masks.read(axes, [Term(bias)], [], None, causal=False).padding is not None
    except Miss:
        return False


def _data_operands(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None:
        return []
    if node.op_type == OP_TYPE:
        return [found for slot, found in enumerate(node.inputs) if slot in _DATA_SLOTS and found is not None]
    sized = node.op_type in ("Pad", "ConstantOfShape", *VIEWS) and node.op_type != "Gather"
    return operands(node)[: int(node.op_type != "ConstantOfShape")] if sized else operands(node)


def _depends_on_slot(build: Builder, prober: Prober, value: ir.Value) -> bool:
    """Whether a value could differ when its token moves to another slot or gets other neighbours in the batch."""
    node, fact = value.producer(), build.facts[value]
    if node is None:
        return value.is_graph_input() and prober.role(value) not in ("tokens", "positions", "segments")
    if node.op_type in _ACROSS_TOKENS or fact.contents is not None or fact.shape is None:
        return True
    op = build.analysis.op(node)
    if node.op_type == "Slice":
        return any(op.fact(slot).constant is None for slot in (1, 2) if op.has(slot))
    if node.op_type.startswith("Reduce"):
        return any(not isinstance(op.shape()[axis], int) for axis in op.reduced_axes())
    return node.op_type == "Softmax" and not isinstance(fact.shape[-1], int)
