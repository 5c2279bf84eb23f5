"""The plans of one kind of pass: one for each way that the graph's shape arithmetic goes, as the lengths vary."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from runtime.errors import FeedError
from runtime.generation.engine.pass_plan import PassKind, PassPlanner
from runtime.graph import expr
from runtime.graph.interface import PAST, SEQUENCE
from runtime.plan.ir.scalar import Buffer, Unsupported
from runtime.plan.plan import Plan

_MOST_VARIANTS = 24
_DENSE_LENGTHS = 20  # up to which `prompt_lengths` has every pair
_DENSE_PASTS = 4096  # from which it has only the shortest and the longest call


class Lengths(NamedTuple):
    """Those of some calls."""

    past: np.ndarray
    sequence: np.ndarray

    def where(self, chosen: np.ndarray) -> Lengths:
        return Lengths(self.past[chosen], self.sequence[chosen])

    def evaluate(self, value: expr.Dim) -> np.ndarray:
        return np.broadcast_to(expr.evaluate(value, {PAST: self.past, SEQUENCE: self.sequence}), self.past.shape)


class Variants:
    def __init__(self, planner: PassPlanner, kind: PassKind) -> None:
        self.kind = kind
        self.plans: list[Plan] = []
        self._planner = planner

    def plan_for(self, calls: Lengths) -> tuple[Plan, np.ndarray]:
        """The plan for the first call, which is made now if there is none, and which calls it serves."""
        example = {PAST: int(calls.past[0]), SEQUENCE: int(calls.sequence[0])}
        plan = next((plan for plan in self.plans if plan.dims.allows(example)), None)
        if plan is None:
            plan = self._planner.plan(self.kind, example)
            self.plans.append(plan)
        served = np.ones(len(calls.past), bool)
        for guard in plan.dims.guards:
            served &= calls.evaluate(guard) >= 0
        return plan, served

    def complete(self, calls: Lengths) -> int | None:
        """Plan for all these calls. Returns the least total length that the model cannot take, if there is one."""
        calls = calls.where(np.argsort(calls.past + calls.sequence, kind="stable"))
        limit = None
        while len(calls.past):
            if len(self.plans) == _MOST_VARIANTS:
                raise Unsupported("its shape arithmetic differs from one length to the next")
            totals = calls.past + calls.sequence
            try:
                plan, served = self.plan_for(calls)
            except FeedError:
                if not self.plans:
                    raise
                return int(totals[0])
            too_long = totals[served & out_of_range(plan, calls)]
            if too_long.size:
                limit = int(too_long[0])
                served |= totals >= limit
            calls = calls.where(~served)
        return limit


def out_of_range(plan: Plan, calls: Lengths) -> np.ndarray:
    """The calls in which an index that follows from the lengths alone lies outside its tensor."""
    found = np.zeros(len(calls.past), bool)
    for check in plan.checks:
        if not isinstance(check.indices, Buffer):
            found |= calls.evaluate(check.indices - check.extent) >= 0
    return found


def decode_lengths(longest: int) -> Lengths:
    return Lengths(np.arange(longest), np.ones(longest, np.int64))


def prompt_lengths(longest: int, chunk: int, *, after_past: bool) -> Lengths:
    """Calls of several tokens: every past with a few lengths, and every length with a few pasts."""
    few_lengths = np.union1d(np.arange(2, _DENSE_LENGTHS), [chunk // 2, chunk])
    few_pasts = np.union1d(np.arange(_DENSE_LENGTHS), np.geomspace(1, longest, _DENSE_LENGTHS).astype(np.int64))
    grids = [
        np.meshgrid(few_pasts, np.arange(2, chunk + 1)),
        np.meshgrid(np.arange(min(longest, _DENSE_PASTS)), few_lengths),
        np.meshgrid(np.arange(_DENSE_PASTS, longest), [2, chunk]),
    ]
    past, sequence = (np.concatenate([grid[axis].ravel() for grid in grids]) for axis in (0, 1))
    possible = (sequence > 1) & (sequence <= chunk) & (past + sequence <= longest) & (after_past | (past == 0))
    return Lengths(past, sequence).where(possible)
