"""Speculative decoding as the stepper sees it: when to draft, for whom, and what has come of it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from time import perf_counter
from typing import Any

from runtime.errors import TooLargeError
from runtime.generation.engine.drafters import Drafter, NoDrafter, Proposal
from runtime.generation.engine.governor import WIDTHS, Governor, Record
from runtime.generation.engine.model import Job, Model, job_of
from runtime.generation.engine.request import Request, Work
from runtime.io.sizes import shown_size

# While nothing is drafted, the drafter still guesses, to show when drafting would pay again. One that is not free
# guesses a few tokens in so many.
_TRIAL_INTERVAL = 32
_TRIAL_TOKENS = 3


class Speculation:
    """It outlives requests, and keeps what it has measured.

    Attributes:
        most_requests: With more running, none is drafted for.
        not_drafted: Why that is 0, although drafts were asked for.
        drafted: The drafts that the model has scored.
        accepted: Those that became a reply's tokens.
    """

    def __init__(self, drafter: Drafter, vocabulary: int) -> None:
        self.drafter = drafter
        self.not_drafted: str | None = None
        self.most_requests = 0
        self.drafted = 0
        self.accepted = 0
        self._vocabulary = vocabulary
        self.governor = Governor()
        self._records: dict[Job, Record] = defaultdict(Record)
        self._unfinished: deque[tuple[set[Work], int, int]] = deque()  # of each step: work left, requests, drafts
        self._last_step_end = 0.0
        self._paid_for = 0  # the drafts on which the drafter has spent time for the next step, used or not

    @classmethod
    def without_drafts(cls, reason: str | None = None) -> Speculation:
        speculation = cls(NoDrafter(), 0)
        speculation.not_drafted = reason
        return speculation

    @property
    def is_wanted(self) -> bool:
        return not isinstance(self.drafter, NoDrafter)

    def budget_left(self, budget: int | None) -> int | None:
        """What the drafter leaves of a memory budget."""
        return budget and max(budget - self.drafter.size, 1)

    @contextmanager
    def sharing_memory(self) -> Iterator[None]:
        """A model that is refused in here is told where the rest of the memory has gone."""
        try:
            yield
        except TooLargeError as error:
            if not self.drafter.size:
                raise
            raise TooLargeError(f"beside the draft model's {shown_size(self.drafter.size)}, {error}") from None

    def added_to(self, report: dict[str, Any]) -> dict[str, Any]:
        """A model's report, with the drafter's part."""
        size = self.drafter.size
        if report.get("memory") and size:
            report["memory"] = report["memory"] | {"draft": size, "total": report["memory"]["total"] + size}
        return report | {
            "device_bytes": report["device_bytes"] + size,
            "drafted": self.drafted,
            "accepted": self.accepted,
            "not_drafted": self.not_drafted,
            "draft_fallback": self.drafter.fallback,
        }

    def is_due(self, running: Sequence[Request]) -> bool:
        """Whether to wait for the steps in flight, and then draft."""
        jobs = self._replying(running)
        if not jobs:
            return False
        if self.drafter.is_free:
            proposals = self._guess(dict.fromkeys(jobs, 1))
            if any(isinstance(each, Exception) for each in proposals.values()):
                return True
            return self._width(running, {job: WIDTHS[-1] for job in jobs if proposals.get(job)}) > 0
        if self._width(running, dict.fromkeys(jobs, WIDTHS[-1])):
            return True
        rested = [job for job in jobs if len(job.tokens) >= self._records[job].position + _TRIAL_INTERVAL]
        if rested and self.governor.could_pay(len(running)):
            self._guess(dict.fromkeys(rested, _TRIAL_TOKENS))
        return False

    def propose(self, running: Sequence[Request]) -> dict[Job, Proposal]:
        """No step may be in flight."""
        jobs = self._replying(running)
        width = WIDTHS[-1] if self.drafter.is_free else self._width(running, dict.fromkeys(jobs, WIDTHS[-1]))
        counts = {job: min(self.governor.useful(self._records[job], width), _tokens_left(job) - 1) for job in jobs}
        if not self.drafter.is_free:
            self._paid_for = max(counts.values(), default=0)
            return self._guess({job: count for job, count in counts.items() if count})
        proposals = self._guess({job: max(count, 1) for job, count in counts.items()})
        drafts = {job: each[: counts[job]] for job, each in proposals.items() if isinstance(each, list)}
        width = self._width(running, {job: len(each) for job, each in drafts.items()})
        return proposals | {job: each[:width] for job, each in drafts.items()}

    def _replying(self, running: Sequence[Request]) -> list[Job]:
        """The requests that can take drafts now."""
        if len(running) > self.most_requests:
            return []
        jobs = [job for job in map(job_of, running) if job.takes_drafts and _is_replying(job)]
        jobs = list(filter(self.drafter.serves, jobs))
        for job in jobs:
            self._records[job].score(job.tokens)
        return jobs

    def _width(self, running: Sequence[Request], counts: Mapping[Job, int]) -> int:
        return self.governor.width(len(running), [(self._records[job], count) for job, count in counts.items()])

    def _guess(self, counts: Mapping[Job, int]) -> dict[Job, Proposal]:
        """A draft ends before a token that the model cannot draw."""
        proposals = self.drafter.propose(counts) if counts else {}
        for job in counts:
            proposal = proposals.get(job, [])
            if isinstance(proposal, list):
                record = self._records[job]
                record.position = len(job.tokens)
                record.guess = list(takewhile(range(self._vocabulary).__contains__, proposal))
                proposals[job] = list(record.guess)
        return proposals

    def planned(self, work: Sequence[Work]) -> None:
        """A step that computes prompts too is not timed."""
        if 0 < len(work) <= self.most_requests and all(len(each.tokens) == each.drafted + 1 for each in work):
            self._unfinished.append((set(work), len(work), max(self._paid_for, *(each.drafted for each in work))))
        self._paid_for = 0

    def collected(self, work: Sequence[Work]) -> None:
        """A step's time runs from the end of the one before."""
        now = perf_counter()
        if self._unfinished and not self._unfinished[0][0].isdisjoint(work):
            left, requests, drafts = self._unfinished[0]
            left.difference_update(work)
            if left:
                return
            self._unfinished.popleft()
            self.governor.timed(requests, drafts, now - self._last_step_end)
        self._last_step_end = now

    def forget(self, job: Job) -> None:
        self._records.pop(job, None)
        self.drafter.forget(job)

    def start_over(self, model: Model) -> None:
        """Serve this model. Earlier requests and steps are forgotten, at whatever point they were left."""
        if self.is_wanted:
            self.most_requests = model.verified_requests
            self.not_drafted = model.not_drafted
        self._records.clear()
        self._unfinished.clear()
        self.drafter.forget_all()


def _is_replying(job: Job) -> bool:
    """Whether it has drawn a token, has the state of all before that, and has room for more than the next."""
    assert job.tenancy is not None
    return job.prompt_length < len(job.tokens) <= job.tenancy.computed + 1 and _tokens_left(job) > 1


def _tokens_left(job: Job) -> int:
    return job.prompt_length + job.max_new_tokens - job.length
