"""Plan one pass through the model for many requests: state in pages and slots, and a token drawn for each request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import onnx_ir as ir

from runtime.generation.engine import table
from runtime.generation.engine.layout import PagedState
from runtime.generation.engine.memory import LAST_TOKEN, RESULTS, VERIFIED, StateMemory
from runtime.generation.lowering import Call, StateKey, lower_call
from runtime.generation.verifying import Verification, reusable_values
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.interface import PAST, SEQUENCE, Interface, lengths
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.stacking import Stacking
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.sampler import RESULT_WORDS, Drafts, SamplerCall, add_sampler
from runtime.plan.plan import Plan
from runtime.plan.planner import Planner


@dataclass(frozen=True, kw_only=True)
class PassKind:
    decode: bool  # each request has one new token
    requests: int  # at most
    tokens: int  # at most, of all requests together
    low_memory: bool = False
    is_few: bool = False  # each request has up to `MAX_SCORED` tokens
    verifies: bool = False  # all but the first of those are drafts

    @classmethod
    def of_few_tokens(cls, requests: int, *, verifies: bool) -> PassKind:
        return cls(decode=False, requests=requests, tokens=requests * table.MAX_SCORED, is_few=True, verifies=verifies)

    @property
    def sequence(self) -> int:
        """The most tokens of one request."""
        return table.MAX_SCORED if self.is_few else self.tokens


@dataclass(frozen=True, kw_only=True)
class PassPlanner:
    """What all plans of an engine have in common. None depends on the number of pages, or on that of several slots."""

    graph: Graph
    interface: Interface
    memory: StateMemory
    request_pages: tuple[int, ...]  # for each group, the most that one request can have
    has_one_slot: bool = False  # and no pages, so that every buffer starts with the request's own part

    def stacking(self, kind: PassKind) -> Stacking:
        context = self.memory.layout.context
        stacking = table.stacking(requests=kind.requests, tokens=kind.tokens, sequence=kind.sequence, context=context)
        return replace(stacking, is_alone=self.has_one_slot)

    def plan(self, kind: PassKind, example: Mapping[str, int]) -> Plan:
        """It serves the lengths that are like `example`. Raises `Unsupported` if they cannot stay on the device."""
        stacking = self.stacking(kind)
        layout = self.memory.layout
        page_tokens = layout.page_tokens if layout.paged else None
        target = replace(self.memory.target, page_tokens=page_tokens, low_memory=kind.low_memory)
        planner = Planner(self.graph, target, stacking.limits, {**example, table.KEPT: example[SEQUENCE]}, stacking)
        last_token = self._of_slot(LAST_TOKEN, ir.DataType.INT32, 1)
        call = Call(
            sizes=lengths(1, 1 if kind.decode else expr.symbol(SEQUENCE, 1), expr.symbol(PAST)),
            context=layout.context,
            tokens=partial(_tokens, stacking, last_token if kind.decode else None),
            state=cache(partial(self._state, planner)),
        )
        if kind.verifies:
            return planner.finish([], [self._verify(planner, stacking, call)])
        logits = lower_call(planner, self.interface, call)
        # It is the same for decode and prefill, so that its kernels are compiled once.
        sampler = SamplerCall(
            logits=logits,
            vocabulary=self.memory.vocabulary,
            position=expr.symbol(PAST) + expr.symbol(SEQUENCE, 1),
            active=expr.symbol(table.SAMPLES),
            buffers=self._sampler_buffers(),
            next_token=last_token,
            result=_records(RESULTS, 1),
            afterwards=table.next_decode(stacking),
        )
        add_sampler(planner.program, sampler)
        return planner.finish([], [logits])

    def _verify(self, planner: Planner, stacking: Stacking, call: Call) -> Buffer:
        """Score all tokens, accept some, and commit their state. Returns the logits."""
        verification = Verification(planner, self.interface, call)
        drafts = Drafts(
            rows=call.sizes[SEQUENCE],
            token=partial(_given_token, stacking),
            store_kept=partial(table.store_kept, stacking),
        )
        sampler = SamplerCall(
            logits=verification.logits,
            vocabulary=self.memory.vocabulary,
            position=expr.symbol(PAST) + 1,
            active=1,
            buffers=self._sampler_buffers(),
            result=_records(VERIFIED, table.MAX_SCORED),
            drafts=drafts,
        )
        add_sampler(planner.program, sampler)
        verification.commit(expr.symbol(table.KEPT, 1), lambda: self._reusable_values)
        return verification.logits

    @cached_property
    def _reusable_values(self) -> dict[ir.Value, int]:
        return reusable_values(self.graph, self.interface)

    def _sampler_buffers(self) -> dict[str, Buffer]:
        return {name: self._of_slot(name, *form) for name, form in self.memory.sampler_buffers.items()}

    def _state(self, planner: Planner, key: StateKey, dtype: ir.DataType, capacity: Shape) -> Buffer:
        layout = self.memory.layout
        stored = self.memory.target.storage(dtype)
        state = next((each for each in layout.paged if each.key == key), None)
        if state is None:
            return self._of_slot(key, stored, expr.product(capacity))
        count = self.request_pages[layout.group_of(state)] * state.count
        return Buffer(stored, count, "external", key, paged_offset=partial(self._paged_offset, planner, state))

    def _paged_offset(self, planner: Planner, state: PagedState, at: Index) -> Dim:
        layout = self.memory.layout
        stacking = planner.program.stacking
        assert stacking is not None
        token = at[state.axis]
        page_table = expr.symbol(table.PAGE_TABLES) + layout.group_of(state) * layout.pages_per_request
        page = stacking.entry(page_table + token // layout.page_tokens)
        return page * state.count + expr.ravel(with_axis(at, state.axis, token % layout.page_tokens), state.page_shape)

    def _of_slot(self, key: StateKey | str, dtype: ir.DataType, count: Dim) -> Buffer:
        return Buffer(dtype, count, "external", key, part=None if self.has_one_slot else expr.symbol(table.SLOT))


def _records(key: str, rows: int) -> Buffer:
    return Buffer(ir.DataType.INT32, rows * RESULT_WORDS, "external", key, part=expr.symbol(table.RESULT))


def _given_token(stacking: Stacking, number: Dim) -> Scalar:
    return scalar.load(stacking.table, expr.symbol(table.TOKEN_IDS) + number)


def _tokens(stacking: Stacking, last_token: Buffer | None, shape: Shape, dtype: ir.DataType) -> Tensor:
    """They are in the table. With `last_token`, a negative one stands for the token that was drawn last."""

    def element(at: Index) -> Scalar:
        if last_token is None:
            token = _given_token(stacking, at[-1])
        else:
            given = scalar.load(stacking.table, table.decode_token(stacking))
            token = scalar.apply("Where", scalar.apply("Less", given, scalar.dim(0)), scalar.load(last_token, 0), given)
        return scalar.convert(token, scalar.kind_of(dtype))

    return Tensor(shape, dtype, element)
