"""Drafts from a smaller model, which keeps its own state for each request and samples with the same noise.

A round takes that state back to the last tokens that were certain, catches up on those accepted since in one pass, and
then decodes. Only the catching up enters the draft model's prefix cache.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runtime.errors import FeedError, ModelError, TooLargeError
from runtime.generation.engine.drafters import Drafter, Proposal
from runtime.generation.engine.ledger import Ledger
from runtime.generation.engine.model import Draws, Job, Model
from runtime.generation.engine.reply import Channel
from runtime.generation.engine.request import DRAWN, Request, Start, Step, Tenancy, Work
from runtime.generation.engine.table import MAX_SCORED
from runtime.graph.interface import Independence


@dataclass(eq=False)
class _Shadow:
    """A request as the draft model sees it."""

    job: Job  # its tokens are the request's, and then the last drafts
    tenancy: Tenancy
    snapshot: int | None  # of the state that cannot be cut back, at `certain`
    certain: int = 0  # the request's tokens at the last round


class ModelDrafter(Drafter):
    is_free = False

    def __init__(self, model: Model, independence: Independence, fallback: str | None) -> None:
        self.size = model.report()["device_bytes"]
        self.fallback = fallback
        self._model = model
        self._independence = independence
        self.forget_all()

    def forget_all(self) -> None:
        self._ledger = Ledger(self._model.capacity, self._independence)
        self._shadows: dict[Job, _Shadow] = {}
        self._refused: set[Job] = set()  # until another request leaves
        self._failed: set[Request] = set()  # the shadows that the draft model has not taken in this round
        self._step = Step(freed_slots=list(range(self._model.capacity.slots)))  # what comes before the next pass
        self._in_flight: deque[tuple[Sequence[Work], Draws]] = deque()

    def close(self) -> None:
        del self._model

    def serves(self, job: Job) -> bool:
        return job not in self._refused and len(job.tokens) + MAX_SCORED <= self._model.context

    def forget(self, job: Job) -> None:
        self._refused.discard(job)
        if job in self._shadows:
            self._release(job)
            self._refused.clear()

    def _release(self, job: Job) -> None:
        shadow = self._shadows.pop(job)
        self._ledger.release(shadow.job)
        self._step.freed_slots.append(shadow.tenancy.slot)
        if shadow.snapshot is not None:
            self._ledger.snapshots.release(shadow.snapshot)

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, Proposal]:
        """A request for which there is no room gets none, and one that has not moved on gets the same again."""
        moved = [job for job in counts if self._start_round(job)]
        self._catch_up(moved)
        for number in range(1, max(counts.values())):
            shadows = [self._shadows[job] for job in moved if job in self._shadows and number < counts[job]]
            self._run([work for each in shadows if (work := self._next_draft(each, number))])
        while self._in_flight:
            self._collect()
        for job in moved:
            if job in self._shadows and self._shadows[job].job in self._failed:
                self.forget(job)
                job.takes_drafts = False
        self._failed.clear()
        shadows_by_job = {job: self._shadows[job] for job in counts if job in self._shadows}
        return {job: each.job.tokens[each.certain :][: counts[job]].tolist() for job, each in shadows_by_job.items()}

    def _start_round(self, job: Job) -> bool:
        """Give the request's shadow its new tokens. False if it has none, or there is no room for a shadow."""
        tokens = job.tokens[job.padding :]
        shadow = self._shadows.get(job) or self._admitted(job)
        if shadow is None or shadow.certain == len(tokens):
            return False
        shadow.job.tokens = tokens
        if shadow.certain:
            shadow.tenancy.computed = shadow.certain
            self._step.rewinds.append(Start(shadow.job, shadow.tenancy.slot, shadow.certain, shadow.snapshot))
        shadow.certain = len(tokens)
        return True

    def _admitted(self, job: Job) -> _Shadow | None:
        own = Job(
            tokens=job.tokens[job.padding :],
            max_new_tokens=job.max_new_tokens,
            sampling=replace(job.sampling, logprobs=None),
            seed=job.seed,
            end_tokens=frozenset(),
            channel=Channel(),
        )
        own.prompt_length = job.prompt_length - job.padding
        if not self._ledger.admit(own, 1, self._step):
            self._refused.add(job)
            return None
        assert own.tenancy is not None
        snapshots = self._ledger.snapshots
        self._shadows[job] = _Shadow(own, own.tenancy, snapshots.take() if snapshots.size else None)
        return self._shadows[job]

    def _catch_up(self, jobs: list[Job]) -> None:
        """In chunks, of which the last gives the first draft."""
        while jobs:
            chunks = {job: self._next_chunk(self._shadows[job]) for job in jobs}
            self._run(list(filter(None, chunks.values())))
            for job, work in chunks.items():
                if work is None:
                    self._release(job)
                    self._refused.add(job)
                elif work.request not in self._failed:
                    self._ledger.completed(replace(work, snapshot=None))
            jobs = [job for job, work in chunks.items() if work and not work.samples]

    def _next_chunk(self, shadow: _Shadow) -> Work | None:
        past = shadow.tenancy.computed
        end = min(shadow.certain, past + self._model.capacity.chunk, self._ledger.reach(shadow.tenancy))
        if end <= past:
            return None
        is_last = end == shadow.certain
        return self._work(shadow, shadow.job.tokens[past:end], is_last, shadow.snapshot if is_last else None)

    def _next_draft(self, shadow: _Shadow, number: int) -> Work | None:
        if self._ledger.reach(shadow.tenancy) < shadow.certain + number:
            return None
        return self._work(shadow, [DRAWN], True, None)

    def _work(self, shadow: _Shadow, tokens: Sequence[int], samples: bool, snapshot: int | None) -> Work:
        work = Work(shadow.job, shadow.tenancy, shadow.tenancy.computed, tokens, samples, snapshot)
        self._ledger.grow(shadow.tenancy, work.end, self._step)
        shadow.tenancy.computed = work.end
        return work

    def _run(self, all_work: list[Work]) -> None:
        model = self._model
        model.prepare(self._step)
        self._step = Step()
        for each in model.passes([each for each in all_work if each.request not in self._failed]):
            try:
                self._in_flight.append((each.work, each.launch()))
            except (FeedError, ModelError, TooLargeError):  # those requests go on without drafts
                self._failed.update(work.request for work in each.work)
            while len(self._in_flight) >= model.passes_in_flight:
                self._collect()

    def _collect(self) -> None:
        """If the draft model has no token to give, any will do."""
        all_work, draws = self._in_flight.popleft()
        for work, token in zip(all_work, draws().tokens, strict=True):
            if work.samples:
                work.request.tokens.append(max(token, 0))
