"""Fuse every delta-rule recurrence of a graph: recognise, emit, check, and only then replace.

The L2 norm of queries and keys stays outside the node, whose epsilon is not the one that models use. So do the gates'
activations, which the planner computes inside the kernel all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.attention.core import TYPES
from passes.axes import MOVES, SCALED, Place, earliest_whole, extent, follow, gather_axes, group_size, scatter_axes
from passes.builder import Builder, by_slot
from passes.check import Checker
from passes.log import Miss, Record, record
from passes.outcomes import Outcomes, Rewrite
from passes.probing import Fill, Lengths, Prober, Scenario, TooLarge
from passes.recurrence.core import Recurrence
from passes.recurrence.from_operator import read_operator
from passes.recurrence.identify import identify
from passes.recurrence.regions import Region, RegionFinder
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Unknown
from runtime.graph.views import with_axis
from runtime.ops.gdn import OP_TYPE, Slot, geometry_of
from runtime.ops.gdn.geometry import UPDATE_RULES
from runtime.ops.host import HostError

_PASS, _FLOAT = "recurrence", ir.DataType.FLOAT
_STAYS = "none needed: the recurrence stays as it is"


class RecurrenceFusion:
    def __init__(self, build: Builder, prober: Prober, checker: Checker) -> None:
        self._build, self._analysis, self._prober, self._checker = build, build.analysis, prober, checker
        self._outcomes = Outcomes(build, _PASS, OP_TYPE, _STAYS)

    def run(self, progress: Callable[[list[Any]], Iterable[Any]]) -> Iterator[Record]:
        finder, graph = RegionFinder(self._prober), self._build.graph
        operators = [node for node in graph if node.op_type == "LinearAttention"]
        loops = [node for node in graph if node.op_type in ("Scan", "Loop")]
        outcomes: dict[ir.Node, Record] = {}
        for start in progress([*operators, *finder.states()]):
            regions = [] if isinstance(start, ir.Node) else list(finder.regions(start))
            anchor = start if isinstance(start, ir.Node) else regions[0].anchor if regions else None
            if anchor is not None and outcomes.get(anchor, {}).get("status") != "fused":
                outcome = self._fuse(anchor, regions)
                # Without a next state or a loop, a tensor of this shape is seldom meant as a state.
                if outcome["status"] != "missed" or anchor in (*operators, *loops) or regions[0].is_carried:
                    outcomes[anchor] = outcome
        yield from outcomes.values()
        for node in (node for node in loops if node not in outcomes):
            reason = "no state of shape [batch, heads, size, size] with per-token inputs was found for this loop"
            yield record(_PASS, "note", reason, op=OP_TYPE, anchor=node.name)

    def _fuse(self, anchor: ir.Node, regions: list[Region]) -> Record:
        try:
            found = (identify(self._prober, region) for region in regions)
            recurrence = next(filter(None, found), None) if regions else read_operator(self._build, anchor)
            if recurrence is not None:
                return self._replace(anchor, recurrence)
            reason, hint = "it is not the gated delta rule or a simpler form of it, for any roles of its inputs", _STAYS
        except Miss as miss:
            reason, hint = miss.reason, miss.hint
        except (HostError, TooLarge, Unknown) as error:
            reason, hint = f"it cannot be evaluated: {str(error) or 'a shape is too large or not known'}", _STAYS
        return self._outcomes.missed(anchor, Miss(reason, hint))

    def _tensor(
        self, place: Place, layout: Sequence[Dim], head: Dim, group: int, through: Collection[str] = MOVES
    ) -> tuple[ir.Value, float]:
        """An operand, traced far back, with the axes of `layout` and every `group`-th head; and its factor."""
        build, chain, slot = self._build, follow(self._analysis, place, through), layout.index(head)
        for run in dict.fromkeys((group_size(head, chain[-1]), group)):  # heads that are equal at the source
            coarse = expr.index("kv", extent(head) // run)
            axes = with_axis(layout, slot, coarse) if head != 0 else layout
            source = earliest_whole(self._analysis, [each.where(head, coarse * run) for each in chain], axes)
            if source is not None and (value := gather_axes(build, source, [[axis] for axis in axes])):
                picks = build.constant(np.arange(*expr.fixed([extent(head) // group])) // (run // group))
                return value if run == group else build.op("Gather", value, picks, axis=slot), source.factor
        raise Miss("an operand is not laid out by token and head", _STAYS)

    def _emit(self, recurrence: Recurrence) -> ir.Node:
        build, axes, given = self._build, recurrence.axes, recurrence.operands
        group = group_size(
            axes.h, *(follow(self._analysis, given[r], t)[-1] for r, t in (("query", SCALED), ("key", MOVES)))
        )
        query, factor = self._tensor(given["query"], axes.each_token(axes.k), axes.h, group, through=SCALED)
        key, _ = self._tensor(given["key"], axes.each_token(axes.k), axes.h, group)
        value, _ = self._tensor(given["value"], axes.each_token(axes.v), axes.h, 1)
        dtype = build.facts[value].dtype
        if dtype not in TYPES:
            raise Miss("the values are not float32, float16 or bfloat16", "export in one of these types")
        inputs = {slot: build.cast(tensor, dtype) for slot, tensor in zip(Slot, (query, key, value), strict=False)}
        per_key = "decay" in given and axes.k != 0 and expr.mentions(given["decay"].at, axes.k)
        layouts = {"decay": axes.each_token(*[axes.k] * per_key), "beta": axes.each_token(), "state": axes.state}
        for role in (role for role in layouts if role in given):
            inputs[Slot[role.upper()]] = build.cast(self._tensor(given[role], layouts[role], axes.h, 1)[0], _FLOAT)
        if Slot.STATE not in inputs:
            inputs[Slot.STATE] = build.expand(build.constant(0, _FLOAT), [extent(axis) for axis in axes.state])
        rule = UPDATE_RULES["decay" in given, "beta" in given]
        return build.node(
            OP_TYPE, by_slot(inputs), domain=MICROSOFT, outputs=2, update_rule=rule, scale=recurrence.scale * factor
        )

    def _replace(self, anchor: ir.Node, recurrence: Recurrence) -> Record:
        build, axes = self._build, recurrence.axes
        node = self._emit(recurrence)
        swaps = {
            recurrence.output.value: scatter_axes(build, node.outputs[0], axes.each_token(axes.v), recurrence.output)
        }
        if recurrence.present is not None:
            kept = expr.index("kv", extent(axes.h) // recurrence.repeats)
            state = build.slice(node.outputs[1], 1, 0, extent(axes.h), recurrence.repeats)
            place = recurrence.present.where(axes.h, kept * recurrence.repeats)
            swaps[place.value] = scatter_axes(build, state, (axes.b, kept, axes.v, axes.k), place)
        sources = self._common_sources(recurrence)
        fills = {value: _fill(role, expr.fixed([extent(axes.k)])[0]) for value, role in sources.items()}
        steps = (("decode", 1), ("chunk", 7), ("full chunk", 64), ("several chunks", 131))
        scenarios = [Scenario(name, 2, length, 0, fills=fills) for name, length in steps]
        lengths = Lengths(extent(axes.b), extent(axes.s), extent(axes.s))
        verdict = self._checker.compare(list(swaps), list(swaps.values()), list(sources), lengths, scenarios)
        rewrite, facts = Rewrite(node, swaps, sources, list(swaps), node.outputs), self._facts(node, recurrence)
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
        g = geometry_of(self._analysis.op(node))
        return {
            "dtype": g.dtype.numpy().name,
            "form": recurrence.form,
            "rule": UPDATE_RULES[g.gated, g.delta],
            "decay": ("per key" if g.per_key else "per head") if g.gated else None,
            "heads": g.heads,
            "key_heads": g.key_heads,
            "key_size": g.key_size,
            "value_size": g.value_size,
            "scale": g.scale,
        }


def _fill(role: str, key_size: int) -> Fill:
    """Numbers such as a model gives this role: keys near unit length, and decays from faint to strong."""
    if role == "decay":
        return lambda random, shape: -np.minimum(np.exp(random.normal(-2.5, 1.7, shape)), 30)
    if role == "beta":
        return lambda random, shape: random.uniform(0, 1.3, shape)
    return lambda random, shape: random.normal(0, 0.8 * key_size**-0.5 if role == "key" else 1, shape)
