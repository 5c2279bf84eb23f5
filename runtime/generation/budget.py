"""Fitting generation into what a kernel can index and into a memory budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from runtime.errors import TooLargeError
from runtime.generation.plans import StepPlans, usual_chunk
from runtime.graph.interface import Interface
from runtime.io.sizes import shown_size
from runtime.ops.routing import Target
from runtime.plan.ir.graph import Graph

_SLOW_CHUNK = 64  # below this, a leaner route costs less time than a smaller chunk


class BudgetPlanner:
    def __init__(self, graph: Graph, interface: Interface, target: Target, batch: int, min_chunk: int = 1) -> None:
        """`min_chunk` tokens of a prompt must go through the model in one call."""
        self._graph = graph
        self._interface = interface
        self._target = target
        self._batch = batch
        self._min_chunk = min_chunk

    def _plans(self, context: int, chunk: int, *, low_memory: bool = False) -> StepPlans:
        target = replace(self._target, low_memory=low_memory)
        return StepPlans(self._graph, self._interface, target, batch=self._batch, context=context, chunk=chunk)

    def _chunks(self, context: int) -> Iterator[int]:
        chunk = usual_chunk(self._interface, self._target.backend, self._batch, context)
        chunk = max(chunk, min(1 << (self._min_chunk - 1).bit_length(), context))
        while chunk > self._min_chunk:
            yield chunk
            chunk //= 2
        yield self._min_chunk

    def usual(self, context: int, plan: Callable[[StepPlans], object] = StepPlans.complete) -> StepPlans:
        """With the usual chunk, or the largest whose tensors a kernel can index. `plan` says which steps to plan."""
        for chunk in self._chunks(context):
            try:
                plan(plans := self._plans(context, chunk))
                break
            except TooLargeError:
                if chunk == self._min_chunk:
                    raise
        return plans

    def smallest(self, context: int) -> StepPlans:
        plans = self._plans(context, min(self._min_chunk, context), low_memory=True)
        plans.complete()
        return plans

    def within(self, context: int, budget: int) -> StepPlans:
        """The fastest plans that fit. Raises `TooLargeError`, saying what would fit, if none do."""
        usual = self.usual(context)
        if usual.footprint().total <= budget:
            return usual
        smallest = self.smallest(context)
        if (least := smallest.footprint()).total > budget:
            longest = longest_context(
                lambda n: self.smallest(n).footprint().total, budget, context, {context: least.total}
            )
            remedy = (
                f"a context of {longest} would fit"
                if longest
                else f"the weights alone take {shown_size(least.weights)}"
            )
            raise TooLargeError(
                f"a batch of {self._batch} at context {context} needs at least {least.total} bytes "
                f"({shown_size(least.total)}), and the memory budget is {shown_size(budget)}; {remedy}"
            )
        chunks = [chunk for chunk in self._chunks(context) if 1 < chunk <= usual.chunk]
        settings = [(chunk, False) for chunk in chunks[1:] if chunk >= _SLOW_CHUNK] + [
            (chunk, True) for chunk in chunks
        ]
        for chunk, low_memory in settings:
            plans = self._plans(context, chunk, low_memory=low_memory)
            plans.step(0, min(chunk, context - 1))  # which rules out most settings at the price of one plan
            if plans.footprint().total <= budget:
                plans.complete()
                if plans.footprint().total <= budget:
                    return plans
        return smallest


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
