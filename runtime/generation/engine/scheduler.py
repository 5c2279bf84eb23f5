"""Decides which tokens of which requests each step computes. It is plain Python, with no device in it.

A request has tokens, and state for some of them. Each step spends a budget of tokens on that gap: on the running
requests from the oldest on, then on the waiting ones. Steps run in order, but a step may be planned before the one
before it has completed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from runtime.errors import TooLargeError
from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.ledger import Ledger
from runtime.generation.engine.request import DRAWN, Request, Step, Work
from runtime.graph.interface import Independence


class Scheduler:
    def __init__(self, capacity: Capacity, independence: Independence, *, prompts_first: bool = False) -> None:
        """With `prompts_first`, replies wait while a prompt can be computed. Then they share the fewest steps."""
        self.ledger = Ledger(capacity, independence)
        self.running: list[Request] = []  # the oldest first
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that any request can leave at once
        self.preemptions = 0
        self._capacity = capacity
        self._independence = independence
        self._prompts_first = prompts_first
        self._freed_slots: list[int] = []

    def check_room(self, prompt_length: int, max_new_tokens: int) -> None:
        """Raises `TooLargeError` for a request that would not fit even alone. Any thread may call it."""
        if not max_new_tokens:
            return
        capacity = self._capacity
        computed = prompt_length + max_new_tokens - 1  # the last token is never fed
        first_call = self._first_call(prompt_length, computed)
        if first_call > capacity.chunk:
            raise TooLargeError(
                f"this model must take {first_call} tokens in one call, and there is memory for {capacity.chunk}; "
                "use a shorter prompt"
            )
        for group in capacity.groups:
            needed = capacity.pages_needed(group, computed, first_call)
            if needed > group.pages:
                raise TooLargeError(
                    f"{prompt_length} prompt tokens and {max_new_tokens} new ones need a cache of "
                    f"{needed * capacity.page_tokens} tokens, and it has {group.pages * capacity.page_tokens}; "
                    "raise cache_tokens or memory_budget, or ask for fewer"
                )

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def end(self, request: Request) -> None:
        """It has finished, failed or been cancelled. Work that is queued for it must still be reported as completed."""
        request.ended = True
        if request.tenancy is None:
            del self.waiting[request]
        else:
            self._evict(request)

    def completed(self, work: Work, token: int | None) -> None:
        """Report each work, in order. `token` is the one that it drew, unless the request has ended."""
        request = work.request
        request.queued -= 1
        request.unseen -= work.samples
        if token is not None:
            request.tokens.append(token)
        self.ledger.completed(work)

    def add_drafts(self, step: Step, work: Work, drafts: Sequence[int]) -> None:
        """Add as many as there is room for to a reply's next token. No step may be planned before it has completed."""
        request = work.request
        ends = [request.prompt_length + request.max_new_tokens - 1, self.ledger.draft_reach(work.tenancy)]
        ends += [switch for switch in self._independence.switches if switch > work.past]
        work.drafted = min(len(drafts), min(ends) - work.end)
        if work.drafted:
            work.tokens = [*work.tokens, *drafts[: work.drafted]]
            self.ledger.grow(work.tenancy, work.end, step)
            work.snapshot = self.ledger.take_snapshot(work.tenancy, work.end)

    def verified(self, work: Work, tokens: Sequence[int]) -> None:
        """As `completed`, for work with drafts. It counts only as far as the request has taken `tokens` from it.

        If that goes on without any, its state is not to be trusted, and is computed again.
        """
        if len(tokens) < len(work.tokens):
            work.tokens = work.tokens[: max(len(tokens), 1)]
            if work.snapshot is not None:
                self.ledger.snapshots.release(work.snapshot)
                work.snapshot = None
        if not tokens and not work.request.ended:
            self._send_back(work.request)
        work.tenancy.computed = work.end
        work.request.tokens.extend(tokens)
        self.completed(work, None)

    def schedule(self) -> Step:
        step = Step()
        self._restart_past_switches()
        budget = self._capacity.token_budget
        has_room = True
        holds_replies = self._prompts_first and self._has_prompts()
        position = 0
        while position < len(self.running):
            request = self.running[position]
            position += 1
            if holds_replies and not _is_in_prompt(request):
                continue
            if self._decode_within_page(request, step):
                budget -= 1
                continue
            if not self._is_ready(request):
                continue
            reserved = len(self.running) - position  # a token for each later request
            if not self._make_room(request):
                has_room = False
            if request.tenancy is not None:
                budget -= self._advance(request, max(budget - reserved, 1), step)
        while has_room and self.waiting and self._admit(next(iter(self.waiting)), budget, step):
            request, _ = self.waiting.popitem(last=False)
            self.running.append(request)
            budget -= self._advance(request, budget, step)
        step.freed_slots = self._freed_slots
        self._freed_slots = []
        return step

    def _has_prompts(self) -> bool:
        return bool(self.waiting and self.ledger.free_slots) or any(map(_is_in_prompt, self.running))

    def _decode_within_page(self, request: Request, step: Step) -> bool:
        """The usual case, made quick: one token to compute, which neither starts nor fills a page. False if not so."""
        tenancy = request.tenancy
        assert tenancy is not None
        past = tenancy.computed
        unseen = request.unseen
        length = len(request.tokens) + unseen
        if length != past + 1 or length % self._capacity.page_tokens < 2 or past in self._independence.switches:
            return False
        if length - request.prompt_length == request.max_new_tokens or (unseen and not request.runs_ahead):
            return False
        step.work.append(Work(request, tenancy, past, [DRAWN if unseen else request.tokens[past]], True, None))
        tenancy.computed = length
        request.queued += 1
        request.unseen += 1
        return True

    def _is_ready(self, request: Request) -> bool:
        assert request.tenancy is not None
        has_enough = request.length - request.prompt_length == request.max_new_tokens
        must_wait = request.unseen and (not request.runs_ahead or self._is_at_switch(request))
        return not has_enough and not must_wait

    def _is_at_switch(self, request: Request) -> bool:
        """Whether its next token is the first beyond a switch, and its state is from before that."""
        assert request.tenancy is not None
        computed = request.tenancy.computed
        return computed in self._independence.switches and computed + 1 == request.length > request.prompt_length

    def _restart_past_switches(self) -> None:
        """All state of such a request is out of date, so its tokens so far become a prompt."""
        if not self._independence.switches:
            return
        for request in reversed([each for each in self.running if self._is_at_switch(each) and not each.unseen]):
            self._send_back(request)

    def _first_call(self, prompt_length: int, length: int) -> int:
        """The length that the first call of a request with `length` tokens must reach."""
        if not self._independence.chunks.holds:
            return prompt_length
        return self._independence.shortest_first_call(length)

    def _least_end(self, request: Request) -> int:
        assert request.tenancy is not None
        computed = request.tenancy.computed
        return max(computed + 1, self._first_call(request.prompt_length, request.length))

    def _make_room(self, request: Request) -> bool:
        """Preempt the newest requests, perhaps this one too, until it can go on. False if pages were short."""
        assert request.tenancy is not None
        least_end = self._least_end(request)
        if self.ledger.reach(request.tenancy) >= least_end:
            return True
        if request.queued:  # once that work has completed, it may have ended, or have pages to give back
            return False
        while request.tenancy is not None and self.ledger.reach(request.tenancy) < least_end:
            self._send_back(self.running[-1])
            self.preemptions += 1
        return False

    def _admit(self, request: Request, budget: int, step: Step) -> bool:
        first_call = self._first_call(request.prompt_length, request.length)
        has_budget = budget >= min(first_call, self._capacity.token_budget - self._capacity.slots)
        if request.queued or not has_budget or not self.ledger.admit(request, first_call, step):
            return False
        assert request.tenancy is not None
        if request.cached_tokens is None:
            request.cached_tokens = request.tenancy.computed
        return True

    def _advance(self, request: Request, budget: int, step: Step) -> int:
        """Add the request's work to the step, if it has the pages. Returns the number of tokens."""
        tenancy = request.tenancy
        assert tenancy is not None
        past = tenancy.computed
        end = least_end = self._least_end(request)
        reach = self.ledger.reach(tenancy)
        if reach < least_end:
            return 0
        if self._independence.chunks.holds and request.length > least_end:
            marks = [mark for mark in tenancy.marks if mark >= least_end]
            end = max(min(request.length, past + min(budget, self._capacity.chunk), reach, *marks), least_end)
        self.ledger.grow(tenancy, end, step)
        tokens = [DRAWN] if request.unseen else request.tokens[past:end]
        samples = end == request.length
        step.work.append(Work(request, tenancy, past, tokens, samples, self.ledger.take_snapshot(tenancy, end)))
        tenancy.computed = end
        request.queued += 1
        request.unseen += samples
        return end - past

    def _send_back(self, request: Request) -> None:
        """To the front of the queue."""
        self._evict(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _evict(self, request: Request) -> None:
        assert request.tenancy is not None
        self._freed_slots.append(request.tenancy.slot)
        self.ledger.release(request)
        self.running.remove(request)


def _is_in_prompt(request: Request) -> bool:
    """Or in tokens that it has to compute again."""
    assert request.tenancy is not None
    return request.tenancy.computed < max(request.prompt_length, len(request.tokens) - 1)
