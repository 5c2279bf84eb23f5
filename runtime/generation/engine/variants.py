"""The plans of one kind of pass: one for each way that the graph's shape arithmetic goes, as the lengths vary."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from runtime.errors import FeedError
from runtime.generation.engine.pass_plan import PassKind, PassPlanner
from runtime.generation.engine.table import MAX_SCORED
from runtime.graph import expr
from runtime.graph.interface import PAST, SEQUENCE
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.plan import Plan

_MOST_VARIANTS = 24
_PASTS_AT_ONCE = 256  # for which a decode plan is checked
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
        self.stacking = planner.stacking(kind)
        self._planner = planner
        self._by_past: dict[int, Plan] = {}  # the decode plans that are checked so far

    def checked_plan(self, past: int, sequence: int) -> Plan:
        """The plan for a call. Raises `FeedError` if the model cannot take it."""
        if past in self._by_past:
            return self._by_past[past]
        plan = self._plan_at(past, sequence)
        plan.check_lengths({PAST: past, SEQUENCE: sequence})
        if self.kind.decode:
            calls = Lengths(past + np.arange(_PASTS_AT_ONCE), np.ones(_PASTS_AT_ONCE, np.int64))
            possible = _served(plan, calls) & ~_out_of_range(plan, calls)
            self._by_past |= dict.fromkeys(calls.past[possible].tolist(), plan)
        return plan

    def has_plan(self, past: int, sequence: int) -> bool:
        return any(plan.dims.allows({PAST: past, SEQUENCE: sequence}) for plan in self.plans)

    def foresee(self, calls: Lengths) -> list[Plan]:
        """The plans for these calls, in their order. If nearly each call needs its own, only the first are made."""
        needed: list[Plan] = []
        while len(calls.past) and len(needed) < _MOST_VARIANTS:
            plan, served = self._plan_for(calls)
            needed.append(plan)
            calls = calls.where(~served)
        return needed

    def _plan_for(self, calls: Lengths) -> tuple[Plan, np.ndarray]:
        """The plan for the first call, and which calls it serves."""
        plan = self._plan_at(int(calls.past[0]), int(calls.sequence[0]))
        return plan, _served(plan, calls)

    def _plan_at(self, past: int, sequence: int) -> Plan:
        """It is made now if there is none."""
        example = {PAST: past, SEQUENCE: sequence}
        plan = next((plan for plan in self.plans if plan.dims.allows(example)), None)
        if plan is None:
            plan = self._planner.plan(self.kind, example)
            self.plans.append(plan)
        return plan

    def complete(self, calls: Lengths) -> int | None:
        """Plan for all these calls. Returns the least total length that the model cannot take, if there is one."""
        calls = calls.where(np.argsort(calls.past + calls.sequence, kind="stable"))
        limit = None
        while len(calls.past):
            if len(self.plans) == _MOST_VARIANTS:
                raise Unsupported("its shape arithmetic differs from one length to the next")
            totals = calls.past + calls.sequence
            try:
                plan, served = self._plan_for(calls)
            except FeedError:
                if not self.plans:
                    raise
                return int(totals[0])
            too_long = totals[served & _out_of_range(plan, calls)]
            if too_long.size:
                limit = int(too_long[0])
                served |= totals >= limit
            calls = calls.where(~served)
        return limit


def _served(plan: Plan, calls: Lengths) -> np.ndarray:
    served = np.ones(len(calls.past), bool)
    for guard in plan.dims.guards:
        served &= calls.evaluate(guard) >= 0
    return served


def _out_of_range(plan: Plan, calls: Lengths) -> np.ndarray:
    """The calls in which an index that follows from the lengths alone lies outside its tensor."""
    found = np.zeros(len(calls.past), bool)
    for max_index, extent, _ in plan.length_checks:
        found |= calls.evaluate(max_index - extent) >= 0
    return found


def decode_lengths(longest: int) -> Lengths:
    return Lengths(np.arange(longest), np.ones(longest, np.int64))


def few_token_lengths(first_past: int, longest: int) -> Lengths:
    """All calls of 2 to `MAX_SCORED` tokens from that past on."""
    past, sequence = (
        grid.ravel() for grid in np.meshgrid(np.arange(first_past, longest), np.arange(2, MAX_SCORED + 1))
    )
    return Lengths(past, sequence).where(past + sequence <= longest)


def whole_chunk_lengths(ends: np.ndarray, chunk: int) -> Lengths:
    """The calls of several tokens that end at these lengths, if a prompt is cut only after whole chunks."""
    past = (ends - 1) // chunk * chunk
    return Lengths(past, ends - past).where(ends - past > 1)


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
