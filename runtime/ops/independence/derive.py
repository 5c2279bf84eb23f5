"""Run the dataflow over a step, and draw the verdicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph import expr
from runtime.graph.dims import Mismatch, is_resolved
from runtime.graph.facts import Unknown, op_name
from runtime.graph.interface import BATCH, PAST, Independence, Interface, Port, Verdict
from runtime.graph.walk import operands
from runtime.ops.independence import arithmetic_rules, fused_rules, indexing_rules
from runtime.ops.independence.dependence import (
    Carried,
    Claim,
    Dependence,
    Dependences,
    Number,
    Obstacle,
    Switch,
    Tokens,
    against_all,
    own_index,
    union,
)
from runtime.ops.independence.flow import Flow, Reader
from runtime.ops.independence.formulas import formula_of
from runtime.ops.independence.judge import Judge
from runtime.ops.independence.step import Step, steps_of

_RULES = {**arithmetic_rules.RULES, **indexing_rules.RULES, **fused_rules.RULES}


def with_independence(model: ir.Model, interface: Interface) -> Interface:
    """`interface`, with the proof made now if an earlier release wrote the file."""
    if interface.independence is not None:
        return interface
    independence = derive_independence(model, interface)
    honours_padding = interface.honours_padding and independence.row_lengths.holds
    return replace(interface, independence=independence, honours_padding=honours_padding)


def derive_independence(model: ir.Model, interface: Interface) -> Independence:
    objections = list(_objections(model, interface))
    reasons = {each.claim: each.reason for each in reversed(objections) if isinstance(each, Obstacle)}
    verdicts = {claim.value: Verdict(claim not in reasons, reasons.get(claim)) for claim in Claim}
    switches = [] if Claim.CHUNKS in reasons else [each.length for each in objections if isinstance(each, Switch)]
    return Independence(**verdicts, switches=tuple(sorted(set(switches))))


def _objections(model: ir.Model, interface: Interface) -> Iterator[Dependence]:
    obstacle = interface.obstacle() or (None if interface.logits else "no output holds logits")
    if obstacle:
        yield from against_all(obstacle)
        return
    if not interface.state:
        yield Obstacle(Claim.CHUNKS, "the model has no cache")
    try:
        for step in steps_of(model, interface):
            if isinstance(step.batch, int):
                yield Obstacle(Claim.BATCH, f"the model takes a batch of exactly {step.batch}")
            yield from _objections_to(step, ragged=False)
            yield from _objections_to(step, ragged=True)
    except ModelError as error:
        yield from against_all(f"the model may not take every size: {error}")


def causal_values(model: ir.Model, interface: Interface, candidates: Iterable[ir.Value]) -> dict[ir.Value, int]:
    """Those with a row for each new token that is the same however many tokens follow it, each with that axis."""
    step = next(steps_of(model, interface))
    flow = _flow(step, ragged=False)
    found = {}
    for value in candidates:
        shape = step.analysis.facts[value].shape if value in flow.dependences else None
        varying = [dim for dim in shape or () if not isinstance(dim, int) and dim != step.batch]
        if not shape or shape[0] != step.batch or varying != [step.sequence]:
            continue
        axis = shape.index(step.sequence)
        at = own_index(shape)
        objections = Judge(flow, "", at[0], step.past + at[axis]).objections(flow.dependences[value])
        if not any(isinstance(each, Obstacle) and each.claim == Claim.CHUNKS for each in objections):
            found[value] = axis
    return found


def _flow(step: Step, *, ragged: bool) -> Flow:
    flow = Flow(step, ragged=ragged)
    for value, port in step.ports.items():
        _start(flow, value, port)
    for node in step.nodes:
        _advance(flow, node)
    return flow


def _objections_to(step: Step, *, ragged: bool) -> Iterator[Dependence]:
    flow = _flow(step, ragged=ragged)
    shape = step.analysis.facts[step.logits].shape
    if not shape or shape[0] != step.batch:
        yield from against_all("the logits are not known to have a row for each request")
        return
    at = own_index(shape)
    has_every_token = len(shape) == 3 and shape[1] == step.sequence
    slot = step.past + at[1] if has_every_token else step.total - 1
    yield from Judge(flow, "the logits", at[0], slot).objections(flow.dependences.get(step.logits, ()))
    if not ragged:
        for state, successor in step.successors.items():
            yield from _batch_obstacles(flow, state, successor)


def _batch_obstacles(flow: Flow, state: ir.Value, successor: ir.Value) -> Iterator[Obstacle]:
    """Each request's next state must come from that request, and a state without a batch axis from none."""
    step = flow.step
    shape = step.analysis.facts[successor].shape
    row = _row_of(step.ports[state], shape) if shape is not None else -1
    judge = Judge(flow, f"output {successor.name!r}", row, step.total - 1)
    for objection in judge.objections(flow.dependences.get(successor, ())):
        if isinstance(objection, Obstacle) and objection.claim == Claim.BATCH:
            yield objection


