"""Read a recurrence from `LinearAttention`, in the standard domain or in `com.microsoft`."""

from __future__ import annotations

import onnx_ir as ir

from passes.axes import Place, input_of
from passes.builder import Builder
from passes.log import Miss
from passes.recurrence.core import Axes, Recurrence
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.walk import used_output

_ROLES = ("query", "key", "value", "state", "decay", "beta")


def read_operator(build: Builder, node: ir.Node) -> Recurrence:
    op = build.analysis.op(node)
    if op.attr("state_window", 0):
        raise Miss("state_window keeps several states, and the op keeps one", "export with state_window=0")
    (batch, sequence, width), query_heads, kv_heads = (
        op.shape(),
        op.required("q_num_heads"),
        op.required("kv_num_heads"),
    )
    heads, key_size, value_size = max(query_heads, kv_heads), width // query_heads, op.shape(2)[-1] // kv_heads
    axes, rule = Axes.of(batch, sequence, heads, key_size, value_size), op.attr("update_rule", "gated_delta")

    def packed(value: ir.Value, channel: Dim, size: Dim) -> Place:
        own_heads = build.analysis.shape(value)[-1] // size
        return Place(value, (axes.b, axes.s, axes.h // (heads // own_heads) * size + channel))

    def state(value: ir.Value) -> Place:
        return Place(value, (axes.b, axes.h // (heads // kv_heads), axes.k, axes.v))

    given = {role: input_of(node, slot) for slot, role in enumerate(_ROLES) if op.has(slot)}
    given = {role: value for role, value in given.items() if {"decay": "gated", "beta": "delta"}.get(role, "") in rule}
    per_key = "decay" in given and op.shape(4)[-1] != kv_heads
    channels = {"query": (axes.k, key_size), "key": (axes.k, key_size), "value": (axes.v, value_size)}
    channels |= {"decay": (axes.k, key_size)} if per_key else {}
    operands = {r: state(v) if r == "state" else packed(v, *channels.get(r, (0, 1))) for r, v in given.items()}
    present = used_output(node, 1)
    return Recurrence(
        axes,
        operands,
        packed(node.outputs[0], axes.v, value_size),
        state(present) if present else None,
        op.attr("scale", 0.0) or expr.fixed([key_size])[0] ** -0.5,
        {value: role for role, value in given.items() if not value.is_initializer()},
        "LinearAttention",
        heads // kv_heads,
    )
