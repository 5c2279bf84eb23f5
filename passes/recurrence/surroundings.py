"""Fuse what surrounds a recurrence: the short causal convolution with its state, and the gated RMS norm."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from passes.axes import input_of
from passes.builder import Builder
from passes.check import Checker, replace_if_equal
from passes.log import Record
from passes.norms import only_user, other_input
from runtime.graph.facts import MICROSOFT, op_name
from runtime.graph.views import RESHAPES


def _silu_of(value: ir.Value) -> ir.Value | None:
    """`value * sigmoid(value)`, if nothing else reads `value`."""
    users = sorted(value.consumers(), key=op_name)
    if [op_name(user) for user in users] != ["Mul", "Sigmoid"] or value.is_graph_output():
        return None
    return users[0].outputs[0] if only_user(users[1].outputs[0], "Mul") is users[0] else None


def fuse_convolutions(build: Builder, checker: Checker) -> Iterator[Record]:
    """`Conv(Concat(state, x))`, depthwise, of which the last `len(x)` positions are kept, with or without SiLU."""
    facts = build.facts
    for conv in [node for node in build.graph if op_name(node) == "Conv"]:
        joined, op = input_of(conv, 0).producer(), build.analysis.op(conv)
        if joined is None or op_name(joined) != "Concat" or len(joined.inputs) != 2:
            continue
        past, source = input_of(joined, 0), input_of(joined, 1)
        state, shape, weight = (facts[value].shape or () for value in (past, source, input_of(conv, 1)))
        if (
            len(shape) != 3
            or weight[:2] != (shape[1], 1)
            or op.attr("dilations", [1])[0] != 1
            or state[:2] != shape[:2]
        ):
            continue
        if not isinstance(state[2], int) or not isinstance(weight[2], int) or not 1 < weight[2] <= state[2] + 1:
            continue
        result, activation, done = conv.outputs[0], "none", None
        while True:
            done = (result, activation) if facts[result].shape == shape else done
            if activation == "none" and (activated := _silu_of(result)):
                result, activation = activated, "silu"
            elif done is None and (cut := only_user(result, "Slice")):
                result = cut.outputs[0]
            else:
                break
        if done is not None:
            recent = build.slice(past, 2, state[2] - weight[2] + 1, state[2])
            inputs = [source, conv.inputs[1], conv.inputs[2] if op.has(2) else None, recent]
            node = build.node("CausalConvWithState", inputs, domain=MICROSOFT, outputs=2, activation=done[1])
            swaps = {done[0]: node.outputs[0]}
            for user in joined.outputs[0].consumers():  # the next state, where it is exactly what the op keeps
                fact = facts[user.outputs[0]]
                if (
                    fact.view
                    and fact.shape == facts[node.outputs[1]].shape
                    and op_name(user) == "Slice"
                    and fact.view((0, 0, 0)) == (0, 0, shape[2] + state[2] - weight[2] + 1)
                ):
                    swaps[user.outputs[0]] = node.outputs[1]
            yield replace_if_equal(
                build, checker, "convolutions", conv, node, swaps, [past, source], {"activation": done[1]}
            )


def _narrow(build: Builder, value: ir.Value, dtype: ir.DataType | None) -> ir.Value | None:
    """`value` in `dtype`, if it has that type or was widened from it."""
    node = value.producer()
    value = input_of(node, 0) if node and op_name(node) == "Cast" and build.facts[value].dtype != dtype else value
    return value if build.facts[value].dtype == dtype else None


def fuse_gated_norms(build: Builder, checker: Checker) -> Iterator[Record]:
    """An RMS norm of a recurrence's output, times `silu(gate)` or `sigmoid(gate)`."""
    facts = build.facts
    for norm in [n for n in build.graph if op_name(n) in ("RMSNormalization", "SimplifiedLayerNormalization")]:
        op, normed = build.analysis.op(norm), norm.outputs[0]
        normed = cast.outputs[0] if (cast := only_user(normed, "Cast")) else normed
        if (gating := only_user(normed, "Mul")) is None or not _follows_recurrence(input_of(norm, 0)):
            continue
        opened, activation = other_input(gating, normed), "sigmoid"
        node = opened.producer()
        if node is not None and op_name(node) == "Mul":
            gate, activation = (
                next((value for value in node.inputs if value and _silu_of(value) is opened), None),
                "silu",
            )
        else:
            gate = node.inputs[0] if node is not None and op_name(node) == "Sigmoid" else None
        gate, result = _narrow(build, gate, op.dtype()) if gate else None, gating.outputs[0]
        if facts[result].dtype != op.dtype() and (cast := only_user(result, "Cast")):
            result = cast.outputs[0]
        same = gate is not None and facts[gate].shape == op.shape() and facts[result].dtype == op.dtype() == op.dtype(1)
        if gate is not None and same and op.axis(op.attr("axis", -1)) == len(op.shape()) - 1:
            epsilon = op.attr("epsilon", 1e-5)
            fused = build.node(
                "GatedRMSNorm", [*norm.inputs, gate], domain=MICROSOFT, epsilon=epsilon, activation=activation
            )
            sources = [input_of(norm, 0), gate]
            yield replace_if_equal(
                build, checker, "norms", norm, fused, {result: fused.outputs[0]}, sources, {"gate": activation}
            )


def _follows_recurrence(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and op_name(node) in (*RESHAPES, "Transpose", "Cast"):
        value = input_of(node, 0)
    return node is not None and node.op_type == "GatedDeltaNet"
