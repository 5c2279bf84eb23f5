"""What can be claimed of an attention's mask. Each method returns why its claim fails, or None if it is proved.

The claims are about any request `b`, head `h`, query `s` and key `t`. Queries that are padding are left out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from passes.attention.core import HIDDEN, MASKED, Axes, Guard, Term
from passes.axes import Place
from passes.proof import arithmetic_rules, reals
from passes.proof.cases import Impossible, TooManyCases
from passes.proof.elements import MAX_ACTIVATION, Element, Elements
from passes.proof.premises import Premises
from passes.proof.prover import Claim, Failure, Prover
from passes.proof.reals import Real
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Unknown
from runtime.graph.inference import Analysis

VISIBLE = MASKED / 2  # a key with at least this bias leaves hidden ones no weight
_FLOAT = ir.DataType.FLOAT


class Padding(NamedTuple):
    """An input `[batch, keys]` that marks real tokens by any number but 0, or by 1 alone, or holds only 0 and 1."""

    mask: ir.Value
    marks: Literal["nonzero", "one", "binary"]


@dataclass(frozen=True)
class MaskClaims:
    prover: Prover
    analysis: Analysis
    axes: Axes
    terms: tuple[Term, ...]
    slots: ir.Value | None  # of a static cache: where the new tokens go, `[batch or 1, sequence or 1]`
    forced_causal: bool  # whether the original op hides later keys, whatever the terms say
    masks: tuple[ir.Value, ...]  # the inputs that say which tokens are padding

    def is_plain(
        self, premises: Premises, *, causal: bool, window: int | None, padding: Padding | None
    ) -> Failure | None:
        """The bias is 0 for the keys that these arguments show, and hides all others."""

        def claim(elements: Elements) -> bool:
            query = self._real_query(elements, padding) if causal else self._query(elements)
            distance = query - self.axes.t
            shown = not causal or elements.case.is_nonnegative(distance)
            shown = shown and (window is None or elements.case.is_nonnegative(window - 1 - distance))
            shown = shown and (padding is None or self._is_real(elements, padding, self.axes.t))
            bias = self._bias(elements, self.axes.t)
            return bias.is_constant and bias.low == 0 if shown else bias.is_at_most(HIDDEN)

        return self._refute(claim, premises)

    def widest_reach(self, premises: Premises) -> int | None:
        """How many keys back a query may see, its own included, if that does not grow with the lengths."""

        def reach(elements: Elements) -> float:
            distance = self._real_query(elements) - self.axes.t
            elements.case.assume(distance)
            is_hidden = self._bias(elements, self.axes.t).is_at_most(HIDDEN)
            return 0 if is_hidden else elements.case.bounds(distance)[1] + 1

        widest: float = 0
        try:
            for _, found in self.prover.cases(reach, premises):
                widest = max(widest, found)
                if widest >= premises.max_length // 2:
                    return None
        except (TooManyCases, RecursionError, Unknown):
            return None
        return int(widest) or None

    def hides_later_keys(self, premises: Premises) -> Failure | None:
        def claim(elements: Elements) -> bool:
            elements.case.assume(self.axes.t - self._real_query(elements) - 1)
            return self._bias(elements, self.axes.t).is_at_most(HIDDEN)

        return self._refute(claim, premises)

    def shows_a_key(self, premises: Premises) -> Failure | None:
        """Each query sees its own key, or else the one before it or the first."""

        def claim(elements: Elements) -> bool:
            query = self._real_query(elements)
            candidates = (key for key in (query, query - 1, 0) if elements.case.is_nonnegative(key))
            return any(self._bias(elements, key).is_at_least(VISIBLE) for key in candidates)

        return self._refute(claim, premises, with_key=False)

    def adds_up(self, premises: Premises) -> Failure | None:
        """A key whose score the graph replaces or raises to a floor stays hidden, so a sum of terms does as well."""
        if not any(term.keep is not None or term.is_floor for term in self.terms):
            return None

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            bias = self._bias(elements, self.axes.t)
            summed = self._bias(elements, self.axes.t, as_sum=True)
            return bias.identity == summed.identity or (bias.is_at_most(HIDDEN) and summed.is_at_most(HIDDEN))

        return self._refute(claim, premises)

    def spares_visible_keys(self, premises: Premises, guard: Guard) -> Failure | None:
        """The guard sets nothing to zero that belongs to a key which is not hidden."""

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            if self._bias(elements, self.axes.t).is_at_most(HIDDEN):
                return True
            elements.hints = [self.axes.t]
            return bool(elements.read(guard.condition.value, guard.condition.at) != guard.zero_when)

        overrides = {guard.scores: _any_score} if guard.scores else {}
        return self.prover.refute(claim, premises, overrides=overrides)

    def writes_in_order(self, premises: Premises) -> Failure | None:
        """The new tokens go to consecutive slots of a static cache."""

        def claim(elements: Elements) -> bool:
            first = self._slot(elements, 0)
            if not elements.case.is_nonnegative(first):
                return False
            is_start_alone = self.slots is not None and self.analysis.shape(self.slots)[1] == 1
            return is_start_alone or elements.case.are_equal(self._slot(elements, self.axes.s), first + self.axes.s)

        return self.prover.refute(claim, premises, shown={"new token": self.axes.s})

    def _refute(self, claim: Claim, premises: Premises, *, with_key: bool = True) -> Failure | None:
        lengths = self.axes.lengths
        shown = {"new tokens": lengths.sequence, "keys": lengths.keys, "row": self.axes.b, "head": self.axes.h}
        shown["query"] = self.axes.s
        if with_key:
            shown["key"] = self.axes.t
        return self.prover.refute(claim, premises, shown=shown)

    def _slot(self, elements: Elements, token: Dim) -> Dim:
        assert self.slots is not None
        rows = self.analysis.shape(self.slots)[0]
        return elements.read(self.slots, (0 if rows == 1 else self.axes.b, token))

    def _query(self, elements: Elements) -> Dim:
        """The position of the query among the keys."""
        lengths = self.axes.lengths
        past = lengths.keys - lengths.sequence if self.slots is None else self._slot(elements, 0)
        elements.case.assume_index(past + lengths.sequence - 1, lengths.keys)
        elements.case.assume(past)
        for mask in self.masks:
            elements.case.assume(self.analysis.shape(mask)[1] - lengths.keys)
        elements.hints = [past + self.axes.s]
        return past + self.axes.s

    def _real_query(self, elements: Elements, padding: Padding | None = None) -> Dim:
        query = self._query(elements)
        for each in [padding] if padding else [Padding(mask, "nonzero") for mask in self.masks]:
            if not self._is_real(elements, each, query):
                raise Impossible
        return query

    def _is_real(self, elements: Elements, padding: Padding, token: Dim) -> bool:
        rows = self.analysis.shape(padding.mask)[0]
        mark = elements.read(padding.mask, (0 if rows == 1 else self.axes.b, token))
        dtype = elements.dtype(padding.mask)
        if padding.marks == "one":
            return arithmetic_rules.are_equal(elements.case, mark, elements.literal(1, dtype))
        return not arithmetic_rules.are_equal(elements.case, mark, elements.literal(0, dtype))

    def _bias(self, elements: Elements, key: Dim, *, as_sum: bool = False) -> Real:
        """What the graph adds to the score of `key`; or with `as_sum`, what `total_bias` does."""
        case = elements.case
        if self.forced_causal and not case.is_nonnegative(self._query(elements) - key):
            return reals.constant(-float("inf"))
        bias = reals.constant(0)
        for term in self.terms:
            element = self._element(elements, term.place, key)
            if term.keep is None:
                added = arithmetic_rules.converted(case, element, elements.dtype(term.place.value), _FLOAT)
                added = reals.apply(case, "Mul", [added, reals.constant(term.place.factor)], _FLOAT)
                if not (term.is_floor and as_sum):
                    bias = reals.apply(case, "Max" if term.is_floor else "Add", [bias, added], _FLOAT)
            elif element != term.keep:
                bias = reals.constant(term.fill if term.fill is not None and not as_sum else -3e38)
        return bias

    def _element(self, elements: Elements, place: Place, key: Dim) -> Element:
        return elements.read(place.value, place.where(self.axes.t, key).at)


def _any_score(_elements: Elements, value: ir.Value, at: Index) -> Real:
    return Real((value, at), -MAX_ACTIVATION, MAX_ACTIVATION, may_be_nan=False)
