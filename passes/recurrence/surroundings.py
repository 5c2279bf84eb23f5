"""Fuse what surrounds a recurrence: the short causal convolution with its state, and the gated RMS norm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.axes import input_of, variables
from passes.builder import Builder
from passes.check import Checker, replace_if_equal
from passes.log import Miss, Record, record
from passes.norms import only_user, other_input
from passes.recurrence.algebra import holds
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Facts, Op, op_name
from runtime.graph.views import RESHAPES

_CONVOLUTION = "CausalConvWithState"
_STAY = "none needed: these nodes stay as they are"
_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
_CONVOLUTION_PROVED = "at every length, each kept position is the depthwise window that ends at its own token"
_STATE_PROVED = "at every length, the next state is the last columns of the old state and the input"
_NORM_PROVED = "the nodes are the op's formula, along the last axis, and none of them rounds more than the op"


@dataclass(frozen=True)
class _Convolution:
    """`Conv(Concat(past, source))`, depthwise. `result` is what is kept of it, in the shape of `source`."""

    op: Op
    past: ir.Value
    source: ir.Value
    result: ir.Value
    activation: str
    slices: Sequence[ir.Value]  # between the Conv and `result`
    past_length: int
    kernel_size: int

    @property
    def first_used(self) -> int:
        """The first column of the past that a causal window reads."""
        return self.past_length - self.kernel_size + 1


def _silu_of(value: ir.Value) -> ir.Value | None:
    """`value * sigmoid(value)`, if nothing else reads `value`."""
    users = sorted(value.consumers(), key=op_name)
    if [op_name(user) for user in users] != ["Mul", "Sigmoid"] or value.is_graph_output():
        return None
    return users[0].outputs[0] if only_user(users[1].outputs[0], "Mul") is users[0] else None


def _with_proof(outcome: Record, proved: Sequence[str]) -> Record:
    return outcome | {"proved": list(proved), "requires": []} if outcome["status"] == "fused" else outcome


def fuse_convolutions(build: Builder, checker: Checker) -> Iterator[Record]:
    for conv in [node for node in build.graph if op_name(node) == "Conv"]:
        found = _recognise_convolution(build.facts, build.analysis.op(conv))
        if found is None:
            continue
        try:
            _prove_causal(build.facts, found)
        except Miss as miss:
            yield record("convolutions", "missed", miss.reason, op=_CONVOLUTION, anchor=conv.name, hint=miss.hint)
        else:
            yield _replace_convolution(build, checker, found)


def _recognise_convolution(facts: Facts, op: Op) -> _Convolution | None:
    joined = input_of(op.node, 0).producer()
    if joined is None or op_name(joined) != "Concat" or len(joined.inputs) != 2:
        return None
    past = input_of(joined, 0)
    source = input_of(joined, 1)
    state, shape, weight = (facts[value].shape or () for value in (past, source, input_of(op.node, 1)))
    if any(len(each) != 3 for each in (state, shape, weight)) or joined.attributes["axis"].as_int() not in (2, -1):
        return None
    if weight[:2] != (shape[1], 1) or state[:2] != shape[:2]:
        return None
    if not isinstance(state[2], int) or not isinstance(weight[2], int) or not 1 < weight[2] <= state[2] + 1:
        return None
    result = op.node.outputs[0]
    activation = "none"
    slices: list[ir.Value] = []
    while True:
        if activation == "none" and (activated := _silu_of(result)):
            result = activated
            activation = "silu"
        elif facts[result].shape == shape:
            return _Convolution(op, past, source, result, activation, slices, state[2], weight[2])
        elif cut := only_user(result, "Slice"):
            result = cut.outputs[0]
            slices.append(result)
        else:
            return None


def _prove_causal(facts: Facts, found: _Convolution) -> None:
    op = found.op
    usual = {"strides": [1], "dilations": [1], "auto_pad": "NOTSET"}
    if not any(op.attr("pads", ())) and op.attr("auto_pad") == "VALID":
        del usual["auto_pad"]
    for name, value in usual.items():
        given = op.attr(name, value)
        if (given if isinstance(given, str) else list(given)) != value:
            raise Miss(f"its {name} is {given}, and the op has only {value}", _STAY)
    if op.attr("group", 1) != op.shape()[1]:
        raise Miss("it is not depthwise", _STAY)
    offset = _column_offset(facts, found.result, found.slices)
    if offset is None or offset - op.attr("pads", [0, 0])[0] != found.first_used:
        raise Miss("the positions that are kept are not those whose windows end at the new tokens", _STAY)


def _column_offset(facts: Facts, result: ir.Value, slices: Sequence[ir.Value]) -> Dim | None:
    """By how much some Slices shift the last axis, if that is all they do."""
    start = variables(facts[result].shape or ())
    at = start
    for value in reversed(slices):
        view = facts[value].view
        if view is None:
            return None
        at = view(at)
    offset: Dim = at[2] - start[2]
    return offset if at[:2] == start[:2] else None


def _replace_convolution(build: Builder, checker: Checker, found: _Convolution) -> Record:
    facts = build.facts
    conv = found.op.node
    recent = build.slice(found.past, 2, found.first_used, found.past_length)
    inputs = [found.source, conv.inputs[1], conv.inputs[2] if found.op.has(2) else None, recent]
    node = build.node(_CONVOLUTION, inputs, domain=MICROSOFT, outputs=2, activation=found.activation)
    swaps = {found.result: node.outputs[0]}
    first_kept = build.analysis.shape(found.source)[2] + found.first_used
    for user in input_of(conv, 0).consumers():  # the next state, where it is exactly what the op keeps
        kept = user.outputs[0]
        is_like_state = op_name(user) == "Slice" and facts[kept].shape == facts[node.outputs[1]].shape
        if is_like_state and _column_offset(facts, kept, [kept]) == first_kept:
            swaps[kept] = node.outputs[1]
    sources = [found.past, found.source]
    about = {"activation": found.activation}
    outcome = replace_if_equal(build, checker, "convolutions", conv, node, swaps, sources, about)
    return _with_proof(outcome, [_CONVOLUTION_PROVED, _STATE_PROVED] if len(swaps) > 1 else [_CONVOLUTION_PROVED])


def fuse_gated_norms(build: Builder, checker: Checker) -> Iterator[Record]:
    """An RMS norm of a recurrence's output, times `silu(gate)` or `sigmoid(gate)`."""
    for norm in [node for node in build.graph if op_name(node) in _RMS_NORMS]:
        if _follows_recurrence(input_of(norm, 0)) and (outcome := _fuse_gated_norm(build, checker, norm)):
            yield outcome