def _row_of(port: Port, shape: expr.Shape) -> expr.Dim:
    """The request that an element of an input belongs to, or -1."""
    if BATCH in port.shape and len(shape) == len(port.shape):
        return own_index(shape)[port.shape.index(BATCH)]
    return -1


def _start(flow: Flow, value: ir.Value, port: Port) -> None:
    """Enter what an input holds."""
    step = flow.step
    shape = step.analysis.shape(value)
    at = own_index(shape)
    if port.output is not None:
        slot = at[port.shape.index(PAST)] if PAST in port.shape else None
        has_rows = shape[:1] == (step.batch,)
        flow.dependences[value] = (Carried(value), Tokens(at[0], slot)) if has_rows else (Carried(value),)
        return
    if port.role == "past_length":
        flow.dependences[value] = _of_contents(flow, value, f"input {value.name!r}")
        if shape == (step.batch,) and not flow.ragged:
            _set_formula(flow, value, step.past, f"input {value.name!r}")
        return
    row = at[-2] if len(at) > 1 else 0
    slot = at[-1] if port.role == "mask" else step.past + (at[-1] if at else 0)
    flow.dependences[value] = (Tokens(row, slot),)
    if flow.ragged:
        return
    if port.role == "positions":
        _set_formula(flow, value, slot, f"input {value.name!r}")
    elif port.role == "mask" and shape[-1] == step.total:
        _set_formula(flow, value, 1, f"input {value.name!r}")


def _set_formula(flow: Flow, value: ir.Value, formula: expr.Dim, origin: str) -> None:
    flow.formulas[value] = formula
    flow.dependences[value] = union([Number(formula, origin)])


def _of_contents(flow: Flow, value: ir.Value, origin: str) -> Dependences:
    """The dependences of a value that shape inference has computed."""
    contents = flow.step.analysis.facts[value].contents
    if contents is None:
        return (Number(flow.step.past, origin),)
    return union(Number(item, origin) for item in contents.flat) if contents.dtype == object else ()


def _advance(flow: Flow, node: ir.Node) -> None:
    """Enter the dependences of a node's outputs."""
    facts = flow.step.analysis.facts
    outputs = {slot: value for slot, value in enumerate(node.outputs) if value in facts}
    if _is_weight(flow, node):
        return
    read = Reader(flow, flow.step.analysis.op(node))
    try:
        by_rule = None
        for slot, value in outputs.items():
            view = facts[value].view
            if value in flow.step.aliases:
                flow.dependences[value] = flow.dependences.get(flow.step.aliases[value], ())
            elif facts[value].contents is not None:
                flow.dependences[value] = _of_contents(flow, value, read.origin)
            elif (formula := formula_of(read, slot)) is not None:
                _set_formula(flow, value, formula, read.origin)
            elif view is not None:
                flow.dependences[value] = read.element(0, view(read.output_index(slot)))
            else:
                by_rule = by_rule or _apply_rule(read)
                flow.dependences[value] = union(by_rule[min(slot, len(by_rule) - 1)])
    except (Unknown, Mismatch, IndexError, ValueError):
        flow.dependences.update(dict.fromkeys(node.outputs, against_all(f"the proof cannot read {read.origin}")))


def _is_weight(flow: Flow, node: ir.Node) -> bool:
    """Whether the node reads nothing that is fed, not even a shape."""
    return not any(value in flow.dependences for value in operands(node))


def _apply_rule(read: Reader) -> list[Dependences]:
    name = op_name(read.op.node)
    if name not in _RULES or (name != "If" and not is_resolved(read.output_shape())):
        raise Unknown
    return _RULES[name](read)
