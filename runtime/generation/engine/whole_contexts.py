"""The blueprint of a `Generator`: a slot with a whole context for each request, and plans that fit a memory budget.

It has one kind of decode pass and one of prefill. Each gets its plans when they are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from runtime.errors import TooLargeError
from runtime.generation.engine.blueprint import SLOW_CHUNK, Blueprint, device_vocabulary
from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.layout import whole_context_layout
from runtime.generation.engine.limits import VERIFIED_REQUESTS, calls_of, usual_chunk
from runtime.generation.engine.memory import StateMemory
from runtime.generation.engine.pass_plan import PassKind, PassPlanner
from runtime.generation.engine.table import MAX_REQUESTS
from runtime.generation.engine.variants import (
    Lengths,
    Variants,
    decode_lengths,
    few_token_lengths,
    prompt_lengths,
    whole_chunk_lengths,
)
from runtime.graph.interface import Interface
from runtime.io.sizes import shown_size
from runtime.ops.routing import Target
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.plan import Plan


def plan_batch(blueprint: Blueprint, lengths: Collection[int], new_tokens: int) -> list[Plan]:
    """The plans that prompts of these lengths need. Both kinds of pass get one, since memory is set aside for both."""
    chunk = blueprint.capacity.chunk
    ends = sorted({*range(chunk, max(lengths), chunk), *lengths})
    lone_tokens = [end - 1 for end in ends if (end - 1) % chunk == 0 and end <= min(lengths)]  # of the prompts
    pasts = np.array([*lone_tokens, *range(min(lengths), max(lengths) + new_tokens - 1)], np.int64)
    (decode,) = blueprint.decode
    prefill = blueprint.prefill
    needed = prefill.foresee(whole_chunk_lengths(np.array(ends), chunk)) if prefill else []
    needed += decode.foresee(Lengths(pasts, np.ones_like(pasts)))
    if prefill and not prefill.plans:
        prefill.foresee(_first_chunk(blueprint))
    if not decode.plans:
        decode.foresee(Lengths(np.array([min(*lengths, blueprint.context - 1)]), np.array([1])))
    return needed + [plan for variants in blueprint.verify for plan in variants.plans]


def _first_chunk(blueprint: Blueprint) -> Lengths:
    return Lengths(np.array([0]), np.array([min(blueprint.capacity.chunk, blueprint.context - 1)]))


class ContextSizer:
    """Planning raises `Unsupported` if the model cannot stay on the device."""

    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        target: Target,
        batch: int,
        min_chunk: int = 1,
        *,
        verifies: bool = False,
    ) -> None:
        """`min_chunk` tokens of a prompt must go through the model in one call."""
        self._graph = graph
        self._interface = interface
        self._target = target
        self._vocabulary = device_vocabulary(graph, interface)
        self._batch = batch
        self._min_chunk = min_chunk
        self._not_batched: str | None = None
        self._verified = VERIFIED_REQUESTS[target.backend][-1] if verifies else 0

    def _memory(self, context: int) -> StateMemory:
        layout = whole_context_layout(self._graph, self._interface, context)
        return StateMemory(layout, self._target, self._vocabulary, self._verified)

    def _slots(self, context: int) -> int:
        """The rest of the batch waits for them."""
        return 1 if self._not_batched else min(self._batch, MAX_REQUESTS, self._memory(context).most_slots())

    def _without_plans(self, context: int, chunk: int, *, low_memory: bool = False) -> Blueprint:
        memory = self._memory(context)
        slots = self._slots(context)
        planner = PassPlanner(
            graph=self._graph, interface=self._interface, memory=memory, request_pages=(1,), has_one_slot=slots == 1
        )
        decode = PassKind(decode=True, requests=slots, tokens=1, low_memory=low_memory)
        prefill = replace(decode, decode=False, requests=min(slots, chunk // 2), tokens=chunk)
        blueprint = Blueprint(
            capacity=Capacity.of_whole_contexts(context=context, slots=slots, chunk=chunk),
            memory=memory,
            context=context,
            decode=(Variants(planner, decode),),
            prefill=Variants(planner, prefill) if min(chunk, context - 1) > 1 else None,
            not_batched=self._not_batched,
            narrows_replays=False,
        )
        return self._with_verifying(blueprint, planner, low_memory=low_memory) if self._verified else blueprint

    def _with_verifying(self, blueprint: Blueprint, planner: PassPlanner, *, low_memory: bool) -> Blueprint:
        """These passes are planned at once, as a model that cannot verify must still generate."""
        kind = PassKind.of_few_tokens(min(blueprint.capacity.slots, self._verified), verifies=True)
        verify = Variants(planner, replace(kind, low_memory=low_memory))
        try:
            verify.complete(few_token_lengths(1, blueprint.context - 1))
        except (Unsupported, TooLargeError) as reason:
            return replace(blueprint, not_drafted=str(reason))
        return replace(blueprint, verify=(verify,))

    def _complete(self, blueprint: Blueprint) -> Blueprint:
        """Plan every pass that any request can need."""
        longest = max(blueprint.context - 1, 1)  # the last token is never fed
        chunk = blueprint.capacity.chunk
        can_cut = calls_of(self._interface).chunks.holds
        if blueprint.prefill and blueprint.capacity.slots == 1 and can_cut:
            blueprint.prefill.complete(whole_chunk_lengths(np.arange(1, longest + 1), chunk))
        elif blueprint.prefill:
            blueprint.prefill.complete(prompt_lengths(longest, min(chunk, longest), after_past=can_cut))
        blueprint.decode[0].complete(decode_lengths(longest))
        return blueprint

    def _chunks(self, context: int) -> Iterator[int]:
        chunk = usual_chunk(self._interface, self._target.backend, context * self._slots(context))
        chunk = max(chunk, min(1 << (self._min_chunk - 1).bit_length(), context))
        while chunk > self._min_chunk:
            yield chunk
            chunk //= 2
        yield self._min_chunk

    def usual(self, context: int, plan: Callable[[Blueprint], object] | None = None) -> Blueprint:
        """With the usual chunk, or the largest whose tensors a kernel can index. `plan` plans less than all passes."""
        for chunk in self._chunks(context):
            blueprint = self._without_plans(context, chunk)
            try:
                (plan or self._complete)(blueprint)
                break
            except TooLargeError:
                if chunk == self._min_chunk:
                    raise
            except Unsupported as reason:
                if blueprint.capacity.slots == 1:
                    raise
                self._not_batched = str(reason)
                return self.usual(context, plan)
        return blueprint

    def _smallest(self, context: int) -> Blueprint:
        return self._complete(self._without_plans(context, min(self._min_chunk, context), low_memory=True))

    def within(self, context: int, budget: int) -> Blueprint:
        """The fastest that fits. Raises `TooLargeError`, saying what would fit, if none does."""
        usual = self.usual(context)
        if usual.footprint().total <= budget:
            return usual
        smallest = self._smallest(context)
        if smallest.footprint().total > budget:
            raise self._refusal(smallest, budget)
        chunks = [chunk for chunk in self._chunks(context) if 1 < chunk <= usual.capacity.chunk]
        settings = [(chunk, False) for chunk in chunks[1:] if chunk >= SLOW_CHUNK]
        for chunk, low_memory in settings + [(chunk, True) for chunk in chunks]:
            blueprint = self._without_plans(context, chunk, low_memory=low_memory)
            if blueprint.prefill is None:
                break
            blueprint.prefill.foresee(_first_chunk(blueprint))  # which rules out most settings at the price of one plan
            if blueprint.footprint().total <= budget and self._complete(blueprint).footprint().total <= budget:
                return blueprint
        return smallest

    def _refusal(self, smallest: Blueprint, budget: int) -> TooLargeError:
        least = smallest.footprint()
        context = smallest.context
        known = {context: least.total}
        longest = longest_context(lambda length: self._smallest(length).footprint().total, budget, context, known)
        remedy = f"the weights alone take {shown_size(least.weights)}"
        if longest:
            remedy = f"a context of {longest} would fit"
        return TooLargeError(
            f"a batch of {self._batch} at context {context} needs at least {least.total} bytes "
            f"({shown_size(least.total)}), and the memory budget is {shown_size(budget)}; {remedy}"
        )


def longest_context(total: Callable[[int], int], budget: int, limit: int, known: dict[int, int]) -> int:
    """A context up to `limit` that fits while the next does not, or 0. `known` has at least one context's total.

    Memory is nearly linear in the context, so interpolation needs few of the costly totals.
    """
    known = dict(known)
    low = 1
    high = limit + 1
    turn = 0
    while True:
        low = max([low, *(n for n, size in known.items() if size <= budget and n < high)])
        high = min([high, *(n for n, size in known.items() if size > budget and n > low)])
        if high - low < 2:
            return low if low > 1 else 0
        nearest = sorted(known, key=lambda n: abs(known[n] - budget))[:2]
        a, b = (low, high) if low in known and high in known and turn % 2 else (nearest[0], nearest[-1])
        slope = (known[b] - known[a]) / (b - a) if a != b else 0
        turn += 1
        guess = a + int((budget - known[a]) // slope) if slope > 0 and turn % 5 else min((low + high) // 2, 4 * low)
        guess = min(max(guess, low + 1), high - 1)
        try:
            known[guess] = total(guess)
        except TooLargeError:
            high = guess
