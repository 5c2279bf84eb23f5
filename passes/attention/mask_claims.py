"""What can be claimed of an attention's mask. Each method returns why its claim fails, or None if it is proved.

The claims are about any request `b`, head `h`, query `s` and key `t`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import onnx_ir as ir

from passes.attention.core import HIDDEN, Axes, Guard, Term
from passes.proof import arithmetic_rules, reals
from passes.proof.cases import Impossible, TooManyCases
from passes.proof.elements import MAX_ACTIVATION, Elements, Rule
from passes.proof.premises import Premises
from passes.proof.prover import Claim, Failure, Prover
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.graph.assumptions import Sizes
from runtime.graph.expr import Call, Dim
from runtime.graph.facts import Index, Unknown
from runtime.graph.inference import Analysis
from runtime.graph.walk import cone

_FLOAT = ir.DataType.FLOAT


class Padding(NamedTuple):
    """An input `[batch or 1, keys]` that marks real tokens by any number but 0, or by 1 alone, or holds only 0 and 1.

    If it may be shorter than the keys, `beyond` says whether those past its end are real.
    """

    mask: ir.Value
    marks: Literal["nonzero", "one", "binary"] = "nonzero"
    beyond: bool | None = None

    def canonical(self) -> Padding:
        """Equal for those that mark the same tokens."""
        return self._replace(marks="nonzero") if self.marks == "binary" else self


class Form(NamedTuple):
    """A mask that the fused op applies without a bias for each query."""

    causal: bool
    window: int | None = None
    padding: Padding | None = None


@dataclass(frozen=True)
class MaskClaims:
    prover: Prover
    analysis: Analysis
    axes: Axes
    terms: tuple[Term, ...]
    slots: ir.Value | None  # of a static cache: where the new tokens go, `[batch or 1, sequence or 1]`
    forced_causal: bool  # whether the original op hides later keys, whatever the terms say
    premises: Premises = field(default_factory=Premises)
    hidden: float = HIDDEN  # a key with at most this bias has no weight beside one with at least half of it
    left_out: tuple[Padding, ...] = ()  # nothing is claimed of the queries that one of these marks as padding
    overrides: Mapping[ir.Value, Rule] = field(default_factory=dict)
    exact: bool = False  # whether no query may be left out
    explain: bool = False  # whether a failure is worth the search for a counterexample

    def is_plain(self, form: Form) -> Failure | None:
        """The bias is 0 for the keys that `form` shows, and hides all others."""
        padding = form.padding

        def claim(elements: Elements) -> bool:
            query = self._query(elements)
            if padding and form.causal and not self._is_real(elements, padding, query):
                return True
            distance = query - self.axes.t
            shown = not form.causal or elements.case.is_nonnegative(distance)
            shown = shown and (form.window is None or elements.case.is_nonnegative(form.window - 1 - distance))
            shown = shown and (padding is None or self._is_real(elements, padding, self.axes.t))
            bias = self._bias(elements, self.axes.t)
            return bias.is_constant and bias.low == 0 if shown else bias.is_at_most(self.hidden)

        return self._refute(claim)

    def widest_reach(self) -> int | None:
        """How many keys back a query may see, its own included, if that does not grow with the lengths."""

        def reach(elements: Elements) -> float:
            distance = self._query(elements) - self.axes.t
            elements.case.assume(distance)
            if self._bias(elements, self.axes.t).is_at_most(self.hidden):
                return 0
            elements.settle()
            return elements.case.bounds(distance)[1] + 1

        widest: float = 0
        try:
            for _, found in self.prover.cases(reach, self.premises):
                widest = max(widest, found)
                if widest >= self.premises.max_length // 2:
                    return None
        except (TooManyCases, RecursionError, Unknown):
            return None
        return int(widest) or None

    def is_as_large(self, mask: ir.Value, axis: int) -> Failure | None:
        """Whenever the original runs, `mask` has a row for each request (axis 0) or a column for each key (axis 1)."""
        needed = (self.axes.lengths.batch, self.axes.lengths.keys)[axis]
        spare = self.analysis.shape(mask)[axis] - needed
        if spare == 0:
            return None
        nodes, _ = cone([term.place.value for term in self.terms])
        lookups = [node.outputs[0] for node in nodes if node.op_type.startswith("Gather")]

        def claim(elements: Elements) -> bool:
            self._assume_relations(elements)
            for lookup in lookups:  # reading its last element leaves out the sizes at which an index is out of range
                last = tuple(extent - 1 for extent in elements.shape(lookup))
                if all(map(elements.case.is_nonnegative, last)):
                    elements.read(lookup, last)
            return elements.case.is_nonnegative(spare)

        return self._refute(claim)

    def hides_padding(self, padding: Padding) -> Failure | None:
        """No real query sees a key that is padding."""

        def claim(elements: Elements) -> bool:
            if not self._is_real(elements, padding, self._query(elements)):
                return True
            return self._is_real(elements, padding, self.axes.t) or self._bias(elements, self.axes.t).is_at_most(
                self.hidden
            )

        return self._refute(claim)

    def hides_later_keys(self) -> Failure | None:
        def claim(elements: Elements) -> bool:
            elements.case.assume(self.axes.t - self._query(elements) - 1)
            return self._bias(elements, self.axes.t).is_at_most(self.hidden)

        return self._refute(claim)

    def shows_a_key(self) -> Failure | None:
        """Each query sees its own key, or else the one before it or the first."""

        def claim(elements: Elements) -> bool:
            query = self._query(elements)
            candidates = (key for key in (query, query - 1, 0) if elements.case.is_nonnegative(key))
            return any(self._bias(elements, key).is_at_least(self.hidden / 2) for key in candidates)

        return self._refute(claim, with_key=False)

    def shows_real_keys(self, padding: Padding) -> Failure | None:
        """A query that is padding sees every real key, so it sees one unless its request is all padding.

        Where queries have no place among the keys, this is claimed of each.
        """

        def claim(elements: Elements) -> bool:
            query = self._query(elements)
            if self.axes.lengths.are_aligned and self._is_real(elements, padding, query):
                return True
            is_real = self._is_real(elements, padding, self.axes.t)
            return not is_real or self._bias(elements, self.axes.t).is_at_least(self.hidden / 2)

        return self._refute(claim)

    def adds_up(self) -> Failure | None:
        """A key whose score the graph replaces or raises to a floor stays hidden, so a sum of terms does as well."""
        if not any(term.keep is not None or term.is_floor for term in self.terms):
            return None

        def claim(elements: Elements) -> bool:
            self._query(elements)
            bias = self._bias(elements, self.axes.t)
            summed = self._bias(elements, self.axes.t, as_sum=True)
            return bias.identity == summed.identity or (bias.is_at_most(self.hidden) and summed.is_at_most(self.hidden))

        return self._refute(claim)

    def survives_cast(self, dtype: ir.DataType) -> Failure | None:
        """The bias of each key that is not hidden is a number that `dtype` holds exactly."""

        def claim(elements: Elements) -> bool:
            self._query(elements)
            bias = self._bias(elements, self.axes.t, as_sum=True)
            return (
                bias.is_at_most(self.hidden) or reals.cast(elements.case, bias, _FLOAT, dtype).identity == bias.identity
            )

        return self._refute(claim)

    def spares_visible_keys(self, guard: Guard) -> Failure | None:
        """The guard sets nothing to zero that belongs to a key which is not hidden."""

        def claim(elements: Elements) -> bool:
            self._query(elements)
            if self._bias(elements, self.axes.t).is_at_most(self.hidden):
                return True
            elements.hints = [*elements.hints, self.axes.t]
            return bool(elements.read(guard.condition.value, guard.condition.at) != guard.zero_when)

        known = ((guard.scores, any_score), (guard.probabilities, _any_probability))
        overrides = {value: rule for value, rule in known if value is not None}
        return self.prover.refute(claim, self.premises, overrides=overrides, explain=self.explain)

    def writes_in_order(self) -> Failure | None:
        """The new tokens go to consecutive slots of a static cache."""

        def claim(elements: Elements) -> bool:
            first = self._slot(elements, 0)
            if not elements.case.is_nonnegative(first):
                return False
            is_start_alone = self.slots is not None and self.analysis.shape(self.slots)[1] == 1
            return is_start_alone or elements.case.are_equal(self._slot(elements, self.axes.s), first + self.axes.s)

        return self.prover.refute(claim, self.premises, shown={"new token": self.axes.s}, explain=self.explain)

    def _refute(self, claim: Claim, *, with_key: bool = True) -> Failure | None:
        lengths = self.axes.lengths
        shown = {"new tokens": lengths.sequence, "keys": lengths.keys, "row": self.axes.b, "head": self.axes.h}
        shown["query"] = self.axes.s
        if with_key:
            shown["key"] = self.axes.t
        return self.prover.refute(claim, self.premises, shown=shown, overrides=self.overrides, explain=self.explain)

    @cached_property
    def _sizes(self) -> Sizes:
        return Sizes(self.analysis)

    def _assume_relations(self, elements: Elements) -> None:
        """The premises' bounds. And where inference found that a slice is not cut short, its tensor is that long."""
        dims = self.analysis.dims
        for bound in self.premises.bounds:
            elements.case.assume(self._sizes.dim(bound.size) - self._sizes.dim(bound.other))
        for atom, side in dims.relations.items():
            if isinstance(atom, Call) and atom.function != "floordiv":
                for other in (each for each in atom.args if each != side):
                    excess = dims.resolve(other - side)
                    if not any(isinstance(each, Call) for each in expr.atoms(excess)):  # which would split the case
                        elements.case.assume(excess if atom.function == "min" else -excess)

    def _slot(self, elements: Elements, token: Dim) -> Dim:
        assert self.slots is not None
        rows = self.analysis.shape(self.slots)[0]
        return elements.read(self.slots, (0 if rows == 1 else self.axes.b, token))

    def _query(self, elements: Elements) -> Dim:
        """The position of the query among the keys. This leaves out padding, and writes past the cache's end."""
        lengths = self.axes.lengths
        self._assume_relations(elements)
        if not lengths.are_aligned:
            return 0
        past = lengths.keys - lengths.sequence if self.slots is None else self._slot(elements, 0)
        elements.case.assume_index(past + lengths.sequence - 1, lengths.keys)
        elements.case.assume(past)
        query = past + self.axes.s
        elements.hints = [query]
        if not all(self._is_real(elements, padding, query) for padding in self.left_out):
            raise Impossible
        return query

    def _is_real(self, elements: Elements, padding: Padding, token: Dim) -> bool:
        columns = self.analysis.shape(padding.mask)[1]
        if padding.beyond is None:
            elements.case.assume(columns - self.axes.lengths.keys)
        elif elements.case.is_nonnegative(token - columns):
            return padding.beyond
        return is_marked_real(elements, padding, self.axes.b, token)

    def _bias(self, elements: Elements, key: Dim, *, as_sum: bool = False) -> Real:
        if self.forced_causal and not elements.case.is_nonnegative(self._query(elements) - key):
            return reals.constant(-float("inf"))
        terms = [replace(term, place=term.place.where(self.axes.t, key)) for term in self.terms]
        return bias_of(elements, terms, as_sum=as_sum)


