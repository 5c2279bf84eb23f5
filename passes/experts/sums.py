"""Take a value apart into terms, and prove that they count each pick of a token once."""

from __future__ import annotations

from collections import Counter
from dataclasses import fields, replace
from itertools import product
from typing import NamedTuple

import onnx_ir as ir

from passes.axes import Place, holds, input_of, storage_order
from passes.experts.choice import Inexpressible, Unreadable
from passes.experts.elements import Elements, Hit, NeedsExpert, unreadable
from passes.experts.gates import Guard, indicated, runs_over_slots
from passes.experts.lists import Lists
from passes.experts.mixture import Mixture, Shared, channel
from passes.experts.term import Term, read_term
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.dims import is_resolved
from runtime.graph.expr import Dim
from runtime.graph.facts import Unknown, op_name
from runtime.graph.views import with_axis

_DIFFERENCES = {
    "tokens": "read different inputs",
    "dtype": "differ in type",
    "hidden_size": "differ in size",
    "width": "differ in width",
    "activation": "differ in their activations",
    "weighting": "are weighted in different ways",
    "input_scaling": "get their inputs scaled in different ways",
}


class Incomplete(Inexpressible):
    """Some experts are missing from a sum. A later value may have them."""


class _Sum(NamedTuple):
    terms: tuple[Term, ...] = ()
    addends: tuple[Place, ...] = ()  # which do not depend on the picks
    types: frozenset[ir.DataType] = frozenset()  # in which partial sums are held

    def plus(self, other: _Sum) -> _Sum:
        return _Sum(self.terms + other.terms, self.addends + other.addends, self.types | other.types)


