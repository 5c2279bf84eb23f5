"""Steps that stay on a device. A decode pass is one replay, whatever its requests and their lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from runtime.backends.base import Fetch
from runtime.errors import FeedError
from runtime.execution.constants import Constants
from runtime.execution.executable import Executable, Scratch
from runtime.execution.profiling import Profile, timed
from runtime.execution.run_stats import RunStats
from runtime.generation.device_sampling import initial_contents, mask_contents, read_draw
from runtime.generation.engine.blueprint import Blueprint
from runtime.generation.engine.model import Drawn, Draws, Model, Pass, job_of
from runtime.generation.engine.pass_plan import RESULTS
from runtime.generation.engine.request import Start, Step, Work
from runtime.generation.engine.store import StateStore
from runtime.generation.engine.table import PASSES_IN_FLIGHT, SAMPLES
from runtime.generation.engine.variants import Variants
from runtime.generation.sampling import Sampling
from runtime.graph import expr
from runtime.graph.interface import PAST, SEQUENCE
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.ir.stacking import REQUEST, REQUESTS, TOKENS
from runtime.plan.lower.sampler import RESULT_WORDS
from runtime.plan.lower.sampler.layout import Result
from runtime.plan.plan import Plan

# A replay launches workgroups for the next of these numbers of requests. Those of no request leave at once.
_REPLAYED_REQUESTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class DeviceModel(Model):
    vocabulary: int
    passes_in_flight = PASSES_IN_FLIGHT

    def __init__(self, constants: Constants, blueprint: Blueprint) -> None:
        """Nothing is allocated or compiled before `warm_up`, `load` or the first pass."""
        self.capacity = blueprint.capacity
        self.context = blueprint.context
        self.vocabulary = blueprint.memory.vocabulary
        self.blueprint = blueprint
        self.last_plan: Plan | None = None
        self._device = constants.device
        self._constants = constants
        self._scratch: Scratch | None = None
        self._executables: dict[tuple[int, int], Executable] = {}  # by the plan's id, and the number of requests
        self._launched = 0
        self._last_requests = 0

    @cached_property
    def _store(self) -> StateStore:
        self._constants.load(self.blueprint.plans)  # first, as the footprint assumes
        return StateStore(self._device, self.blueprint.memory, self.capacity)

    def load(self, plans: Sequence[Plan]) -> None:
        """Compile these plans of the blueprint, each for its most requests."""
        for plan in plans:
            self._executable(plan, plan.limits[REQUESTS])

    def warm_up(self) -> None:
        """Run each plan once, on a slot that nobody holds yet. Drivers finish compiling only then."""
        blueprint = self.blueprint
        results = self._store.spans[RESULTS]
        for plan in blueprint.prefill.plans if blueprint.prefill else ():
            example = plan.dims.example
            self._store.write_rehearsal(example[PAST], example[SEQUENCE])
            sizes = {**example, SAMPLES: 0, REQUESTS: 1, TOKENS: example[SEQUENCE]}
            self._executable(plan, plan.limits[REQUESTS]).runner.run(sizes, results)()
        for plan in blueprint.short_prefill.plans if blueprint.short_prefill else ():
            self._store.write_rehearsal(plan.dims.example[PAST], plan.dims.example[SEQUENCE])
            self._executable(plan, 1).runner.replay(results)()
        most = blueprint.decode[-1].kind.requests
        for requests in sorted({min(size, most) for size in _REPLAYED_REQUESTS}):
            for plan in self._decode_variants(requests).plans:
                self._store.write_rehearsal(plan.dims.example[PAST], 1)
                self._executable(plan, self._replayed(plan, requests)).runner.replay(results)()

    def _decode_variants(self, requests: int) -> Variants:
        return next(variants for variants in self.blueprint.decode if variants.kind.requests >= requests)

    def _replayed(self, plan: Plan, requests: int) -> int:
        """The requests for which a decode pass launches workgroups."""
        most = plan.limits[REQUESTS]
        if not self.blueprint.narrows_replays:
            return most
        return min(next(size for size in _REPLAYED_REQUESTS if size >= requests), most)

    def _executable(self, plan: Plan, requests: int) -> Executable:
        key = (id(plan), requests)
        if key not in self._executables:
            spans = self._store.spans
            plans = self.blueprint.plans
            if self._scratch is None or not all(map(self._scratch.holds, plans)):  # a new plan may need more
                self._executables = {}  # these are freed before the larger arena is made
                self._scratch = None
                self._scratch = Scratch(self._device, plans)
            narrowed = replace(plan, limits={**plan.limits, REQUESTS: requests})
            self._executables[key] = Executable(narrowed, self._constants, spans, self._scratch)
        return self._executables[key]

    def prepare(self, step: Step) -> None:
        for run in step.page_runs:
            self._store.write_pages(run)
        if step.starts:
            self._store.clear([start.slot for start in step.starts if start.snapshot is None])
        for start in step.starts:
            self._start(start)

    def _start(self, start: Start) -> None:
        job = job_of(start.request)
        if start.snapshot is not None:
            self._store.restore(start.slot, start.snapshot)
        contents = initial_contents(
            job.sampling,
            seed=job.seed,
            prompt=job.tokens[: job.prompt_length],
            generated=job.generated,
            vocabulary=self.vocabulary,
            masked=job.is_masked,
        )
        self._store.write_slot(start.slot, contents)

    def passes(self, work: Sequence[Work]) -> Iterator[Pass]:
        """Those with one token come first, so that a prompt does not hold up the replies."""
        single = [each for each in work if len(each.tokens) == 1]
        most = self.blueprint.decode[-1].kind.requests
        for first in range(0, len(single), most):
            yield from self._by_plan(single[first : first + most])
        if len(single) < len(work):
            for batch in self._prefill_batches([each for each in work if len(each.tokens) > 1]):
                yield from self._by_plan(batch)

    def _prefill_batches(self, work: list[Work]) -> Iterator[list[Work]]:
        batch: list[Work] = []
        for each in work:
            assert self.blueprint.prefill is not None
            kind = self.blueprint.prefill.kind
            if len(batch) == kind.requests or sum(len(other.tokens) for other in (*batch, each)) > kind.tokens:
                yield batch
                batch = []
            batch.append(each)
        if batch:
            yield batch

    def _by_plan(self, work: list[Work]) -> Iterator[Pass]:
        """Work of one kind shares a pass, unless the graph's shape arithmetic goes different ways for it."""
        variants = self._variants(len(work[0].tokens), len(work))
        passes: dict[int, tuple[Plan, list[Work]]] = {}
        for each in work:
            try:
                plan = _checked_plan(variants, each)
            except FeedError as error:
                yield Pass([each], partial(_fail, error))
            else:
                passes.setdefault(id(plan), (plan, []))[1].append(each)
        for plan, chosen in passes.values():
            yield Pass(chosen, partial(self._launch, plan, chosen))

    def _variants(self, sequence: int, requests: int) -> Variants:
        if sequence == 1:
            return self._decode_variants(requests)
        short = self.blueprint.short_prefill
        if short and requests == 1 and sequence <= short.kind.tokens:
            return short
        assert self.blueprint.prefill is not None
        return self.blueprint.prefill

    def _launch(self, plan: Plan, work: list[Work]) -> Draws:
        store = self._store
        turn = self._launched % PASSES_IN_FLIGHT
        self._launched += 1
        self.last_plan = plan
        self._last_requests = len(work)
        with_logprobs = {}
        for index, each in enumerate(work):
            job = job_of(each.request)
            if each.samples and (job.allowed is not None or job.allowed_bits is not None):
                store.write_slot(each.tenancy.slot, mask_contents(job.allowed, job.allowed_bits))
            if job.sampling.logprobs is not None:
                with_logprobs[index] = job.sampling
        store.write_pass(work, turn)
        fetch = self._run(plan, work)
        for each in work:
            if each.snapshot is not None:
                store.save(each.tenancy.slot, each.snapshot)
        return partial(_drawn, fetch, slice(turn, len(work) * PASSES_IN_FLIGHT, PASSES_IN_FLIGHT), with_logprobs)

    def _run(self, plan: Plan, work: list[Work]) -> Fetch:
        results = self._store.spans[RESULTS]
        if self._variants(len(work[0].tokens), len(work)) is not self.blueprint.prefill:
            return self._executable(plan, self._replayed(plan, len(work))).runner.replay(results)
        counts = [len(each.tokens) for each in work]
        greatest = {PAST: max(each.past for each in work), SEQUENCE: max(counts), SAMPLES: 1}
        totals = {REQUESTS: len(work), TOKENS: sum(counts)}
        return self._executable(plan, plan.limits[REQUESTS]).runner.run(greatest | totals, results)

    def last_logits(self) -> np.ndarray:
        plan = self.last_plan
        assert plan is not None
        (logits,) = plan.outputs
        executable = next(each for (key, _), each in self._executables.items() if key == id(plan))
        span = executable.spans[logits]
        dtype = logits.dtype.numpy()
        stored = self._device.read(span, dtype, (span.size // dtype.itemsize,))
        variants = self._variants(plan.limits[SEQUENCE], plan.limits[REQUESTS])
        first = variants.stacking.start(logits)
        starts = [expr.evaluate(first, {REQUEST: index}) for index in range(self._last_requests)]
        return np.stack([stored[start : start + self.vocabulary] for start in starts])

    def profile(self, prompt_length: int, total_length: int) -> Profile:
        """Time a prompt's first chunk, and the decode pass that ends at `total_length`. It spoils the first slot."""
        calls = {"prefill": (0, min(prompt_length, self.capacity.chunk)), "decode": (total_length - 1, 1)}
        timings = {}
        for title, (past, sequence) in calls.items():
            plan = self._variants(sequence, 1).checked_plan(past, sequence)
            sizes = {PAST: past, SEQUENCE: sequence, SAMPLES: 1, REQUESTS: 1, TOKENS: sequence}
            write_table = partial(self._store.write_rehearsal, past, sequence, samples=True)
            executable = self._executable(plan, plan.limits[REQUESTS])
            timings[f"{title} of {sequence} after {past}"] = timed(executable, sizes, write_table)
        return Profile(self._device, timings)

    @property
    def size(self) -> int:
        """The bytes that it has allocated, without the weights."""
        scratch = self._scratch
        return self._store.size + scratch.size if scratch else 0

    def report(self) -> dict[str, Any]:
        """Before any pass, it tells of a decode pass."""
        plan = self.last_plan or self.blueprint.decode[0].plans[-1]
        return RunStats(len(plan.launches), [], plan.choices).report(self._device) | {
            "device_bytes": self._constants.size + self.size,
            "memory": self.blueprint.footprint().as_dict(),
            "prefill_chunk": self.capacity.chunk,
            "replay": True,
            "not_batched": self.blueprint.not_batched,
        }


def _checked_plan(variants: Variants, work: Work) -> Plan:
    try:
        return variants.checked_plan(work.past, len(work.tokens))
    except Unsupported as reason:
        call = f"{len(work.tokens)} tokens after {work.past}"
        raise FeedError(f"{call} cannot run on the device: {reason}; use the cpu backend") from None


def _fail(error: FeedError) -> Draws:
    raise error


def _drawn(fetch: Fetch, results: slice, with_logprobs: dict[int, Sampling]) -> Drawn:
    records = fetch().view(np.int32).reshape(-1, RESULT_WORDS)[results]
    logprobs = {index: read_draw(records[index], sampling).logprobs for index, sampling in with_logprobs.items()}
    return Drawn(records[:, Result.token].tolist(), logprobs)