def is_marked_real(elements: Elements, padding: Padding, row: Dim, column: Dim) -> bool:
    rows = elements.shape(padding.mask)[0]
    mark = elements.read(padding.mask, (0 if rows == 1 else row, column))
    dtype = elements.dtype(padding.mask)
    if padding.marks == "one":
        return arithmetic_rules.are_equal(elements.case, mark, elements.literal(1, dtype))
    return not arithmetic_rules.are_equal(elements.case, mark, elements.literal(0, dtype))


def bias_of(elements: Elements, terms: Sequence[Term], *, as_sum: bool = False) -> Real:
    """What the terms add to a score; or with `as_sum`, what `total_bias` does."""
    case = elements.case
    bias = reals.constant(0)
    for term in terms:
        element = elements.read(term.place.value, term.place.at)
        if term.keep is None:
            added = arithmetic_rules.converted(case, element, elements.dtype(term.place.value), _FLOAT)
            added = reals.apply(case, "Mul", [added, reals.constant(term.place.factor)], _FLOAT)
            if not (term.is_floor and as_sum):
                bias = reals.apply(case, "Max" if term.is_floor else "Add", [bias, added], _FLOAT)
        elif element != term.keep:
            bias = reals.constant(term.fill if term.fill is not None and not as_sum else float(_FLOAT.min))
    return bias


def any_score(_elements: Elements, value: ir.Value, at: Index) -> Real:
    return Real((value, at), -MAX_ACTIVATION, MAX_ACTIVATION, may_be_nan=False)


def _any_probability(_elements: Elements, value: ir.Value, at: Index) -> Real:
    """In a row that shows a key."""
    return Real((value, at), 0, 1, may_be_nan=False)
