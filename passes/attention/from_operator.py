"""Read an attention's arithmetic from the standard `Attention` op or from `com.microsoft.MultiHeadAttention`."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from passes.attention.core import MASKED, Axes, Core, Past, Term
from passes.axes import Place, extent, holds, input_of
from passes.builder import Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.attention_rules import split_heads
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Op
from runtime.graph.views import broadcast_index
from runtime.graph.walk import used_output

OPERATORS = ("Attention", f"{MICROSOFT}.MultiHeadAttention")
_KEEP = "none needed: the node stays as it is"
_MICROSOFT_ATTRIBUTES = {"num_heads", "scale", "unidirectional", "mask_filter_value"}
_STANDARD_ATTRIBUTES = {
    "q_num_heads",
    "kv_num_heads",
    "scale",
    "is_causal",
    "softcap",
    "softmax_precision",
    "qk_matmul_output_mode",
}


def read_operator(build: Builder, node: ir.Node) -> Core:
    op = build.analysis.op(node)
    standard = not node.domain
    past_slot = 4 if standard else 6
    _require_known_form(op, past_slot)
    query_heads = op.attr("q_num_heads" if standard else "num_heads")
    batch, heads, sequence, size = split_heads(op.shape(0), query_heads)
    _, kv_heads, new, _ = split_heads(op.shape(1), op.attr("kv_num_heads", query_heads))
    *_, value_size = split_heads(op.shape(2), op.attr("kv_num_heads", query_heads))
    if not isinstance(heads, int) or not isinstance(size, int):
        raise Miss("the heads have no fixed number and size", _KEEP)
    has_past = op.has(past_slot)
    if has_past and new != sequence:
        raise Miss("the new keys are not as many as the queries", _KEEP)
    axes = Axes.of(batch, heads, sequence, new + (op.shape(past_slot)[2] if has_past else 0), size)
    causal = bool(op.attr("is_causal" if standard else "unidirectional", 0))
    if causal and new != sequence:
        raise Miss("is_causal aligns the queries with the first keys, although there are more keys", _KEEP)

    def place(value: ir.Value, head: Dim, token: Dim, d: Dim = axes.d) -> Place:
        packed = len(build.analysis.shape(value)) == 3
        return Place(value, (axes.b, token, head * extent(d) + d) if packed else (axes.b, head, token, d))

    query, key, value = [input_of(node, slot) for slot in range(3)] if standard else _with_bias(build, op)
    kv_head = axes.h // (heads // kv_heads)
    token = axes.s if has_past else axes.t
    channel = expr.index("d", value_size)
    core = Core(
        axes,
        place(query, axes.h, axes.s),
        place(key, kv_head, token),
        place(value, kv_head, token, channel),
        place(node.outputs[0], axes.h, axes.s, channel),
        scale=op.attr("scale", 0.0) or size**-0.5,
        channel=channel,
        terms=_terms(build, op, axes),
        softcap=op.attr("softcap", 0.0),
        causal=causal,
    )
    presents = used_output(node, 1), used_output(node, 2)
    if has_past:
        return replace(core, past=Past(input_of(node, past_slot), input_of(node, past_slot + 1), *presents))
    if any(presents):
        empty = [build.expand(build.constant(0, op.dtype()), (batch, kv_heads, 0, n)) for n in (size, value_size)]
        key_at, value_at = (found.where(axes.t, axes.s) for found in (core.key, core.value))
        return replace(core, key=key_at, value=value_at, past=Past(empty[0], empty[1], *presents))
    return core


def _require_known_form(op: Op, past_slot: int) -> None:
    node = op.node
    if used_output(node, 3):
        raise Miss("the attention scores are also used elsewhere", "export without output_attentions")
    if any(op.has(slot) for slot in range(past_slot + 2, len(op.inputs))):
        raise Miss(f"{node.op_type} is given its own cache lengths", _KEEP)
    if not op.has(1) or not op.has(2):
        raise Miss("queries, keys and values arrive packed per head", _KEEP)
    known = _MICROSOFT_ATTRIBUTES if node.domain else _STANDARD_ATTRIBUTES
    for name in node.attributes:
        if name not in known and not (name.endswith("window_size") and op.attr(name) == -1):
            raise Miss(f"attribute {name} of {node.op_type} is not understood", _KEEP)
    if op.attr("softcap", 0.0) < 0:
        raise Miss("the softcap is negative", _KEEP)
    if not holds(ir.DataType(op.attr("softmax_precision", op.dtype())), op.dtype()):
        raise Miss("softmax_precision is narrower than the inputs' type", _KEEP)
    if op.attr("unidirectional", 0) and op.attr("mask_filter_value", MASKED) > MASKED:
        raise Miss("mask_filter_value is too high to hide later keys", _KEEP)
    if node.domain and op.has(past_slot) and len(op.shape(1)) != 3:
        raise Miss("keys that are already split into heads are given together with a past", _KEEP)


def _with_bias(build: Builder, op: Op) -> list[ir.Value]:
    values = [input_of(op.node, slot) for slot in range(3)]
    if not op.has(3):
        return values
    if any(len(op.shape(slot)) != 3 for slot in range(3)):
        raise Miss("a projection bias is given for keys that are already split into heads", _KEEP)
    start: Dim = 0
    for slot, value in enumerate(values):
        end = start + op.shape(slot)[2]
        values[slot] = build.op("Add", value, build.slice(input_of(op.node, 3), 0, start, end))
        start = end
    return values


def _terms(build: Builder, op: Op, axes: Axes) -> tuple[Term, ...]:
    at = (axes.b, axes.h, axes.s, axes.t)
    terms = []
    slot = 5 if op.node.domain else 3
    if op.has(slot):
        if op.shape(slot)[-1:] != (axes.lengths.keys,):  # the op does not broadcast it, but hides the other keys
            raise Miss("the mask may be shorter than the keys", _KEEP)
        place = Place(input_of(op.node, slot), broadcast_index(at, tuple(map(extent, at)), op.shape(slot)))
        terms.append(Term(place, keep=True if op.dtype(slot) == ir.DataType.BOOL else None))
    if op.node.domain and op.has(4):
        if len(op.shape(4)) not in (2, 3):
            raise Miss("key_padding_mask holds lengths", _KEEP)
        picked = (axes.b, axes.t) if len(op.shape(4)) == 2 else (axes.b, axes.s, axes.t)
        shown = build.op("Greater", input_of(op.node, 4), build.constant(0, op.dtype(4)))
        fills = [build.constant(fill, ir.DataType.FLOAT) for fill in (0, op.attr("mask_filter_value", MASKED))]
        index = broadcast_index(picked, tuple(map(extent, picked)), op.shape(4))
        terms.append(Term(Place(build.op("Where", shown, *fills), index)))
    return tuple(terms)
