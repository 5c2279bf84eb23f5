"""Fuse RMS and layer norms: apply the rules of `norm_rules` in turn, check each, and give one record for each norm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from passes.axes import input_of
from passes.builder import Builder
from passes.check import Checker, Verdict
from passes.idioms import Match, first_match, remove_unused
from passes.log import Record, record
from passes.norm_rules import NormRules, epsilon_of
from passes.probing import SCENARIOS, Lengths
from runtime.graph.facts import op_name
from runtime.graph.walk import cone

_STAYS = "none needed: these nodes stay as they are"


@dataclass
class _Norm:
    """A fused node, and what has gone into it so far."""

    node: ir.Node
    proved: list[str] = field(default_factory=list)
    replaced: list[str | None] = field(default_factory=list)
    error: float = 0.0


def fuse_norms(build: Builder, checker: Checker) -> Iterator[Record]:
    if not any(op_name(node) == "ReduceMean" for node in build.graph):
        return
    rules = NormRules(build)
    for root in list(build.graph):
        if root.graph is None or op_name(root) not in rules.core:
            continue
        if (match := first_match(build, rules.core[root.op_type], root)) is not None:
            yield _fuse(build, checker, rules, match)


def _fuse(build: Builder, checker: Checker, rules: NormRules, core: Match) -> Record:
    anchor = core.bindings["mean"].producer()
    assert anchor is not None
    about: Record = {"anchor": anchor.name, "facts": {"epsilon": epsilon_of(core.new.outputs[0])}}
    norm = _Norm(core.new)
    verdict = _apply(build, checker, core, norm)
    if verdict.failure:
        return record(
            "norms", "rejected", verdict.failure, op=core.new.op_type, **about, error=verdict.error, hint=_STAYS
        )
    if (match := first_match(build, rules.centring, norm.node)) is not None:
        _apply(build, checker, match, norm)
    for alternatives in rules.readers:
        reader = only_user(norm.node.outputs[0], "Cast", "Mul", "Add")
        if reader is None or reader.graph is not build.graph:
            break
        match = first_match(build, alternatives, reader)
        if match is not None and match.bindings["normed"] is norm.node.outputs[0]:
            _apply(build, checker, match, norm)
    reason = f"{len(norm.replaced)} nodes compute one {norm.node.op_type}"
    about |= {"error": norm.error, "proved": norm.proved, "requires": [], "replaced": norm.replaced}
    return record("norms", "fused", reason, op=norm.node.op_type, node=norm.node.name, **about)


def _apply(build: Builder, checker: Checker, match: Match, norm: _Norm) -> Verdict:
    """Make the replacement, unless its check fails."""
    source = match.bindings["x"]
    new = match.new.outputs[0]
    verdict = checker.compare([match.old], [new], [source], Lengths(), SCENARIOS[:3])
    if verdict.failure:
        remove_unused(build.graph, new)
        return verdict
    boundary = {source, *filter(None, match.new.inputs)}
    norm.replaced += [node.name for node in cone([match.old], boundary).nodes if node is not norm.node]
    norm.proved.append(match.rule.name)
    norm.error = max(norm.error, verdict.error or 0.0)
    norm.node = match.new
    build.replace(match.old, new)
    remove_unused(build.graph, match.old)
    return verdict


def only_user(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only reader of `value`, if it is one of these ops."""
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() and op_name(users[0]) in op_types else None


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return input_of(node, 1 if node.inputs[0] is value else 0)
