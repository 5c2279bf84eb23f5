"""Hold what a token's result depends on against the three claims."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.dims import is_resolved
from runtime.graph.expr import Dim
from runtime.ops.independence.dependence import (
    Carried,
    Claim,
    Dependence,
    Dependences,
    Number,
    Obstacle,
    Switch,
    Tokens,
    against_all,
    union,
)
from runtime.ops.independence.flow import Flow

_SLOT = expr.symbol("slot")
_SHIFT = expr.symbol("shift")


@dataclass(frozen=True)
class Judge:
    """Of the token of request `row` in `slot`, and of the `key` that it attends to, which is no later."""

    flow: Flow
    place: str  # where the result goes, for messages
    row: Dim
    slot: Dim
    key: Dim | None = None

    def objections(self, dependences: Dependences) -> Dependences:
        """The obstacles and the switches among the dependences. All others are allowed."""
        found = union(objection for each in dependences for objection in self._objections(each))
        if not self.flow.ragged:
            return found
        # A row's tokens may now begin anywhere in a call, so an obstacle to any claim counts.
        reasons = [each.reason if isinstance(each, Obstacle) else self._switch_reason(each) for each in found]
        return tuple(Obstacle(Claim.ROW_LENGTHS, reason) for reason in reasons[:1])

    def _switch_reason(self, switch: Dependence) -> str:
        assert isinstance(switch, Switch)
        return f"{self.place} depends on whether a call ends beyond {switch.length} tokens"

    def _objections(self, dependence: Dependence) -> Iterator[Dependence]:
        if isinstance(dependence, Tokens):
            yield from self._to_tokens(dependence)
        elif isinstance(dependence, Number):
            yield from self._to_number(dependence)
        elif isinstance(dependence, Carried):
            yield Obstacle(Claim.CHUNKS, f"state {dependence.state.name!r} is read outside a fused op and a cache")
        else:
            yield dependence

    def _to_tokens(self, tokens: Tokens) -> Iterator[Obstacle]:
        step = self.flow.step
        slot = tokens.slot
        if tokens.row != self.row or expr.mentions([slot or 0], self.row, step.batch):
            yield Obstacle(Claim.BATCH, f"{self.place} depends on other rows of the batch")
        if slot is None or slot in (self.slot, self.key):
            return
        if self.flow.ragged or self._depends_on_cut(slot) or not expr.nonnegative(self.slot - slot):
            yield Obstacle(Claim.CHUNKS, f"tokens are mixed outside a fused op, before {self.place}")

    def _to_number(self, number: Number) -> Iterator[Dependence]:
        value = number.value
        if not is_resolved((value,)):
            yield from against_all(f"{number.origin} works on a size that depends on data")
            return
        if expr.mentions([value], self.row, self.flow.step.batch):
            yield Obstacle(Claim.BATCH, f"{number.origin} depends on the batch axis")
        if self._depends_on_cut(value):
            yield self._switch(number) or Obstacle(Claim.CHUNKS, f"{number.origin} depends on the length of a call")
        elif self.flow.ragged and self._depends_on_slot(value):
            yield Obstacle(Claim.ROW_LENGTHS, f"{number.origin} depends on a token's slot, not on its position")

    def _switch(self, number: Number) -> Switch | None:
        total = self.flow.step.total
        for length in (total - number.value - 1, total + number.value):
            if number.sign_only and isinstance(length, int):
                return Switch(length)
        return None

    def _by_slot(self, value: Dim) -> Dim:
        """`value` in terms of the token's slot, as far as that can replace the lengths and the token's index."""
        symbol = min(expr.symbols(self.slot), default=None)
        if symbol is None:
            return value
        return expr.substitute(value, {symbol: _SLOT - self.slot + expr.of_atom(symbol)})

    def _depends_on_cut(self, value: Dim) -> bool:
        step = self.flow.step
        return expr.mentions([self._by_slot(value)], step.total, self.slot)

    def _depends_on_slot(self, value: Dim) -> bool:
        """Whether it changes when padding moves the token and its keys alike."""
        value = self._by_slot(value)
        shifts = {symbol: expr.of_atom(symbol) + _SHIFT for symbol in expr.symbols(_SLOT, self.key or 0)}
        return expr.substitute(value, shifts) != value
