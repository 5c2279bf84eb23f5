"""Lowering an indexer's nodes together.

They are deferred until something reads one of their values. If all nodes of a part are then in this plan, that part
is fused. Any other node is lowered on its own, so a plan may start or end anywhere among them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.indexer import Indexer, Indexers, routes
from runtime.ops.indexer.listing import Listing, Part
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.program import Program, RouteChoice
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.indexer import lists
from runtime.plan.lower.indexer.call import ScoresCall, ScoresLaunch
from runtime.plan.lower.indexer.registry import ROUTE_LOWERINGS
from runtime.plan.lower.indexer.select import Rankings, add_select
from runtime.plan.lower.indexer.visibility import RowMask
from runtime.plan.lower.routing import choose_route, region_buffers
from runtime.plan.lower.top_k import ranked
from runtime.plan.lower.values import ValueTable

_INTERRUPTED = "a node that the host runs, or an empty tensor, lies among its nodes"


@dataclass(frozen=True, kw_only=True)
class _Scores:
    """They are in `buffer` once `kernel` has run, which is made from `call` and `launch`."""

    call: ScoresCall
    route: str
    launch: ScoresLaunch
    buffer: Buffer
    kernel: Kernel


class IndexerLowering:
    def __init__(self, values: ValueTable, found: Indexers) -> None:
        self.deferred: dict[ir.Node, LoweringContext] = {}
        self._values = values
        self._program = values.program
        self._found = found
        indexers = found.by_top_k.values()
        self._by_scores = {each.scoring.result: each for each in indexers if each.scoring}
        self._inlined = {node for each in indexers for node in each.inlined_nodes}
        scoring = (node for each in indexers if each.scoring for node in each.scoring.nodes)
        self._nodes = {*found.by_top_k, *found.listings, *self._inlined, *scoring}
        self._scores: dict[ir.Node, _Scores] = {}  # by TopK
        self._selects: dict[Listing, Kernel] = {}  # the launch whose picks only that listing reads, in any order

    def defer(self, ctx: LoweringContext) -> bool:
        """Take over a node if it is an indexer's."""
        if ctx.node not in self._nodes:
            return False
        self.deferred[ctx.node] = replace(ctx, may_store_inputs=ctx.node not in self._inlined)
        if indexer := self._found.by_top_k.get(ctx.node):
            self._report_unfused(indexer)
        return True

    def fused(self, value: ir.Value) -> dict[ir.Value, Tensor]:
        """A deferred value, and those that are computed with it. It is empty if the node is to be lowered alone."""
        node = value.producer()
        assert node is not None
        listing = self._found.listings.get(node)
        if listing and value in (listing.indices, listing.counts) and self._has([listing.entry]):
            return dict(zip((listing.indices, listing.counts), self._lower_listing(listing), strict=True))
        indexer = self._found.by_top_k.get(node)
        if indexer and indexer.is_selectable and self._has([node]):
            return dict(zip(node.outputs, self._lower_top_k(indexer), strict=False))
        indexer = self._by_scores.get(value)
        if indexer and indexer.scoring and self._has([indexer.top_k, *indexer.scoring.nodes]):
            return {value: self._lower_scores(indexer)}
        return {}

    def _has(self, nodes: Iterable[ir.Node]) -> bool:
        return all(node in self.deferred and 0 not in self.deferred[node].shape for node in nodes)

    def _report_unfused(self, indexer: Indexer) -> None:
        """Until a route is chosen."""
        backend = self._program.target.backend
        reasons = {route.name: indexer.reason or _INTERRUPTED for route in routes.ROUTES if route.backend == backend}
        self._program.choices[indexer.top_k.name or ""] = RouteChoice(routes.UNFUSED, reasons)

    def _lower_scores(self, indexer: Indexer) -> Tensor:
        assert indexer.scoring is not None
        ctx = self.deferred[indexer.top_k]
        call = ScoresCall(indexer.scoring, self.deferred)
        route = choose_route(ctx, routes.ROUTES, call.geometry, call.sequence)
        recipe = routes.recipe(queries=call.batch * call.sequence, max_keys=call.max_width)
        buffer = region_buffers(ctx, recipe)["scores"]
        launch = ROUTE_LOWERINGS[route.backend, route.name](call)
        kernel = call.kernel(route.name, launch, buffer)
        self._program.steps.append(kernel)
        self._scores[indexer.top_k] = _Scores(call=call, route=route.name, launch=launch, buffer=buffer, kernel=kernel)
        return call.result(buffer)

    def _lower_top_k(self, indexer: Indexer) -> tuple[Tensor, Tensor]:
        program = self._program
        ctx = self.deferred[indexer.top_k]
        source = ctx.input(0)
        *row_shape, width = source.shape
        rankings = Rankings(
            rows=expr.product(row_shape),
            width=width,
            k=ctx.shape[-1],
            element=lambda row, column: source.at((*expr.unravel(row, row_shape), column)),
            length=lambda _row: scalar.dim(width),
        )
        if indexer.masking is not None and indexer.top_k in self._scores:
            rankings = self._without_hidden_keys(indexer, rankings)
        stored = add_select(program, rankings)
        picks = from_buffer(stored.columns, ctx.shape, ir.DataType.INT64)

        def best(at: Index) -> Scalar:
            return rankings.element(expr.ravel(at[:-1], row_shape), scalar.as_index(picks.at(at), width))

        values = from_buffer(stored.values, ctx.shape, source.dtype)
        if indexer.reads_scores:
            values = Tensor(ctx.shape, source.dtype, best)
        if indexer.is_ordered:
            return _best_first(self._program, values, picks)
        select = program.steps[-1]
        assert isinstance(select, Kernel)
        if indexer.uses:
            self._selects |= dict.fromkeys(indexer.uses.listings, select)
        return values, picks

    def _without_hidden_keys(self, indexer: Indexer, whole: Rankings) -> Rankings:
        """Score and rank only the keys before those that the mask hides, and none while those are all selected."""
        scores = self._scores[indexer.top_k]
        call = scores.call
        key = expr.index("key", whole.width)
        row = expr.index("row", whole.rows)
        loads = {each for each in scalar.walk(whole.element(row, key)) if each.op == "load"}
        own_loads = {each for each in loads if each.data[0] is scores.buffer}
        is_aligned = own_loads == {call.stored(scores.buffer, row, key)} and whole.rows == call.batch * call.sequence
        if not is_aligned or key == 0 or self._program.steps[-1] is not scores.kernel:
            return whole

        def mask(row: Dim) -> RowMask:
            return RowMask(whole.element(row, key), score=call.stored(scores.buffer, row, key), key=key)

        def visible(row: Dim) -> Scalar:
            tail = mask(row).hidden_tail()
            width = scalar.dim(whole.width)
            return apply("Max", apply("Min", tail.start, width), scalar.dim(0)) if tail else width

        def needed(row: Dim) -> Scalar:
            if indexer.is_ordered or indexer.reads_scores or not mask(row).only_hides():
                return visible(row)
            return apply("Where", apply("Greater", visible(row), scalar.dim(whole.k)), visible(row), scalar.dim(0))

        def element(row: Dim, column: Dim) -> Scalar:
            """A score that is not computed stands as 0."""
            is_scored = apply("Less", scalar.dim(column), needed(row))

            def guarded(buffer: Buffer, offset: Dim) -> Scalar | None:
                if buffer is not scores.buffer:
                    return None
                return apply("Where", is_scored, scalar.load(buffer, offset), scalar.constant(0))

            return scalar.Substitution({}, guarded).scalar(whole.element(row, column))

        call.needed = needed
        self._program.steps[-1] = call.kernel(scores.route, scores.launch, scores.buffer)
        return replace(whole, element=element, length=visible)

    def _lower_listing(self, listing: Listing) -> tuple[Tensor, Tensor]:
        steps = self._program.steps
        key_lists = [self._key_list(listing, part) for part in listing.parts]
        select = self._selects.get(listing)
        return lists.add_listing(self._program, key_lists, select if steps and steps[-1] is select else None)

    def _key_list(self, listing: Listing, part: Part) -> lists.KeyList:
        """Repeats are dropped without a sort where picks come in ascending order, for then that takes no search."""
        values = self._values
        program = self._program
        distinct = part.distinct
        if distinct and all(node in self.deferred for node in distinct.nodes):
            keys = values.tensor(distinct.source)
            iterations = lists.loop_iterations(program.bound(keys.shape[2]), drops_repeats=True)
            if listing in self._selects and len(listing.parts) * iterations <= program.target.loop_iterations:
                shift = None if distinct.shift is None else values.tensor(distinct.shift)
                return lists.KeyList(keys, drops_repeats=True, shift=shift)
        return lists.KeyList(values.tensor(part.keys))


def _best_first(program: Program, values: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
    """The picks are ascending, so ranking them keeps the tie rule."""
    k = values.shape[-1]
    ordered, ranks = ranked(program, values, label="Indexer (sort)", axis=len(values.shape) - 1, k=k, largest=True)
    return ordered, Tensor(picks.shape, picks.dtype, lambda at: picks.at((*at[:-1], scalar.as_index(ranks.at(at), k))))
