"""Plan one pass through the model for many requests: state in pages and slots, and a token drawn for each request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from runtime.generation.engine import table
from runtime.generation.engine.layout import PagedState, StateLayout
from runtime.generation.lowering import Call, StateKey, lower_call
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.interface import PAST, SEQUENCE, Interface, lengths
from runtime.graph.views import with_axis
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.stacking import Stacking
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.sampler import RESULT_WORDS, SamplerCall, add_sampler, request_buffers
from runtime.plan.plan import Plan
from runtime.plan.planner import Planner

# Keys of external buffers. Those of the sampler have its names for them.
LAST_TOKEN = "last_token"  # for each slot, the one that was drawn last
RESULTS = "results"


@dataclass(frozen=True, kw_only=True)
class PassKind:
    decode: bool  # each request has one new token
    requests: int  # at most
    tokens: int  # at most, of all requests together
    low_memory: bool = False


@dataclass(frozen=True, kw_only=True)
class PassPlanner:
    """What all plans of an engine have in common. None depends on the number of pages, or on that of several slots."""

    graph: Graph
    interface: Interface
    target: Target
    layout: StateLayout
    vocabulary: int
    request_pages: tuple[int, ...]  # for each group, the most that one request can have
    has_one_slot: bool = False  # and no pages, so that every buffer starts with the request's own part

    def stacking(self, kind: PassKind) -> Stacking:
        stacking = table.stacking(requests=kind.requests, tokens=kind.tokens, context=self.layout.context)
        return replace(stacking, is_alone=self.has_one_slot)

    def plan(self, kind: PassKind, example: Mapping[str, int]) -> Plan:
        """It serves the lengths that are like `example`. Raises `Unsupported` if they cannot stay on the device."""
        stacking = self.stacking(kind)
        page_tokens = self.layout.page_tokens if self.layout.paged else None
        target = replace(self.target, page_tokens=page_tokens, low_memory=kind.low_memory)
        planner = Planner(self.graph, target, stacking.limits, example, stacking)
        last_token = self._of_slot(LAST_TOKEN, ir.DataType.INT32, 1)
        call = Call(
            sizes=lengths(1, 1 if kind.decode else expr.symbol(SEQUENCE, 1), expr.symbol(PAST)),
            context=self.layout.context,
            tokens=partial(_tokens, stacking, last_token if kind.decode else None),
            state=partial(self._state, planner),
        )
        logits = lower_call(planner, self.interface, call)
        # It is the same for both kinds of pass, so that its kernels are compiled once.
        sampler = SamplerCall(
            logits=logits,
            vocabulary=self.vocabulary,
            position=expr.symbol(PAST) + expr.symbol(SEQUENCE, 1),
            active=expr.symbol(table.SAMPLES),
            buffers={name: self._of_slot(name, *form) for name, form in request_buffers(self.vocabulary).items()},
            next_token=last_token,
            result=Buffer(ir.DataType.INT32, RESULT_WORDS, "external", RESULTS, part=expr.symbol(table.RESULT)),
            afterwards=table.next_decode(stacking),
        )
        add_sampler(planner.program, sampler)
        return planner.finish([], [logits])

    def _state(self, planner: Planner, key: StateKey, dtype: ir.DataType, capacity: Shape) -> Buffer:
        stored = self.target.storage(dtype)
        state = next((each for each in self.layout.paged if each.key == key), None)
        if state is None:
            return self._of_slot(key, stored, expr.product(capacity))
        count = self.request_pages[self.layout.group_of(state)] * state.count
        return Buffer(stored, count, "external", key, paged_offset=partial(self._paged_offset, planner, state))

    def _paged_offset(self, planner: Planner, state: PagedState, at: Index) -> Dim:
        layout = self.layout
        stacking = planner.program.stacking
        assert stacking is not None
        token = at[state.axis]
        page_table = expr.symbol(table.PAGE_TABLES) + layout.group_of(state) * layout.pages_per_request
        page = stacking.entry(page_table + token // layout.page_tokens)
        return page * state.count + expr.ravel(with_axis(at, state.axis, token % layout.page_tokens), state.page_shape)

    def _of_slot(self, key: StateKey | str, dtype: ir.DataType, count: Dim) -> Buffer:
        return Buffer(dtype, count, "external", key, part=None if self.has_one_slot else expr.symbol(table.SLOT))


def _tokens(stacking: Stacking, last_token: Buffer | None, shape: Shape, dtype: ir.DataType) -> Tensor:
    """They are in the table. With `last_token`, a negative one stands for the token that was drawn last."""

    def element(at: Index) -> Scalar:
        if last_token is None:
            token = scalar.load(stacking.table, expr.symbol(table.TOKEN_IDS) + at[-1])
        else:
            given = scalar.load(stacking.table, table.decode_token(stacking))
            token = scalar.apply("Where", scalar.apply("Less", given, scalar.dim(0)), scalar.load(last_token, 0), given)
        return scalar.convert(token, scalar.kind_of(dtype))

    return Tensor(shape, dtype, element)
