"""Takes requests through the model: it plans a step while the device runs the last one, and hands out the tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import eq
from typing import Any

import numpy as np

from runtime.errors import FeedError, ModelError, TooLargeError
from runtime.generation.engine.failures import callback_failure, without_frames
from runtime.generation.engine.model import Drawn, Draws, Job, Model, Pass, job_of
from runtime.generation.engine.reply import Completion, FinishReason, announce
from runtime.generation.engine.request import Step, Work
from runtime.generation.engine.scheduler import Scheduler
from runtime.generation.engine.speculation import Speculation
from runtime.generation.sampling import Draw, Logprobs

_NOT_FINITE = "the model's logits are not finite; if it is in float16, export it in bfloat16 or float32"


class Stepper:
    """It has no thread and no lock: one thread at a time may call it."""

    def __init__(self, scheduler: Scheduler, speculation: Speculation) -> None:
        self.scheduler = scheduler
        self.speculation = speculation
        self._is_verifying = False  # so that the requests' lengths are not known yet
        self.steps = 0
        self._open: dict[object, Job] = {}  # by their tickets
        self._in_flight: deque[tuple[Sequence[Work], Draws]] = deque()

    def accept(self, job: Job) -> None:
        self._open[job.channel.ticket] = job
        self.scheduler.add(job)
        if not job.max_new_tokens:
            self._end(job, "length")

    def cancel(self, ticket: object) -> None:
        if ticket in self._open:
            self._end(self._open[ticket], "cancelled")

    def drain(self) -> None:
        """Wait for all passes."""
        while self._in_flight:
            self._collect()

    def end_all(self, outcome: FinishReason | Exception) -> None:
        """For good. A failure may have left the scheduler half way through a change, so that it raises."""
        self._in_flight.clear()
        for job in list(self._open.values()):
            with suppress(Exception):
                self._end(job, outcome)

    def step(self, model: Model) -> bool:
        """False if there was nothing to do."""
        is_drafting = self.speculation.most_requests > 0
        drafts = self._drafts() if is_drafting else {}
        step = self.scheduler.schedule()
        masked = [job_of(work.request) for work in step.work if work.samples and not work.request.runs_ahead]
        if grammars := [job.grammar for job in masked if job.grammar]:
            grammars[0].compute_masks(grammars)
        for job in masked:
            self._ask_for_mask(job, model.vocabulary, drafts.get(job, []))
        if is_drafting:
            self._add_drafts(step, drafts)
            self.speculation.planned(step.work)
        model.prepare(step)
        if not step.work:
            if not self._in_flight:
                return bool(self._open)
            self._collect()
        for each in model.passes(step.work):
            self._launch(each)
            while len(self._in_flight) >= model.passes_in_flight:
                self._collect()
        return True

    def _drafts(self) -> dict[Job, list[int]]:
        """Drafts follow tokens that the host has seen, so such a step is not queued ahead."""
        running = self.scheduler.running
        if not self._is_verifying and not self.speculation.is_due(running):
            return {}
        self.drain()
        drafts = {}
        for job, proposal in self.speculation.propose(running).items():
            if isinstance(proposal, Exception):
                self._end(job, proposal)
            else:
                drafts[job] = proposal
        return drafts

    def _add_drafts(self, step: Step, drafts: dict[Job, list[int]]) -> None:
        self._is_verifying = False
        for work in step.work if drafts else ():
            job = job_of(work.request)
            if drafts.get(job) and not job.ended and work.past + 1 == work.end == len(job.tokens):
                self.scheduler.add_drafts(step, work, drafts[job])
                self._is_verifying |= bool(work.drafted)

    def _ask_for_mask(self, job: Job, vocabulary: int | None, drafts: list[int]) -> None:
        """It cuts `drafts` where the grammar refuses one."""
        try:
            if job.grammar:
                job.allowed_bits = job.grammar.masks_along(drafts)
                del drafts[len(job.allowed_bits) - 1 :]
        except FeedError as error:
            without_frames(error)
            self._end(job, error)
        if job.allowed_tokens is None:
            return
        try:
            job.allowed = _checked_mask(job.allowed_tokens(job.generated), vocabulary)
        except BaseException as error:  # of the user's own function. No signal arrives on this thread
            self._end(job, callback_failure("allowed_tokens", error))

    def _launch(self, each: Pass) -> None:
        try:
            draws = each.launch()
            self.steps += 1
        except (FeedError, ModelError, TooLargeError) as error:
            without_frames(error)
            for work in each.work:
                if not work.drafted:
                    self._end(job_of(work.request), error)
            draws = partial(Drawn, [-1] * len(each.work), {})
        self._in_flight.append((each.work, draws))

    def _collect(self) -> None:
        """Wait for the oldest pass."""
        all_work, draws = self._in_flight.popleft()
        tokens, logprobs, further = draws()
        with_news = []
        for index, work in enumerate(all_work):
            job = job_of(work.request)
            token = tokens[index]
            if work.drafted:
                outcome = self._verified(work, [Draw(token, logprobs.get(index)), *further.get(index, ())])
            elif job.ended or not work.samples:
                self.scheduler.completed(work, None)
                continue
            else:
                self.scheduler.completed(work, token if token >= 0 else None)
                outcome = _hand_out(job, token, logprobs.get(index))
            if outcome:
                self._end(job, outcome)
            elif job.channel.waiters:
                with_news.append(job.channel)
        announce(with_news)
        self.speculation.collected(all_work)

    def _verified(self, work: Work, draws: list[Draw]) -> FinishReason | Exception | None:
        """Hand out the tokens, up to one that ends the request.

        If the pass has failed, a draft may be the cause, as by an overflow. The request then tries again without any.
        """
        job = job_of(work.request)
        if draws[-1].token < 0:
            job.takes_drafts = False
            draws = []
        before = len(job.channel.tokens)
        outcome = None
        for token, logprobs in () if job.ended else draws:
            if outcome := _hand_out(job, token, logprobs):
                break
        taken = job.channel.tokens[before:]
        self.speculation.drafted += work.drafted
        self.speculation.accepted += sum(map(eq, work.tokens[1:], taken))
        self.scheduler.verified(work, taken)
        return outcome

    def _end(self, job: Job, outcome: FinishReason | Exception) -> None:
        """Its memory is free before its reply hears of the end."""
        if job.ended:
            return
        del self._open[job.channel.ticket]
        try:
            self.scheduler.end(job)
            self.speculation.forget(job)
        finally:
            job.channel.close(outcome if isinstance(outcome, Exception) else _completion(job, outcome))


def _hand_out(job: Job, token: int, logprobs: Logprobs | None) -> FinishReason | Exception | None:
    """Give a token to its reply. Returns how the request ends, if it does."""
    if token < 0:
        return _why_no_token(job)
    reason: FinishReason | None = None
    try:
        if token in job.end_tokens or (job.grammar is not None and job.grammar.advance(token)):
            reason = "stop"
        elif len(job.channel.tokens) + 1 == job.max_new_tokens:
            reason = "length"
        return job.channel.add(token, logprobs, reason)
    except Exception as error:  # tokenizers raises nothing narrower, and other requests must go on
        without_frames(error)
        return error if isinstance(error, FeedError) else ModelError(f"the reply cannot be decoded: {error}")


def _checked_mask(answer: Any, vocabulary: int | None) -> np.ndarray:
    allowed = np.array(answer)  # a copy, since the user may fill the same array for the next request
    if allowed.dtype != bool or allowed.shape != (vocabulary or allowed.size,):
        wanted = f"{vocabulary} booleans" if vocabulary else "a boolean for each token"
        raise FeedError(f"it must give {wanted}, not {allowed.dtype} of shape {list(allowed.shape)}")
    if not allowed.any():
        raise FeedError("it allows no token")
    return allowed


def _why_no_token(job: Job) -> Exception:
    if not job.is_masked and -np.inf not in job.sampling.logit_bias.values():
        return ModelError(_NOT_FINITE)
    return ModelError(f"no token is both allowed and possible, or {_NOT_FINITE}")


def _completion(job: Job, reason: FinishReason) -> Completion:
    return Completion(
        tokens=list(job.channel.tokens),
        finish_reason=reason,
        cached_tokens=job.cached_tokens or 0,
        logprobs=None if job.sampling.logprobs is None else list(job.channel.logprobs),
        text="".join(job.channel.texts),
        reasoning="".join(job.channel.reasonings),
        tool_calls=job.channel.reader.tool_calls if job.channel.reader else [],
        prompt_tokens=job.prompt_length,
    )
