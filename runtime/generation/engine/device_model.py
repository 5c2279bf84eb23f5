"""Steps that stay on a device. A decode pass is one replay, whatever its requests and their lengths."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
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
from runtime.generation.engine.memory import RESULTS, VERIFIED
from runtime.generation.engine.model import Drawn, Draws, Model, Pass, job_of
from runtime.generation.engine.request import DRAWN, Start, Step, Work
from runtime.generation.engine.store import StateStore
from runtime.generation.engine.table import KEPT_COLUMN, MAX_SCORED, PASSES_IN_FLIGHT, SAMPLES
from runtime.generation.engine.variants import Variants
from runtime.generation.sampling import Draw, Sampling
from runtime.graph import expr
from runtime.graph.interface import PAST, SEQUENCE
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.ir.stacking import FIRST_TOKEN, REQUEST, REQUESTS, TOKENS
from runtime.plan.lower.sampler import RESULT_WORDS
from runtime.plan.lower.sampler.layout import Result
from runtime.plan.plan import LENGTHS, Plan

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
        self.verified_requests = blueprint.verify[-1].kind.requests if blueprint.verify else 0
        self.not_drafted = blueprint.not_drafted
        self.blueprint = blueprint
        self.last_plan: Plan | None = None
        self._device = constants.device
        self._constants = constants
        self._scratch: Scratch | None = None
        self._executables: dict[tuple[int, int], list[Executable]] = {}  # by the plan's id, and the number of requests
        self._launched = 0
        self._last_pass: tuple[Variants, list[int]] = (blueprint.decode[0], [])  # its kind, and each request's tokens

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
        if blueprint.verify:  # such a pass always samples
            self._store.write_slot(
                0,
                initial_contents(Sampling(), seed=0, prompt=(), generated=(), vocabulary=self.vocabulary, masked=False),
            )
        for plan in blueprint.prefill.plans if blueprint.prefill else ():
            example = plan.dims.example
            self._store.write_rehearsal(example[PAST], example[SEQUENCE])
            sizes = {**example, SAMPLES: 0, REQUESTS: 1, TOKENS: example[SEQUENCE]}
            self._executable(plan, plan.limits[REQUESTS]).runner.run(sizes, results)()
        for variants in (*blueprint.short_prefill, *blueprint.verify):
            for plan in variants.plans:
                self._store.write_rehearsal(plan.dims.example[PAST], plan.dims.example[SEQUENCE])
                self._replay(variants, plan, variants.kind.requests)()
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
        """As far as its draws."""
        return self._runs(plan, requests)[0]

    def _replay(self, variants: Variants, plan: Plan, requests: int) -> Fetch:
        """The host has the draws while the device still commits the state."""
        drawing, *committing = self._runs(plan, requests)
        fetch = drawing.runner.replay(self._store.spans[VERIFIED if variants.kind.verifies else RESULTS])
        for each in committing:
            each.runner.replay(None)
        return fetch

    def _runs(self, plan: Plan, requests: int) -> list[Executable]:
        key = (id(plan), requests)
        if key not in self._executables:
            spans = self._store.spans
            plans = self.blueprint.plans
            if self._scratch is None or not all(map(self._scratch.holds, plans)):  # a new plan may need more
                self._executables = {}  # these are freed before the larger arena is made
                self._scratch = None
                self._scratch = Scratch(self._device, plans)
            narrowed = replace(plan, limits={**plan.limits, REQUESTS: requests})
            self._executables[key] = [
                Executable(run, self._constants, spans, self._scratch) for run in narrowed.in_runs()
            ]
        return self._executables[key]

    def prepare(self, step: Step) -> None:
        for run in step.page_runs:
            self._store.write_pages(run)
        if step.starts:
            self._store.clear([start.slot for start in step.starts if start.snapshot is None])
        for start in (*step.starts, *step.rewinds):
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
        longer = [each for each in work if len(each.tokens) > 1]
        if drafted := [each for each in longer if each.drafted]:
            single = yield from self._verify_passes(drafted, single)
        most = self.blueprint.decode[-1].kind.requests
        for first in range(0, len(single), most):
            batch = single[first : first + most]
            yield from self._by_plan(self._decode_variants(len(batch)), batch)
        if len(drafted) < len(longer):
            for batch in self._prefill_batches([each for each in longer if not each.drafted]):
                yield from self._by_plan(self._variants(max(len(each.tokens) for each in batch), len(batch)), batch)

    def _verify_passes(self, drafted: list[Work], single: list[Work]) -> Generator[Pass, None, list[Work]]:
        """Replies without drafts join, so that the weights are read once. Returns those that cannot."""
        count = min(len(drafted) + len(single), self.verified_requests)
        variants = next(each for each in self.blueprint.verify if each.kind.requests >= count)
        joining = [
            each for each in single if each.samples and each.tokens[0] != DRAWN and variants.has_plan(each.past, 1)
        ]
        joining = joining[: count - len(drafted)]
        yield from self._by_plan(variants, drafted + joining)
        return [each for each in single if each not in joining]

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

    def _by_plan(self, variants: Variants, work: list[Work]) -> Iterator[Pass]:
        """Work of one kind shares a pass, unless the graph's shape arithmetic goes different ways for it."""
        passes: dict[int, tuple[Plan, list[Work]]] = {}
        for each in work:
            try:
                plan = _checked_plan(variants, each)
            except FeedError as error:
                yield Pass([each], partial(_fail, error))
            else:
                passes.setdefault(id(plan), (plan, []))[1].append(each)
        for plan, chosen in passes.values():
            yield Pass(chosen, partial(self._launch, variants, plan, chosen))

    def _variants(self, sequence: int, requests: int) -> Variants:
        if sequence == 1:
            return self._decode_variants(requests)
        for short in self.blueprint.short_prefill:
            if requests <= short.kind.requests and sequence <= short.kind.sequence:
                return short
        assert self.blueprint.prefill is not None
        return self.blueprint.prefill

    def _launch(self, variants: Variants, plan: Plan, work: list[Work]) -> Draws:
        store = self._store
        turn = self._launched % PASSES_IN_FLIGHT
        self._launched += 1
        self.last_plan = plan
        self._last_pass = (variants, [len(each.tokens) for each in work])
        with_logprobs = {}
        for index, each in enumerate(work):
            job = job_of(each.request)
            if each.samples and (job.allowed is not None or job.allowed_bits is not None):
                store.write_slot(each.tenancy.slot, mask_contents(job.allowed, job.allowed_bits))
            if job.sampling.logprobs is not None:
                with_logprobs[index] = job.sampling
        store.write_pass(work, turn)
        fetch = self._run(variants, plan, work)
        for each in work:
            if each.snapshot is not None:
                store.save(each.tenancy.slot, each.snapshot)
        own = slice(turn, len(work) * PASSES_IN_FLIGHT, PASSES_IN_FLIGHT)
        return partial(_verified if variants.kind.verifies else _drawn, fetch, own, with_logprobs)

    def _run(self, variants: Variants, plan: Plan, work: list[Work]) -> Fetch:
        if variants.kind.is_few:
            return self._replay(variants, plan, variants.kind.requests)
        if variants is not self.blueprint.prefill:
            return self._replay(variants, plan, self._replayed(plan, len(work)))
        counts = [len(each.tokens) for each in work]
        greatest = {PAST: max(each.past for each in work), SEQUENCE: max(counts), SAMPLES: 1}
        totals = {REQUESTS: len(work), TOKENS: sum(counts)}
        return self._executable(plan, plan.limits[REQUESTS]).runner.run(greatest | totals, self._store.spans[RESULTS])

    def last_logits(self) -> np.ndarray:
        plan = self.last_plan
        assert plan is not None
        (logits,) = plan.outputs
        executable = next(runs[0] for (key, _), runs in self._executables.items() if key == id(plan))
        span = executable.spans[logits]
        dtype = logits.dtype.numpy()
        stored = self._device.read(span, dtype, (span.size // dtype.itemsize,))
        variants, counts = self._last_pass
        requests = len(counts)
        firsts = list(accumulate(counts, initial=0))
        first = variants.stacking.start(logits)
        starts = [expr.evaluate(first, {REQUEST: index, FIRST_TOKEN: firsts[index]}) for index in range(requests)]
        if variants.kind.verifies:
            words = self._device.read(self._store.spans[LENGTHS], np.dtype(np.int32), (KEPT_COLUMN + requests,))
            starts = [
                start + (kept - 1) * self.vocabulary for start, kept in zip(starts, words[KEPT_COLUMN:], strict=True)
            ]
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


def _verified(fetch: Fetch, results: slice, with_logprobs: dict[int, Sampling]) -> Drawn:
    records = fetch().view(np.int32).reshape(-1, MAX_SCORED, RESULT_WORDS)[results]
    kept = records[:, 0, Result.kept].tolist()
    draws = []
    for index, tokens in enumerate(records[:, :, Result.token].tolist()):
        if index in with_logprobs:
            draws.append([read_draw(record, with_logprobs[index]) for record in records[index, : kept[index]]])
        else:
            draws.append([Draw(token, None) for token in tokens[: kept[index]]])
    return Drawn.of_several(draws)