def _fuse_gated_norm(build: Builder, checker: Checker, norm: ir.Node) -> Record | None:
    facts = build.facts
    op = build.analysis.op(norm)
    normed = _after_cast(norm.outputs[0])
    gating = only_user(normed, "Mul")
    opened = None if gating is None else _gate_of(other_input(gating, normed))
    if gating is None or opened is None:
        return None
    gate, activation = opened
    result = gating.outputs[0]
    working_type = facts[result].dtype
    if working_type != op.dtype():
        result = _after_cast(result)
        cast = gate.producer()
        gate = input_of(cast, 0) if cast is not None and op_name(cast) == "Cast" else gate
    if any(dtype != op.dtype() for dtype in (facts[gate].dtype, facts[result].dtype, op.dtype(1))):
        return None
    if working_type is None or not working_type.is_floating_point() or not holds(working_type, op.dtype()):
        return None
    if facts[gate].shape != op.shape() or op.shape(1) != op.shape()[-1:]:
        return None
    if op.axis(op.attr("axis", -1)) != len(op.shape()) - 1 or op.attr("stash_type", 1) != ir.DataType.FLOAT:
        return None
    epsilon = op.attr("epsilon", 1e-5)
    fused = build.node("GatedRMSNorm", [*norm.inputs, gate], domain=MICROSOFT, epsilon=epsilon, activation=activation)
    swaps = {result: fused.outputs[0]}
    sources = [input_of(norm, 0), gate]
    outcome = replace_if_equal(build, checker, "norms", norm, fused, swaps, sources, {"gate": activation})
    return _with_proof(outcome, [_NORM_PROVED])


def _after_cast(value: ir.Value) -> ir.Value:
    cast = only_user(value, "Cast")
    return value if cast is None else cast.outputs[0]


def _gate_of(opened: ir.Value) -> tuple[ir.Value, str] | None:
    """The gate of which a value is the activation, and the name of that."""
    node = opened.producer()
    if node is not None and op_name(node) == "Sigmoid":
        return input_of(node, 0), "sigmoid"
    for value in node.inputs if node is not None else ():
        if value is not None and _silu_of(value) is opened:
            return value, "silu"
    return None


def _follows_recurrence(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and op_name(node) in (*RESHAPES, "Transpose", "Cast"):
        value = input_of(node, 0)
    return node is not None and node.op_type == "GatedDeltaNet"
