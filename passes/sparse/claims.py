"""What can be claimed of a mask that selects keys. Each method returns why its claim fails, or None if it is proved.

The claims are about any request `b`, head `h`, query `s` and column `t` of the scores. Padding queries are left out,
unless the selection is `exact`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise

import onnx_ir as ir

from passes.attention.core import HIDDEN, Core, Guard, Term
from passes.attention.mask_claims import bias_of
from passes.attention.spans import Span
from passes.axes import extent
from passes.probing import Lengths
from passes.proof import arithmetic_rules, pick_rules
from passes.proof.cases import Impossible, TooManyCases
from passes.proof.count_rules import WITNESS_COST, read_step
from passes.proof.elements import Element, Elements, Rule
from passes.proof.premises import MAX_LENGTH, Premises
from passes.proof.prover import Claim, Failure, Prover
from passes.proof.reals import Real
from passes.proof.reduction_rules import source_index
from passes.sparse.selection import INT32, Marks
from passes.sparse.witnesses import Witnesses, indices_read
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Unknown

_MAX_REACH = 1 << 14  # a wider window is not worth listing for each query
_MAX_CASES = 1200  # of one claim. They are dearer than those of a plain mask, and the exports need under 60
_LAST_RESORT = 9  # the cost of a fact that is assumed after all others


@dataclass(frozen=True)
class Selection:
    """An attention, and how its keys are chosen. `lengths.keys` counts the rows of the main cache, the last span."""

    core: Core
    lengths: Lengths
    spans: tuple[Span, ...]
    marks: tuple[tuple[Marks, ...], ...] | None = None  # for each span; None if the picks cannot be told apart
    on: ir.Value | None = None  # the bias as a picked key meets it, if one tensor marks the picks
    rows: ir.Value | None = None  # `[batch, sequence, columns]`: where keys are gathered from, if they are
    slots: ir.Value | None = None  # of a static cache: where the new tokens go, `[batch or 1, sequence or 1]`
    knows_padding: bool = True  # whether a query's column of the padding mask is known
    exact: bool = False  # whether the claims hold for the queries that are padding too
    groups: int = 1  # of consecutive heads that select alike. `rows` then has each request once for each group

    @property
    def members(self) -> int:
        """The heads in a group."""
        return self.core.axes.heads // self.groups

    @property
    def group(self) -> Dim:
        """That of head `h`."""
        return self.core.axes.h // self.members

    @property
    def all_marks(self) -> list[Marks]:
        return [each for own in self.marks or () for each in own]


@dataclass(frozen=True)
class SelectionClaims:
    prover: Prover
    selection: Selection
    masks: tuple[ir.Value, ...]  # the inputs that say which tokens are padding, among the new ones or all keys
    premises: Premises
    overrides: Mapping[ir.Value, Rule]
    equal_lengths: tuple[Dim, ...] = ()  # a further premise: these are all the same
    explain: bool = False  # whether a failure is worth a counterexample

    def overriding(self, more: Mapping[ir.Value, Rule]) -> SelectionClaims:
        return replace(self, overrides={**self.overrides, **more})

    def shows_or_hides(self) -> Failure | None:
        """The bias is 0 or hides the key, and the sum of terms that the lists are made from says the same."""
        key = self.selection.core.axes.t

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            biases = [self._bias(elements, key, as_sum=as_sum) for as_sum in (False, True)]
            return all(map(_shows, biases)) or all(bias.is_at_most(HIDDEN) for bias in biases)

        return self._refute(claim, key)

    def heads_agree(self) -> Failure | None:
        """Each head sees the keys that the first of its group sees."""
        core = self.selection.core
        members = self.selection.members
        if members == 1 or not any(expr.mentions(term.place.at, core.axes.h) for term in core.terms):
            return None

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            first = bias_of(elements, terms_at(core.terms, core.axes.h, self.selection.group * members))
            return _shows(first) == _shows(bias_of(elements, core.terms))

        return self._refute(claim, core.axes.t)

    def hides_later_keys(self) -> Failure | None:
        main = self.selection.spans[-1]
        is_gathered = self.selection.rows is not None
        key = self.selection.core.axes.t if is_gathered else _column(main)

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            row = self._gathered_row(elements, key) if is_gathered else key - main.start
            elements.case.assume(row - self._op_row - 1)
            return not self._is_shown(elements, key)

        return self._refute(claim, key)

    def hides_padding(self, mask: ir.Value, running_sums: Sequence[ir.Value]) -> Failure | None:
        """No real query sees a key of the main cache that `mask` marks as padding.

        A graph may pick among the real tokens, and find their rows by a search in one of the mask's `running_sums`.
        """
        main = self.selection.spans[-1]
        is_gathered = self.selection.rows is not None
        key = self.selection.core.axes.t if is_gathered else _column(main)

        def claim(elements: Elements) -> bool:
            query = self._real_query(elements)
            row = self._gathered_row(elements, key) if is_gathered else key - main.start
            if not self._is_real(elements, mask, query) or self._is_real(elements, mask, row):
                return True
            request = 0 if elements.shape(mask)[0] == 1 else self.selection.core.axes.b
            for value in running_sums:
                read_step(elements, value, (request, row))
            return not self._is_shown(elements, key)

        return self._refute(claim, key)

    def gathers_once(self) -> Failure | None:
        first = self.selection.core.axes.t
        second = expr.index("second", extent(first))

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            elements.case.assume(second - first - 1)
            elements.case.assume_index(self._gathered_row(elements, first) - self._gathered_row(elements, second), 1)
            return not (self._is_shown(elements, first) and self._is_shown(elements, second))

        return self._refute(claim, first)

    def shows_own_or_first_key(self) -> Failure | None:
        return self._refute(self._is_usual_key_shown)

    def shows_a_pick(
        self, witnesses: Witnesses, block: int | None, among: Sequence[Marks], one_slot: bool
    ) -> Failure | None:
        """The best pick `among` some lists is visible.

        That is because it beats the query's own `block` of keys; or with None, the first key.
        """

        def pooled(elements: Elements, value: ir.Value, at: Index) -> Element:
            """Of the query's own block, it is enough that it scores no less than the query's own key."""
            op = elements.op(value)
            (axis,) = op.reduced_axes()
            query = self._own_row(elements)
            if block != op.shape()[axis] or query // op.shape()[axis] not in at:
                return elements.input(
                    value, 0, source_index(op, at, {axis: elements.case.unknown_index(op.shape()[axis])})
                )
            own = elements.input(value, 0, source_index(op, at, {axis: query % op.shape()[axis]}))
            return Real((value, at), own.low, math.inf, own.may_be_nan)

        def claim(elements: Elements) -> bool:
            query = self._real_query(elements)
            slots = witnesses.slots(elements.case, only_one=one_slot)
            elements.hints = [*slots, query // block if block else 0]
            elements.defer(partial(self._assume_usual_keys_hidden, elements), _LAST_RESORT)
            return any(self._is_shown(elements, key) for key in self._picked_columns(elements, witnesses, slots, among))

        return self._refute(claim, overrides=dict.fromkeys(witnesses.block_scores, pooled))

    def zeroes_empty_rows(self, guards: Sequence[Guard]) -> Failure | None:
        """Where all keys are hidden, one of the guards sets the result to zero."""
        key = self.selection.core.axes.t

        def assume_all_hidden(elements: Elements) -> None:
            keys = (each for each in indices_read(elements) if extent(each) == extent(key))
            if any(self._is_surely_shown(elements, each) for each in keys):
                raise Impossible

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            if self._is_surely_shown(elements, key) or any(_zeroes(elements, guard) for guard in guards):
                return True
            elements.defer(partial(assume_all_hidden, elements), WITNESS_COST)
            return False

        return self._refute(claim, key)

    def hides_by_infinity(self) -> Failure | None:
        key = self.selection.core.axes.t

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            bias = self._bias(elements, key)
            return _shows(bias) or bias.is_at_most(-math.inf)

        return self._refute(claim, key)

    def spares_visible_keys(self, guard: Guard) -> Failure | None:
        key = self.selection.core.axes.t

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            elements.hints = [key]
            return not (self._is_shown(elements, key) and _zeroes(elements, guard))

        return self._refute(claim, key)

    def reach(self, span: Span) -> int | None:
        """How many keys back a span shows keys that are not picked: 0 for none, and None if there is no bound."""
        key = _column(span)
        is_main = span is self.selection.spans[-1]

        def reach(elements: Elements) -> float:
            self._real_query(elements)
            distance = self._op_row - (key - span.start)
            if is_main:
                elements.case.assume(distance)
            if not self._is_shown(elements, key):
                return 0
            return elements.case.bounds(distance)[1] + 1 if is_main else math.inf

        widest: float = 0
        try:
            for _, found in self.prover.cases(reach, self.premises, self._with_nothing_picked().overrides):
                widest = max(widest, found)
                if widest > _MAX_REACH:
                    return None
        except (TooManyCases, RecursionError, Unknown):
            return None
        return int(widest)

    def shows_whole_window(self, reach: int) -> Failure | None:
        """Without padding, each of the last `reach` keys is visible, whether it is picked or not."""
        main = self.selection.spans[-1]
        key = _column(main)

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            elements.case.assume_index(self._op_row - (key - main.start), reach)
            return self._is_shown(elements, key)

        return self._refute(claim, key, dict.fromkeys(self.masks, _one))

    def picks_fit_int32(self) -> Failure | None:
        """No index is so far out of range that it would wrap around to a key in the lists, which are int32."""

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            for picks in (each.picks for each in self.selection.all_marks if not each.picks.distinct):
                index = elements.read(picks.source.value, picks.source.at)
                for number in (index, index * picks.block - picks.shift):
                    if not elements.case.is_index(number - int(INT32.min), 1 << 32):
                        return False
            return True

        return self._refute(claim)

    def picked_keys_meet_on(self) -> Failure | None:
        """`on` shows the same keys as the mask does when they are picked, however often."""
        axes = self.selection.core.axes
        (marks,) = self.selection.all_marks

        def picked(elements: Elements, value: ir.Value, _at: Index) -> Element:
            assert marks.on is not None
            if marks.picks.distinct or not marks.adds_up:
                return elements.literal(marks.on, elements.dtype(value))
            times = elements.case.unknown(1, extent(marks.picks.slot))
            return pick_rules.repeated(elements, marks.on, times, elements.dtype(value))

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            on = self._on(elements, axes.t)
            bias = self._bias(elements, axes.t)
            return (_shows(on) and _shows(bias)) or (on.is_at_most(HIDDEN) and bias.is_at_most(HIDDEN))

        return self._refute(claim, axes.t, {marks.value: picked})

    def shows_all_picks(self, span: Span) -> Failure | None:
        """`on` hides no key of a span, later tokens aside."""
        key = _column(span)

        def claim(elements: Elements) -> bool:
            self._real_query(elements)
            if span is self.selection.spans[-1]:
                elements.case.assume(self._op_row - (key - span.start))
            return _shows(self._on(elements, key))

        return self._refute(claim, key)

    def _with_nothing_picked(self) -> SelectionClaims:
        return self.overriding({each.value: partial(_copy_of, each.off) for each in self.selection.all_marks})

    def _refute(
        self, claim: Claim, key: Dim | None = None, overrides: Mapping[ir.Value, Rule] | None = None
    ) -> Failure | None:
        axes = self.selection.core.axes
        lengths = self.selection.lengths
        shown = {"new tokens": lengths.sequence, "keys": lengths.keys, "row": axes.b, "query": axes.s}
        if key is not None:
            shown["key" if self.selection.rows is None else "pick"] = key
        started = count()

        def within_budget(elements: Elements) -> bool:
            if next(started) == _MAX_CASES:
                raise TooManyCases
            return claim(elements)

        return self.prover.refute(
            within_budget,
            self.premises,
            shown=shown,
            overrides={**self.overrides, **(overrides or {})},
            explain=self.explain,
        )

    @property
    def _op_row(self) -> Dim:
        """The row of the main cache that the op takes for the query's own."""
        lengths = self.selection.lengths
        return lengths.keys - lengths.sequence + self.selection.core.axes.s

    def _own_row(self, elements: Elements) -> Dim:
        """The row that the query's token has in the graph. In a static cache, that comes before `_op_row`."""
        axes = self.selection.core.axes
        slots = self.selection.slots
        if slots is None:
            return self._op_row
        requests, tokens = elements.shape(slots)
        request = 0 if requests == 1 else axes.b
        last = self.selection.lengths.sequence - 1
        rows = [
            elements.read(slots, (request, 0)) + token if tokens == 1 else elements.read(slots, (request, token))
            for token in (axes.s, last)
        ]
        for row in rows:  # or else the original fails
            elements.case.assume(self.selection.lengths.keys - 1 - row)
        return rows[0] if elements.case.is_nonnegative(rows[0]) else rows[0] + self.selection.lengths.keys

    def _real_query(self, elements: Elements) -> Dim:
        """Leave out padding queries, and give the query's own row."""
        axes = self.selection.core.axes
        lengths = self.selection.lengths
        elements.case.assume(lengths.keys - lengths.sequence)
        elements.case.assume(MAX_LENGTH - lengths.keys)
        for first, second in pairwise(self.equal_lengths):
            elements.case.assume_index(first - second, 1)
        query = self._own_row(elements)
        for mask in self.masks if self.selection.knows_padding else ():
            tokens = elements.shape(mask)[1]
            token = axes.s if tokens == lengths.sequence else query
            if tokens != lengths.sequence:
                elements.case.assume(tokens - lengths.keys)
            if not (self.selection.exact or self._is_real(elements, mask, token)):
                raise Impossible
        return query

    def _is_real(self, elements: Elements, mask: ir.Value, column: Dim) -> bool:
        requests = elements.shape(mask)[0]
        mark = elements.read(mask, (0 if requests == 1 else self.selection.core.axes.b, column))
        return bool(arithmetic_rules.converted(elements.case, mark, elements.dtype(mask), ir.DataType.BOOL))

    def _bias(self, elements: Elements, key: Dim, *, as_sum: bool = False) -> Real:
        core = self.selection.core
        return bias_of(elements, terms_at(core.terms, core.axes.t, key), as_sum=as_sum)

    def _is_shown(self, elements: Elements, key: Dim) -> bool:
        """Relies on `shows_or_hides`."""
        core = self.selection.core
        if core.causal and not elements.case.is_nonnegative(self.selection.spans[-1].start + self._op_row - key):
            return False
        return not self._bias(elements, key).is_at_most(HIDDEN)

    def _is_surely_shown(self, elements: Elements, key: Dim) -> bool:
        """Also where an override lets the bias be anything, so that `shows_or_hides` does not hold."""
        return self._is_shown(elements, key) and _shows(self._bias(elements, key))

    def _on(self, elements: Elements, key: Dim) -> Real:
        axes = self.selection.core.axes
        on = self.selection.on
        assert on is not None
        run = self.selection.group * self.selection.members // (axes.heads // elements.shape(on)[1])
        at = zip((axes.b, run, axes.s, key), elements.shape(on), strict=True)
        return elements.read(on, tuple(0 if size == 1 else position for position, size in at))

    def _gathered_row(self, elements: Elements, column: Dim) -> Dim:
        axes = self.selection.core.axes
        assert self.selection.rows is not None
        request = axes.b * self.selection.groups + self.selection.group
        row = elements.read(self.selection.rows, (request, axes.s, column))
        elements.case.assume_index(row, self.selection.lengths.keys)  # or else the original fails
        return row

    def _is_usual_key_shown(self, elements: Elements) -> bool:
        query = self._real_query(elements)
        if self.selection.rows is not None:
            return False
        return any(self._is_shown(elements, self.selection.spans[-1].start + row) for row in (query, 0))

    def _assume_usual_keys_hidden(self, elements: Elements) -> None:
        if self._is_usual_key_shown(elements):
            raise Impossible

    def _picked_columns(
        self, elements: Elements, witnesses: Witnesses, slots: Sequence[Dim], among: Sequence[Marks]
    ) -> Iterator[Dim]:
        selection = self.selection
        if selection.rows is not None:
            columns = extent(selection.core.axes.t)
            yield from (slot for slot in slots if elements.case.is_index(slot, columns))
        elif selection.marks is None:
            main = selection.spans[-1]
            self._bias(elements, main.start + self._own_row(elements))  # which finds the query's row of each TopK
            rows = witnesses.ranked_rows(elements)
            yield from (main.start + row for row in rows if elements.case.is_index(row, main.size))
        else:
            for span, marks in zip(selection.spans, selection.marks, strict=True):
                lists = [each.picks for each in marks if each in among]
                rows = (row for picks in lists for row in witnesses.picked_rows(elements, picks, slots))
                yield from (span.start + row for row in rows if elements.case.is_index(row, span.size))


def _column(span: Span) -> Dim:
    """Any column of the scores that lies in a span."""
    return span.start + expr.index("u", span.size)


def terms_at(terms: Sequence[Term], variable: Dim, position: Dim) -> list[Term]:
    return [replace(term, place=term.place.where(variable, position)) for term in terms]


def _shows(bias: Real) -> bool:
    return bias.is_constant and bias.low == 0


def _zeroes(elements: Elements, guard: Guard) -> bool:
    return bool(elements.read(guard.condition.value, guard.condition.at) == guard.zero_when)


def _one(elements: Elements, value: ir.Value, _at: Index) -> Element:
    return elements.literal(1, elements.dtype(value))


def _copy_of(source: ir.Value, elements: Elements, _value: ir.Value, at: Index) -> Element:
    return elements.read(source, at)
