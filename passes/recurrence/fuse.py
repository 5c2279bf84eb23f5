"""Fuse every delta-rule recurrence of a graph: recognise, prove, emit, check, and only then replace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from passes.axes import MOVES, SCALED, extent, follow
from passes.builder import Builder
from passes.check import Checker
from passes.log import Miss, Record, record
from passes.outcomes import Outcomes, Rewrite
from passes.probing import Fill, Lengths, Prober, Scenario, TooLarge
from passes.recurrence import from_operator
from passes.recurrence.core import STAYS, Recurrence
from passes.recurrence.emit import emit, replacements
from passes.recurrence.excerpt import named
from passes.recurrence.identify import identify
from passes.recurrence.proof import RuleProver
from passes.recurrence.regions import Region, RegionFinder
from runtime.graph import expr
from runtime.graph.facts import Unknown, op_name
from runtime.graph.walk import subgraphs
from runtime.ops.gdn import OP_TYPE, geometry_of
from runtime.ops.gdn.geometry import UPDATE_RULES
from runtime.ops.host import HostError

Outcome = TypeVar("Outcome")
_PASS = "recurrence"
_CHECKED_LENGTHS = {"decode": 1, "chunk": 7, "full chunk": 64, "several chunks": 131}
_NO_RULE = "it is not the gated delta rule or a simpler form of it, for any roles of its inputs"


class RecurrenceFusion:
    def __init__(self, build: Builder, prober: Prober, checker: Checker) -> None:
        self._build = build
        self._analysis = build.analysis
        self._prober = prober
        self._checker = checker
        self._prover = RuleProver(build.analysis)
        self._outcomes = Outcomes(build, _PASS, OP_TYPE, STAYS)

    def run(self, progress: Callable[[list[Any]], Iterable[Any]]) -> Iterator[Record]:
        finder = RegionFinder(self._prober)
        operators = [node for node in self._build.graph if op_name(node) in from_operator.OPERATORS]
        holders = [node for node in self._build.graph if _holds_recurrence(node)]
        outcomes: dict[ir.Node, Record] = {}
        for node in progress(operators):
            outcomes[node] = self._attempt(node, partial(self._fuse_operator, node))
        for start in progress(list(finder.states())):
            regions = list(finder.regions(start))
            anchor = regions[0].anchor if regions else finder.anchor(start)
            if anchor is None or outcomes.get(anchor, {}).get("status") == "fused":
                continue
            # Without a next state or a loop, a tensor of this shape is seldom meant as a state.
            is_likely = anchor in holders or finder.is_carried(start)
            if regions:
                outcome = self._attempt(anchor, partial(self._fuse_regions, regions, is_likely=is_likely))
                if outcome is not None:
                    outcomes[anchor] = outcome
            elif is_likely:
                outcomes.setdefault(anchor, self._outcomes.missed(anchor, Miss(finder.obstacle(start), STAYS)))
        replaced = {name for outcome in outcomes.values() for name in outcome.get("replaced", ())}
        for node, outcome in outcomes.items():
            if outcome["status"] == "fused" or node.name not in replaced:
                yield outcome
        for node in holders:
            if node not in outcomes and node.name not in replaced:
                reason = "no state of shape [batch, heads, size, size] with per-token inputs was found for this loop"
                yield record(_PASS, "note", reason, op=OP_TYPE, anchor=node.name)

    def _attempt(self, anchor: ir.Node, fuse: Callable[[], Outcome]) -> Outcome | Record:
        try:
            return fuse()
        except Miss as miss:
            return self._outcomes.missed(anchor, miss)
        except (HostError, TooLarge, Unknown) as error:
            reason = f"it cannot be evaluated: {str(error) or 'a shape is too large or not known'}"
            return self._outcomes.missed(anchor, Miss(reason, STAYS))

    def _fuse_operator(self, node: ir.Node) -> Record:
        return self._replace(node, from_operator.read_operator(self._analysis.op(node)), from_operator.PROVED)

    def _fuse_regions(self, regions: Sequence[Region], *, is_likely: bool) -> Record | None:
        """None if no region looks like a delta rule, and none was likely to."""
        facts = self._analysis.facts
        for region in regions:
            inferred = facts[region.output]
            facts[region.output] = replace(inferred, shape=region.output_shape)
            try:
                recurrence = identify(self._prober, region)
                if recurrence is not None:
                    return self._replace(region.anchor, recurrence, self._prover.prove(recurrence))
            finally:
                facts[region.output] = inferred
        if not is_likely:
            return None
        foreign = self._prover.foreign_node(regions[0])
        raise Miss(f"{_NO_RULE}; {named(foreign)} has no place in it" if foreign else _NO_RULE, STAYS)

    def _replace(self, anchor: ir.Node, recurrence: Recurrence, proved: Sequence[str]) -> Record:
        axes = recurrence.axes
        node = emit(self._build, recurrence)
        swaps = replacements(self._build, recurrence, node)
        sources = self._common_sources(recurrence)
        (key_size,) = expr.fixed([extent(axes.k)])
        fills = {value: _fill(role, key_size) for value, role in sources.items()}
        scenarios = [Scenario(name, 2, length, 0, fills=fills) for name, length in _CHECKED_LENGTHS.items()]
        lengths = Lengths(extent(axes.b), extent(axes.s), extent(axes.s))
        verdict = self._checker.compare(list(swaps), list(swaps.values()), list(sources), lengths, scenarios)
        rewrite = Rewrite(node, swaps, sources, list(swaps), node.outputs, proved)
        facts = self._facts(node, recurrence)
        return self._outcomes.conclude(anchor, rewrite, verdict, f"the {facts['rule']} rule ({recurrence.form})", facts)

    def _common_sources(self, recurrence: Recurrence) -> dict[ir.Value, str]:
        """The values from which both the old region and the node are computed: the ends of the operands' chains."""
        found = {}
        for role, place in recurrence.operands.items():
            if place.value in recurrence.sources:
                chain = follow(self._analysis, place, SCALED if role == "query" else MOVES)
                counts = [expr.product(self._analysis.shape(each.value)) for each in chain]
                # A tensor that is larger than the one after it holds other operands too.
                grows = (at for at in range(1, len(chain)) if not expr.nonnegative(counts[at - 1] - counts[at]))
                found[chain[next(grows, len(chain)) - 1].value] = role
        return found

    def _facts(self, node: ir.Node, recurrence: Recurrence) -> dict[str, Any]:
        geometry = geometry_of(self._analysis.op(node))
        decay = "per key" if geometry.per_key else "per head"
        return {
            "dtype": geometry.dtype.numpy().name,
            "form": recurrence.form,
            "rule": UPDATE_RULES[geometry.gated, geometry.delta],
            "decay": decay if geometry.gated else None,
            "heads": geometry.heads,
            "key_heads": geometry.key_heads,
            "key_size": geometry.key_size,
            "value_size": geometry.value_size,
            "scale": geometry.scale,
        }


def _holds_recurrence(node: ir.Node) -> bool:
    """Whether a node is a loop, or has a loop or a `LinearAttention` somewhere inside it."""
    inner = [each for body in subgraphs(node) for each in body.all_nodes()]
    has_operator = any(op_name(each) in from_operator.OPERATORS for each in inner)
    return has_operator or any(op_name(each) in ("Scan", "Loop") for each in (node, *inner))


def _fill(role: str, key_size: int) -> Fill:
    """Numbers such as a model gives this role: keys near unit length, and decays from faint to strong."""
    if role == "decay":
        return lambda random, shape: -np.minimum(np.exp(random.normal(-2.5, 1.7, shape)), 30)
    if role == "beta":
        return lambda random, shape: random.uniform(0, 1.3, shape)
    return lambda random, shape: random.normal(0, 0.8 * key_size**-0.5 if role == "key" else 1, shape)
