"""Steps that stay on a device. A decode pass is one replay, whatever its requests and their lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from runtime.backends.base import Device, Fetch
from runtime.errors import FeedError
from runtime.execution.constants import Constants
from runtime.execution.executable import Executable, Scratch
from runtime.execution.run_stats import RunStats
from runtime.generation.device_sampling import initial_contents, mask_contents, read_draw
from runtime.generation.engine.blueprint import Blueprint
from runtime.generation.engine.memory import PASSES_IN_FLIGHT
from runtime.generation.engine.model import Drawn, Draws, Model, Pass, job_of
from runtime.generation.engine.pass_plan import RESULTS
from runtime.generation.engine.request import Start, Step, Work
from runtime.generation.engine.store import StateStore
from runtime.generation.engine.table import SAMPLES
from runtime.generation.engine.variants import Lengths, Variants, out_of_range
from runtime.generation.sampling import Sampling
from runtime.graph.interface import PAST, SEQUENCE
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.ir.stacking import REQUESTS, TOKENS
from runtime.plan.lower.sampler import RESULT_WORDS
from runtime.plan.lower.sampler.layout import Result
from runtime.plan.plan import Plan

# A replay launches workgroups for the next of these numbers of requests. Those of no request leave at once.
_REPLAYED_REQUESTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class DeviceModel(Model):
    vocabulary: int
    passes_in_flight = PASSES_IN_FLIGHT

    def __init__(self, device: Device, blueprint: Blueprint) -> None:
        """Allocates and compiles all that the blueprint has."""
        self.capacity = blueprint.capacity
        self.context = blueprint.context
        self.vocabulary = blueprint.memory.vocabulary
        self._device = device
        self._blueprint = blueprint
        self._constants = Constants(device)
        self._constants.load(blueprint.plans)
        self._store = StateStore(device, blueprint.memory, blueprint.capacity)
        self._scratch = Scratch(device, blueprint.plans)
        self._executables: dict[tuple[int, int], Executable] = {}  # by the plan's id, and the number of requests
        self._launched = 0
        self._last_plan = blueprint.decode[0].plans[-1]
        self._warm_up()

    def _warm_up(self) -> None:
        """Run each plan once, on a slot that nobody holds yet. Drivers finish compiling only then."""
        blueprint = self._blueprint
        results = self._store.spans[RESULTS]
        for plan in blueprint.prefill.plans if blueprint.prefill else ():
            example = plan.dims.example
            self._store.write_table(self._store.table.rehearsal(example[PAST], example[SEQUENCE]))
            sizes = {**example, SAMPLES: 0, REQUESTS: 1, TOKENS: example[SEQUENCE]}
            self._executable(plan, plan.limits[REQUESTS]).runner.run(sizes, results)()
        most = blueprint.decode[-1].kind.requests
        for requests in sorted({min(size, most) for size in _REPLAYED_REQUESTS}):
            for plan in self._decode_variants(requests).plans:
                self._store.write_table(self._store.table.rehearsal(plan.dims.example[PAST], 1))
                self._executable(plan, _replayed(plan, requests)).runner.replay(results)()

    def _decode_variants(self, requests: int) -> Variants:
        return next(variants for variants in self._blueprint.decode if variants.kind.requests >= requests)

    def _executable(self, plan: Plan, requests: int) -> Executable:
        key = (id(plan), requests)
        if key not in self._executables:
            narrowed = replace(plan, limits={**plan.limits, REQUESTS: requests})
            scratch = self._scratch if self._scratch.holds(plan) else None  # one that was not foreseen may need more
            self._executables[key] = Executable(narrowed, self._constants, self._store.spans, scratch)
        return self._executables[key]

    def prepare(self, step: Step) -> None:
        for run in step.page_runs:
            self._store.write_pages(run)
        for start in step.starts:
            self._start(start)

    def _start(self, start: Start) -> None:
        job = job_of(start.request)
        if start.snapshot is None:
            self._store.clear(start.slot)
        else:
            self._store.restore(start.slot, start.snapshot)
        contents = initial_contents(
            job.sampling,
            seed=job.seed,
            prompt=job.tokens[: job.prompt_length],
            generated=job.generated,
            vocabulary=self.vocabulary,
            masked=job.allowed_tokens is not None or job.grammar is not None,
        )
        self._store.write_slot(start.slot, contents)

    def passes(self, work: Sequence[Work]) -> Iterator[Pass]:
        """Those with one token come first, so that a prompt does not hold up the replies."""
        single = [each for each in work if len(each.tokens) == 1]
        most = self._blueprint.decode[-1].kind.requests
        for first in range(0, len(single), most):
            yield from self._by_plan(single[first : first + most])
        for batch in self._prefill_batches([each for each in work if len(each.tokens) > 1]):
            yield from self._by_plan(batch)

    def _prefill_batches(self, work: list[Work]) -> Iterator[list[Work]]:
        batch: list[Work] = []
        for each in work:
            assert self._blueprint.prefill is not None
            kind = self._blueprint.prefill.kind
            if len(batch) == kind.requests or sum(len(other.tokens) for other in (*batch, each)) > kind.tokens:
                yield batch
                batch = []
            batch.append(each)
        if batch:
            yield batch

    def _by_plan(self, work: list[Work]) -> Iterator[Pass]:
        """Work of one kind shares a pass, unless the graph's shape arithmetic goes different ways for it."""
        while work:
            calls = Lengths(np.array([each.past for each in work]), np.array([len(each.tokens) for each in work]))
            variants = self._decode_variants(len(work)) if calls.sequence[0] == 1 else self._blueprint.prefill
            assert variants is not None
            try:
                plan, served = _checked_plan(variants, calls)
            except FeedError as error:
                yield Pass(work[:1], partial(_fail, error))
                work = work[1:]
                continue
            chosen = list(compress(work, served.tolist()))
            work = list(compress(work, (~served).tolist()))
            yield Pass(chosen, partial(self._launch, plan, chosen))

    def _launch(self, plan: Plan, work: list[Work]) -> Draws:
        store = self._store
        first_result = self._launched % PASSES_IN_FLIGHT * self.capacity.slots
        self._launched += 1
        self._last_plan = plan
        jobs = [job_of(each.request) for each in work]
        for each, job in zip(work, jobs, strict=True):
            if each.samples and (job.allowed is not None or job.allowed_bits is not None):
                store.write_slot(each.tenancy.slot, mask_contents(job.allowed, job.allowed_bits))
        store.write_table(store.table.encode(work, first_result))
        fetch = self._run(plan, work)
        for each in work:
            if each.snapshot is not None:
                store.save(each.tenancy.slot, each.snapshot)
        with_logprobs = {index: job.sampling for index, job in enumerate(jobs) if job.sampling.logprobs is not None}
        return partial(_drawn, fetch, slice(first_result, first_result + len(work)), with_logprobs)

    def _run(self, plan: Plan, work: list[Work]) -> Fetch:
        results = self._store.spans[RESULTS]
        if len(work[0].tokens) == 1:
            return self._executable(plan, _replayed(plan, len(work))).runner.replay(results)
        counts = [len(each.tokens) for each in work]
        greatest = {PAST: max(each.past for each in work), SEQUENCE: max(counts), SAMPLES: 1}
        totals = {REQUESTS: len(work), TOKENS: sum(counts)}
        return self._executable(plan, plan.limits[REQUESTS]).runner.run(greatest | totals, results)

    def report(self) -> dict[str, Any]:
        plan = self._last_plan
        scratches = {each.scratch for each in list(self._executables.values())}
        return RunStats(len(plan.launches), [], plan.choices).report(self._device) | {
            "device_bytes": self._constants.size + self._store.size + sum(each.size for each in scratches),
            "memory": self._blueprint.footprint().as_dict(),
            "replay": True,
            "not_batched": self._blueprint.not_batched,
        }


def _replayed(plan: Plan, requests: int) -> int:
    return min(next(size for size in _REPLAYED_REQUESTS if size >= requests), plan.limits[REQUESTS])


def _checked_plan(variants: Variants, calls: Lengths) -> tuple[Plan, np.ndarray]:
    """Raises `FeedError` if the first call cannot run."""
    call = f"{calls.sequence[0]} tokens after {calls.past[0]}"
    try:
        plan, served = variants.plan_for(calls)
    except Unsupported as reason:
        raise FeedError(f"{call} cannot run on the device: {reason}; use the cpu backend") from None
    served &= ~out_of_range(plan, calls)
    if not served[0]:
        raise FeedError(f"the model would read past the end of a table for {call}")
    return plan, served


def _fail(error: FeedError) -> Draws:
    raise error


def _drawn(fetch: Fetch, results: slice, with_logprobs: dict[int, Sampling]) -> Drawn:
    records = fetch().view(np.int32).reshape(-1, RESULT_WORDS)[results]
    logprobs = {index: read_draw(records[index], sampling).logprobs for index, sampling in with_logprobs.items()}
    return Drawn(records[:, Result.token].tolist(), logprobs)
