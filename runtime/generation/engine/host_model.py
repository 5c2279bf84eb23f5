"""Steps through an executor, one request at a time, with the state on the host. It serves `cpu`, and any model at all.

onnxruntime wants each KV cache in one piece, so a running request keeps its own. Full pages are copied out of it, for
the prefix cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from runtime.errors import FeedError
from runtime.generation.engine.blueprint import logits_width
from runtime.generation.engine.layout import PAGE_TOKENS, state_layout
from runtime.generation.engine.limits import Limits, calls_of, capacity_for, usual_longest_call
from runtime.generation.engine.model import Drawn, Draws, Model, Pass, job_of
from runtime.generation.engine.request import Start, Step, Work
from runtime.generation.sampling import draw
from runtime.graph.interface import Interface, step_feeds
from runtime.plan.ir.graph import Graph
from runtime.session.executor import Executor

_USUAL_POOL_BYTES = 1 << 30
_State = dict[str, np.ndarray]  # by the name of the input. Its arrays are never written


@dataclass
class _Slot:
    state: _State = field(default_factory=dict)
    pages: list[int] = field(default_factory=list)


class HostModel(Model):
    passes_in_flight = 1

    def __init__(self, graph: Graph, interface: Interface, executor: Executor, limits: Limits, *, backend: str) -> None:
        self.context = limits.context
        self.vocabulary = logits_width(graph, interface)
        self._model = graph.model
        self._interface = interface
        self._executor = executor
        self._shares_prefixes = calls_of(interface).chunks.holds
        page_tokens = PAGE_TOKENS["cpu"]
        layout = state_layout(graph, interface, context=limits.context, page_tokens=page_tokens, slides=False)
        self._layout = layout
        slots = limits.most_slots(page_tokens)
        if limits.cache_tokens is None:
            page_bytes = sum(state.count * state.dtype.bitwidth // 8 for state in layout.paged)
            pages = min(_USUAL_POOL_BYTES // max(page_bytes, 1), max(slots, 2) * layout.pages_per_request)
            pages = max(pages, layout.pages_per_request)
        else:
            pages = -(-limits.cache_tokens // page_tokens)
        chunk = usual_longest_call(interface, backend, limits.context)
        self.capacity = capacity_for(layout, interface, pages=pages, chunk=chunk, slots=slots)
        self._slots = [_Slot() for _ in range(slots)]
        self._pages: dict[int, _State] = {}
        self._snapshots: dict[int, _State] = {}

    def prepare(self, step: Step) -> None:
        for slot in step.freed_slots:
            self._slots[slot] = _Slot()
        for run in step.page_runs:
            self._slots[run.slot].pages[run.first :] = run.pages
        for start in step.starts:
            if start.length:
                self._slots[start.slot].state = self._cached_state(start)

    def _cached_state(self, start: Start) -> _State:
        pages = self._slots[start.slot].pages[: start.length // self._layout.page_tokens]
        state = {} if start.snapshot is None else dict(self._snapshots[start.snapshot])
        for paged in self._layout.paged:
            name = paged.key.name
            state[name] = np.concatenate([self._pages[page][name] for page in pages], paged.axis)
        return state

    def passes(self, work: Sequence[Work]) -> Iterator[Pass]:
        return (Pass([each], partial(self._run, each)) for each in work)

    def _run(self, work: Work) -> Draws:
        interface = self._interface
        if not interface.state and not work.samples:
            return _nothing_drawn
        job = job_of(work.request)
        slot = self._slots[work.tenancy.slot]
        tokens = work.tokens if interface.state else job.tokens[: work.end]  # without state it sees all of them again
        feeds = step_feeds(self._model, interface, np.array([tokens]), np.ones((1, work.end), bool), slot.state)
        logits, *presents = self._executor.run([interface.logits or "", *interface.state.values()], feeds)
        slot.state = dict(zip(interface.state, presents, strict=True))
        if self._shares_prefixes:
            self._keep_for_others(work, slot)
        if not work.samples:
            return _nothing_drawn
        last = logits.reshape(-1, logits.shape[-1])[-1]
        if job.allowed is not None and len(job.allowed) != len(last):
            raise FeedError(f"allowed_tokens must give {len(last)} booleans, not {len(job.allowed)}")
        allowed = job.allowed
        if job.allowed_bits is not None:
            unpacked = np.unpackbits(job.allowed_bits.view(np.uint8), count=len(last), bitorder="little").view(bool)
            allowed = unpacked if allowed is None else allowed & unpacked
        prompt = job.tokens[: job.prompt_length]
        drawn = draw(last, job.sampling, seed=job.seed, prompt=prompt, generated=job.generated, allowed=allowed)
        return partial(Drawn, [drawn.token], {0: drawn.logprobs})

    def _keep_for_others(self, work: Work, slot: _Slot) -> None:
        layout = self._layout
        size = layout.page_tokens
        for index in range(work.past // size, work.end // size):
            rows = np.arange(index * size, (index + 1) * size)
            page = {each.key.name: slot.state[each.key.name].take(rows, each.axis) for each in layout.paged}
            self._pages[slot.pages[index]] = page
        if work.snapshot is not None:
            self._snapshots[work.snapshot] = {each.key.name: slot.state[each.key.name] for each in layout.slotted}

    def report(self) -> dict[str, Any]:
        not_batched = "state passes through the host, where each request has arrays of its own length"
        return self._executor.report() | {"replay": False, "not_batched": not_batched}


def _nothing_drawn() -> Drawn:
    return Drawn([-1], {})