class Sums:
    """Each partial sum is read once, so a chain over many experts takes as long as its length."""

    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._analysis = lists.analysis
        self._choice = lists.choice
        self._known: dict[Place, _Sum | Miss] = {}

    def mixture(self, value: ir.Value) -> Mixture:
        """`value` has a row for each token. Raises a `Miss` unless it is a sum of all picked experts."""
        shape = self._analysis.shape(value)
        output = channel(shape[-1])
        place = Place(value, (*expr.unravel(self._choice.token, shape[:-1]), output))
        terms, addends, types = self._sum(place, output)
        if not terms:
            raise unreadable(place)
        first = terms[0]
        for term in terms[1:]:
            _require_alike(first, term)
        if narrower := [each for each in types if not holds(each, first.shared.dtype)]:
            raise Inexpressible(f"the sum is rounded to {min(narrower).name.lower()}, which the op would not do")
        by_expert = self._by_expert(terms)
        networks = tuple(term.network.of(expert) for expert, term in enumerate(by_expert))
        return Mixture(self._choice, place, first.shared, networks, addends, first.form, first.hit_experts)

    def _by_expert(self, terms: tuple[Term, ...]) -> list[Term]:
        """The term that serves each expert."""
        first = terms[0]
        count = self._choice.experts
        wanted: list[int | Hit | None] = list(range(count))
        if first.expert is None:
            wanted = [None]
        elif isinstance(first.expert, Hit):
            if first.hit_experts is None or any(term.network != first.network for term in terms):
                raise Inexpressible("the loop is not shown to reach every expert that is picked")
            wanted = [Hit(first.expert.node, place) for place in range(first.hit_experts)]
        slots: list[int | None] = [None] if first.slot is None else list(range(self._choice.slots))
        counts = Counter((term.expert, term.slot) for term in terms)
        if max(counts.values()) > 1 or not set(counts) <= set(product(wanted, slots)):
            raise Inexpressible("the sum counts a pick more than once, or has an expert that cannot be picked")
        if len(counts) < len(wanted) * len(slots):
            raise Incomplete(f"the sum has only {len(counts)} of the {len(wanted) * len(slots)} terms that it needs")
        served = {term.expert: term for term in terms}
        if any(term.network != served[term.expert].network for term in terms):
            raise Inexpressible("an expert's weights differ from slot to slot")
        return [served[expert] for expert in range(count)] if isinstance(first.expert, int) else [first] * count

    def _sum(self, place: Place, output: Dim) -> _Sum:
        if place not in self._known:
            try:
                self._known[place] = self._read(place, output)
            except Miss as miss:
                self._known[place] = miss
            except Unknown:
                self._known[place] = Unreadable(f"a shape around {place.value.name!r} is not known")
        found = self._known[place]
        if isinstance(found, Miss):
            raise found.with_traceback(None)
        return found

    def _read(self, place: Place, output: Dim) -> _Sum:
        elements = Elements(self._lists)
        try:
            if elements.number(place) == 0:
                return _Sum()
            if place.value not in self._lists.routed:
                return _Sum(addends=(self._addend(place, output),))
            source = elements.source(place)
            is_listed = not expr.symbols(*source.at) <= expr.symbols(self._choice.token, self._choice.tokens, output)
            total = _Sum(types=frozenset(elements.types))
            if source.op in ("Add", "Sum") and not is_listed:
                for slot in range(len(source.node.inputs)):
                    total = total.plus(self._sum(elements.operand(source, slot), output))
                return total
            if source.op in ("ScatterElements", "ScatterND") and not is_listed:
                return total.plus(self._scatter(source, output))
            return _Sum((read_term(Elements(self._lists), place, output, [], []),))
        except NeedsExpert:
            cases = (Elements(self._lists, expert) for expert in range(self._choice.experts))
            return _Sum(tuple(read_term(case, place, output, [], []) for case in cases))

    def _addend(self, place: Place, output: Dim) -> Place:
        shape = self._analysis.facts[place.value].shape
        if not is_resolved(shape) or storage_order(self._analysis, place, [self._choice.token, output]) is None:
            raise unreadable(place)
        return place

    def _scatter(self, place: Place, output: Dim) -> _Sum:
        """Rows that are listed, and then added to their tokens' rows."""
        op = self._analysis.op(place.node)
        reduction = op.attr("reduction", "none")
        if (
            op.shape()[0] != self._choice.tokens
            or place.at[0] != self._choice.token
            or reduction not in ("add", "none")
        ):
            raise unreadable(place)
        before = Place(input_of(place.node, 0), place.at)
        base = self._sum(before, output)
        try:
            terms = [self._listed_term(Elements(self._lists), place, output, base)]
        except NeedsExpert:
            cases = (Elements(self._lists, expert) for expert in range(self._choice.experts))
            terms = [self._listed_term(case, place, output, base) for case in cases]
        return base.plus(_Sum(tuple(terms)))

    def _listed_term(self, elements: Elements, scatter: Place, output: Dim, base: _Sum) -> Term:
        position, summed, guards = self._entries_of_token(elements, scatter)
        update = Place(input_of(scatter.node, 2), with_axis(scatter.at, 0, position))
        if self._analysis.op(scatter.node).attr("reduction", "none") == "none":
            by_expert = [guard for guard in guards if guard.expert not in summed]
            if summed and not any(runs_over_slots(elements, summed, guard.slot) for guard in by_expert):
                raise Inexpressible("a token's experts overwrite each other")
            increment = _increment(elements, update, Place(input_of(scatter.node, 0), scatter.at))
            if increment is None and (base.terms or base.addends):
                raise Inexpressible("a token's experts overwrite each other")
            update = increment or update
        term = read_term(elements, update, output, summed, guards)
        return replace(term, form="looped") if guards else term

    def _entries_of_token(self, elements: Elements, scatter: Place) -> tuple[Dim, list[Dim], list[Guard]]:
        """The position of an update that goes to the token, the variables that number those, and when there is one."""
        choice = self._choice
        length = self._analysis.op(scatter.node).shape(2)[0]
        if length == choice.pairs and self._lists.sorts:
            (maker, *_) = self._lists.sorts
            shape: expr.Shape = (length,)
        elif length in self._lists.found:
            maker = self._lists.found[length]
            shape = self._analysis.op(maker).shape()
        else:
            raise unreadable(scatter)
        coordinates = [elements.variable(size) for size in shape]
        target = elements.target(scatter, elements.position(maker, length, tuple(coordinates)))
        summed = [variable for variable in coordinates if variable != 0]
        for axis, variable in enumerate(coordinates):
            if shape[axis] == choice.tokens and target == variable:
                coordinates[axis] = choice.token
            elif shape[axis] == choice.pairs and target == variable // choice.slots:
                slot = elements.variable(choice.slots)
                coordinates[axis] = choice.token * choice.slots + slot
                summed += [slot] if slot != 0 else []
            else:
                continue
            summed = [each for each in summed if each != variable]
            break
        else:
            raise Inexpressible("an expert's result does not go back to its own token")
        guards = []
        if op_name(maker) == "NonZero":
            mask = Place(input_of(maker, 0), tuple(coordinates))
            guard = indicated(elements, mask)
            if guard is None:
                obstacle = unreadable(elements.source(mask)).reason
                raise Unreadable(f"a list is not just the tokens that picked an expert: {obstacle}")
            guards.append(guard)
        return elements.position(maker, length, tuple(coordinates)), summed, guards


def _increment(elements: Elements, update: Place, before: Place) -> Place | None:
    """The `y` of `total[rows] = total[rows] + y`."""
    update = elements.source(update)
    for slot in (0, 1) if update.op == "Add" else ():
        if before in elements.chain(elements.operand(update, slot)):
            return elements.operand(update, 1 - slot)
    return None


def _require_alike(first: Term, other: Term) -> None:
    for name in (each.name for each in fields(Shared)):
        ours, theirs = (getattr(term.shared, name) for term in (first, other))
        if ours != theirs:
            sizes = f": one has {ours} and another {theirs}" if isinstance(ours, int) else ""
            raise Inexpressible(f"the experts {_DIFFERENCES[name]}{sizes}")
