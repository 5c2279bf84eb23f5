"""Read a recurrence from `LinearAttention`, in the standard domain or in `com.microsoft`."""

from __future__ import annotations

import onnx_ir as ir

from passes.axes import Place, input_of
from passes.log import Miss
from passes.recurrence.core import STAYS, Axes, Recurrence
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Op
from runtime.graph.hybrid_rules import LinearHeads, linear_heads
from runtime.graph.walk import used_output

OPERATORS = ("LinearAttention", f"{MICROSOFT}.LinearAttention")
PROVED = ("the operator's schema defines this rule, and each of its attributes and outputs is accounted for",)

_SLOTS = {"query": 0, "key": 1, "value": 2, "state": 3, "decay": 4, "beta": 5}
_GATES = {"linear": (), "gated": ("decay",), "delta": ("beta",), "gated_delta": ("decay", "beta")}
_ATTRIBUTES = {"chunk_size", "kv_num_heads", "q_num_heads", "scale", "state_window", "update_rule", "v_num_heads"}


def read_operator(op: Op) -> Recurrence:
    node = op.node
    roles = _roles(op)
    heads = linear_heads(op)
    batch, sequence, _ = op.shape()
    axes = Axes.of(batch, sequence, heads.output, heads.key_size, heads.value_size)

    def packed(value: ir.Value, own_heads: int, channel: Dim, size: Dim) -> Place:
        return Place(value, (axes.b, axes.s, axes.h // (heads.output // own_heads) * size + channel))

    def state(value: ir.Value) -> Place:
        return Place(value, (axes.b, axes.h // (heads.output // heads.value), axes.k, axes.v))

    def operand(role: str) -> Place:
        value = input_of(node, _SLOTS[role])
        if role == "state":
            return state(value)
        if role == "value":
            return packed(value, heads.value, axes.v, heads.value_size)
        if role in ("query", "key"):
            return packed(value, heads.query if role == "query" else heads.key, axes.k, heads.key_size)
        width = _gate_width(op, role, heads)
        if width in (1, heads.value):
            return packed(value, width, 0, 1)
        return packed(value, heads.value, axes.k, heads.key_size)

    operands = {role: operand(role) for role in roles}
    present = used_output(node, 1)
    (key_size,) = expr.fixed([heads.key_size])
    return Recurrence(
        axes,
        operands,
        output=packed(node.outputs[0], heads.output, axes.v, heads.value_size),
        present=state(present) if present else None,
        scale=op.attr("scale", 0.0) or key_size**-0.5,
        sources={place.value: role for role, place in operands.items() if not place.value.is_initializer()},
        form="LinearAttention",
        repeats=heads.output // heads.value,
    )


def _roles(op: Op) -> list[str]:
    """Those of the inputs that the node reads. Raises `Miss` if the fused op cannot do all that the node does."""
    if op.attr("state_window", 0):
        raise Miss("state_window keeps several states, and the op keeps one", "export with state_window=0")
    if used_output(op.node, 2) is not None:
        raise Miss("the state after each token is used, and the op gives only the last", "export without that output")
    for name in op.node.attributes.keys() - _ATTRIBUTES:
        raise Miss(f"its attribute {name} is not known", STAYS)
    rule = op.attr("update_rule", "gated_delta")
    if rule not in _GATES:
        raise Miss(f"its update_rule {rule!r} is not known", STAYS)
    for gate in _GATES[rule]:
        if not op.has(_SLOTS[gate]):
            raise Miss(f"the {gate} that the {rule} rule needs is missing", STAYS)
    if expr.symbols(*(op.shape(slot)[-1] for slot in range(3))):
        raise Miss("its head sizes are not fixed", "export with fixed channel counts")
    return ["query", "key", "value", *(["state"] if op.has(_SLOTS["state"]) else []), *_GATES[rule]]


def _gate_width(op: Op, role: str, heads: LinearHeads) -> int:
    shape = op.shape(_SLOTS[role])
    widths = (heads.value, 1 if role == "beta" else heads.value * heads.key_size)
    if shape[:-1] != op.shape()[:-1] or shape[-1] not in widths:
        raise Miss(f"its {role} has shape {list(shape)}, which the schema does not allow", STAYS)
    return expr.fixed(shape[-1:])[0]
