"""Steps through an executor, with the state on the host. It serves `cpu`, and any model at all.

onnxruntime wants each KV cache in one piece, so a running request keeps its own. Full pages are copied out of it, for
the prefix cache. Requests with whole contexts share a call where their lengths are equal; all others take turns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import FeedError
from runtime.generation.engine.blueprint import logits_width
from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.layout import PAGE_TOKENS, state_layout, whole_context_layout
from runtime.generation.engine.limits import (
    VERIFIED_REQUESTS,
    Limits,
    calls_of,
    capacity_for,
    usual_chunk,
    usual_longest_call,
)
from runtime.generation.engine.model import Drawn, Draws, Job, Model, Pass, job_of
from runtime.generation.engine.request import Start, Step, Work
from runtime.generation.sampling import Draw, draw
from runtime.graph.interface import BATCH, Interface, step_feeds
from runtime.plan.ir.graph import Graph
from runtime.session.executor import Executor

_USUAL_POOL_BYTES = 1 << 30
_State = dict[str, np.ndarray]  # by the name of the input. Its arrays are never written


@dataclass
class _Slot:
    state: _State = field(default_factory=dict)
    pages: list[int] = field(default_factory=list)


class _Call(NamedTuple):
    """The state that a call has left: that of each request, and the arrays of which those are rows."""

    rows: list[_State]
    state: _State


class HostModel(Model):
    passes_in_flight = 1

    def __init__(self, graph: Graph, interface: Interface, executor: Executor, limits: Limits, *, backend: str) -> None:
        self.context = limits.context
        self.vocabulary = logits_width(graph, interface)
        self._model = graph.model
        self._interface = interface
        self._executor = executor
        self._shares_calls = limits.whole_contexts and calls_of(interface).batch.holds
        self._shares_prefixes = not limits.whole_contexts and calls_of(interface).chunks.holds
        context = limits.context
        if limits.whole_contexts:
            self._layout = whole_context_layout(graph, interface, context)
            chunk = usual_chunk(interface, backend, context * limits.requests)
            self.capacity = Capacity.of_whole_contexts(context=context, slots=limits.requests, chunk=chunk)
        else:
            self._layout = state_layout(graph, interface, context=context, page_tokens=PAGE_TOKENS["cpu"], slides=False)
            self.capacity = self._paged_capacity(limits, backend)
        paged = (
            state_layout(graph, interface, context=context, page_tokens=1, slides=False)
            if limits.verifies
            else self._layout
        )
        self._token_axes = {each.key.name: each.axis for each in paged.paged}  # of the states that only gain rows
        self.verified_requests = 1 if self._shares_calls else VERIFIED_REQUESTS["cpu"][-1]
        self.not_drafted = None
        self._slots = [_Slot() for _ in range(self.capacity.slots)]
        self._pages: dict[int, _State] = {}
        self._snapshots: dict[int, _State] = {}
        self._last_call = _Call([], {})
        self._last_logits: np.ndarray = np.zeros(0)

    def _paged_capacity(self, limits: Limits, backend: str) -> Capacity:
        layout = self._layout
        slots = limits.most_slots(layout.page_tokens)
        if limits.cache_tokens is None:
            page_bytes = sum(state.count * state.dtype.bitwidth // 8 for state in layout.paged)
            pages = min(_USUAL_POOL_BYTES // max(page_bytes, 1), max(slots, 2) * layout.pages_per_request)
            pages = max(pages, layout.pages_per_request)
        else:
            pages = -(-limits.cache_tokens // layout.page_tokens)
        chunk = usual_longest_call(self._interface, backend, limits.context)
        return capacity_for(layout, self._interface, pages=pages, chunk=chunk, slots=slots)

    def prepare(self, step: Step) -> None:
        for slot in step.freed_slots:
            self._slots[slot] = _Slot()
        for run in step.page_runs:
            self._slots[run.slot].pages[run.first :] = run.pages
        for start in step.starts:
            if start.length:
                self._slots[start.slot].state = self._cached_state(start)
        for rewind in step.rewinds:
            saved = {} if rewind.snapshot is None else self._snapshots[rewind.snapshot]
            self._slots[rewind.slot].state = self._cut_back(self._slots[rewind.slot].state, rewind.length) | saved

    def _cut_back(self, state: _State, length: int) -> _State:
        return state | {name: state[name].take(np.arange(length), axis) for name, axis in self._token_axes.items()}

    def _cached_state(self, start: Start) -> _State:
        pages = self._slots[start.slot].pages[: start.length // self._layout.page_tokens]
        state = {} if start.snapshot is None else dict(self._snapshots[start.snapshot])
        for paged in self._layout.paged:
            name = paged.key.name
            state[name] = np.concatenate([self._pages[page][name] for page in pages], paged.axis)
        return state

    def passes(self, work: Sequence[Work]) -> Iterator[Pass]:
        calls = defaultdict(list)
        for each in work:
            calls[(each.past, each.end, each.samples) if self._shares_calls and not each.drafted else each].append(each)
        for together in calls.values():
            yield Pass(together, partial(self._verify if together[0].drafted else self._run, together))

    def _run(self, work: list[Work]) -> Draws:
        nothing_drawn = partial(Drawn, [-1] * len(work), {})
        if not self._interface.state and not work[0].samples:
            return nothing_drawn
        jobs = [job_of(each.request) for each in work]
        past = work[0].past if self._interface.state else 0  # without state it sees all tokens again
        logits, state = self._call(work, [job.tokens[past : work[0].end] for job in jobs], work[0].end)
        self._keep(work, state)
        if not work[0].samples:
            return nothing_drawn
        last = logits[:, -1] if logits.ndim == 3 else logits.reshape(-1, logits.shape[-1])
        self._last_logits = last[-len(work) :]  # a model whose batch is fixed has the one request in each row
        draws = [_draw(row, job) for row, job in zip(self._last_logits, jobs, strict=True)]
        return partial(Drawn, [each.token for each in draws], dict(enumerate(each.logprobs for each in draws)))

    def _verify(self, together: list[Work]) -> Draws:
        """State that does more than gain rows is computed again, for the tokens that are kept."""
        (work,) = together
        job = job_of(work.request)
        logits, state = self._call(together, [work.tokens], work.end)
        draws = [_draw(logits[-1, 0], job)]
        while len(draws) < len(work.tokens) and draws[-1].token == work.tokens[len(draws)]:
            draws.append(_draw(logits[-1, len(draws)], job, work.tokens[1 : len(draws) + 1]))
        self._last_logits = logits[-1:, len(draws) - 1]
        kept = replace(work, tokens=work.tokens[: len(draws)])
        if kept.end < work.end and state.keys() == self._token_axes.keys():
            state = self._cut_back(state, kept.end)
        elif kept.end < work.end:
            _, state = self._call(together, [kept.tokens], kept.end)
        self._keep([kept], state)
        return partial(Drawn.of_several, [draws])

    def _call(self, work: list[Work], tokens: Sequence[Sequence[int]], end: int) -> tuple[np.ndarray, _State]:
        """The logits, and the next state."""
        interface = self._interface
        mask = np.arange(end) >= np.array([[job_of(each.request).padding] for each in work])
        state = self._joined([self._slots[each.tenancy.slot].state for each in work])
        feeds = step_feeds(self._model, interface, np.array(tokens), mask, state)
        logits, *presents = self._executor.run([interface.logits or "", *interface.state.values()], feeds)
        return logits, dict(zip(interface.state, presents, strict=True))

    def _keep(self, work: list[Work], state: _State) -> None:
        self._last_call = self._split(state, len(work))
        for each, own in zip(work, self._last_call.rows, strict=True):
            slot = self._slots[each.tenancy.slot]
            slot.state = own
            if self._shares_prefixes:
                self._keep_for_others(each, slot)

    def _batch_axes(self) -> dict[str, int]:
        """Of each state that has one. Any other is the same for requests of equal length."""
        shapes = {name: self._interface.inputs[name].shape for name in self._interface.state}
        return {name: shape.index(BATCH) for name, shape in shapes.items() if BATCH in shape}

    def _joined(self, rows: list[_State]) -> _State:
        if len(rows) == 1 or not rows[0]:
            return rows[0]
        if list(map(id, rows)) == list(map(id, self._last_call.rows)):
            return self._last_call.state
        axes = self._batch_axes()
        return rows[0] | {name: np.concatenate([row[name] for row in rows], axis) for name, axis in axes.items()}

    def _split(self, state: _State, count: int) -> _Call:
        if count == 1:
            return _Call([state], state)
        parts = {name: np.split(state[name], count, axis) for name, axis in self._batch_axes().items()}
        return _Call([state | {name: each[row] for name, each in parts.items()} for row in range(count)], state)

    def _keep_for_others(self, work: Work, slot: _Slot) -> None:
        layout = self._layout
        size = layout.page_tokens
        for index in range(work.past // size, work.end // size):
            rows = np.arange(index * size, (index + 1) * size)
            page = {each.key.name: slot.state[each.key.name].take(rows, each.axis) for each in layout.paged}
            self._pages[slot.pages[index]] = page
        if work.snapshot is not None:
            self._snapshots[work.snapshot] = {each.key.name: slot.state[each.key.name] for each in layout.slotted}

    def last_logits(self) -> np.ndarray:
        return self._last_logits

    def report(self) -> dict[str, Any]:
        not_batched = "state passes through the host, where each request has arrays of its own length"
        return self._executor.report() | {"replay": False, "not_batched": None if self._shares_calls else not_batched}


def _draw(logits: np.ndarray, job: Job, drafts: Sequence[int] = ()) -> Draw:
    """The token that follows the job's own, and these."""
    if job.allowed is not None and len(job.allowed) != len(logits):
        raise FeedError(f"allowed_tokens must give {len(logits)} booleans, not {len(job.allowed)}")
    allowed = job.allowed
    if job.allowed_bits is not None:
        bits = job.allowed_bits[len(drafts)].view(np.uint8)
        unpacked = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed = unpacked if allowed is None else allowed & unpacked
    prompt = job.tokens[job.padding : job.prompt_length]
    return draw(
        logits, job.sampling, seed=job.seed, prompt=prompt, generated=[*job.generated, *drafts], allowed=allowed
    )
