"""Prove that the op can express a selection, and find how little of the mask its lists need. Once for equal layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import onnx_ir as ir

from passes.attention.core import STAYS, Guard
from passes.attention.mask_claims import Padding, any_score
from passes.attention.spans import Span
from passes.axes import extent, variables
from passes.log import Miss, Record
from passes.probing import Prober
from passes.proof import count_rules
from passes.proof.cases import TooManyCases
from passes.proof.elements import Element, Elements
from passes.proof.premises import FLOAT32_LENGTH, Premises, as_logged
from passes.proof.prover import RULES, Failure, Prover
from passes.sparse.claims import Selection, SelectionClaims
from passes.sparse.scores import Region, Scores
from passes.sparse.witnesses import Witnesses
from runtime.graph import expr
from runtime.graph.assumptions import Sizes
from runtime.graph.expr import Atom, Dim, Expr, Symbol
from runtime.graph.facts import Index, Unknown, op_name
from runtime.graph.requirements import Requirement
from runtime.graph.views import RESHAPES
from runtime.graph.walk import operands

Attempt = Callable[[SelectionClaims], Failure | None]


@dataclass(frozen=True)
class Remainder:
    """A segment's mask apart from the picks.

    `reach` is how many keys back it shows without being picked: 0 for none, and None if no such bound is known.
    """

    reach: int | None = None
    is_window: bool = False  # without padding, it shows all of those keys
    shows_picks: bool = False  # every picked key is visible, as far as it is not a later token


@dataclass(frozen=True)
class Proof:
    """What holds for every query that is not left out, under the `premises`."""

    premises: Premises
    needs_equal_pasts: bool  # the caches that the mask is computed from must be as long as the keys' own
    proved: tuple[str, ...]
    idle_guards: frozenset[int]  # those that touch no visible key
    remainders: tuple[Remainder, ...]  # for each span
    can_use_on: bool  # `Selection.on` can stand in for the dense mask
    left_out: tuple[Padding, ...]  # the queries of which nothing is proved
    hides: Callable[[Padding], bool]  # proves, when first asked, that no real query sees such a key
    requires: tuple[Record, ...] = ()  # all premises, as the log holds them
    equal_pasts: tuple[Dim, ...] = ()  # the lengths that they make the same


class SelectionProver:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._analysis = prober.analysis
        self._scores = Scores(prober)
        # Only scores are taken to be finite. Any other activation may hold a mask's fill.
        self._prover = Prover(self._analysis, lambda _: False, RULES | count_rules.RULES)
        self._proofs: dict[Hashable, Proof | Miss] = {}

    def prove(self, selection: Selection, anchor: ir.Node) -> Proof:
        """Raises `Miss` unless the op can express the selection."""
        core = selection.core
        places = [*(term.place for term in core.terms), *(guard.condition for guard in core.guards)]
        places += [each.picks.source for each in selection.all_marks]
        extras = (selection.on, selection.rows, selection.slots)
        region = self._scores.region([*(place.value for place in places), *filter(None, extras)])
        nan_guards = tuple(_zeroes_nan(guard, anchor) for guard in core.guards)
        masks = [value for value in region.inputs if self._prober.role(value) == "mask"]
        masks = [value for value in masks if len(self._analysis.facts[value].shape or ()) == 2]
        pasts = self._prober.pasts(selection.lengths, region.nodes)
        layout = (core.axes.scores, [tuple(vars(each).values()) for each in (selection.lengths, *selection.spans)])
        parts = (
            region.structure,
            tuple((place.at, place.factor) for place in places),
            tuple((term.keep, term.fill, term.is_floor) for term in core.terms),
            tuple(guard.zero_when for guard in core.guards),
            tuple(extra is None for extra in extras),
            (layout, pasts, core.causal, core.sink is None, nan_guards),
            (selection.knows_padding, selection.exact, selection.groups, tuple(masks)),
        )
        key = _anonymous(parts, next(iter(pasts), 0))
        if key not in self._proofs:
            try:
                self._proofs[key] = self._widest_proof(selection, region, masks, pasts, any(nan_guards))
            except Miss as miss:
                self._proofs[key] = miss
        proof = self._proofs[key]
        if isinstance(proof, Miss):
            raise proof
        requires = tuple(self._requirements(proof, selection, masks, pasts))
        return replace(proof, requires=requires, equal_pasts=pasts if proof.needs_equal_pasts else ())

    def _widest_proof(
        self, selection: Selection, region: Region, masks: list[ir.Value], pasts: tuple[Dim, ...], zeroes_nan: bool
    ) -> Proof:
        """With a sink or a guard, the original may give a padding query the zeros that the op gives it."""

        def prove(selection: Selection) -> Proof:
            return self._prove(_Ladder(self._claims(selection, region, masks, pasts)), region, zeroes_nan)

        core = selection.core
        if masks and not selection.exact and (core.sink is not None or core.guards):
            with suppress(Miss):
                proof = prove(replace(selection, exact=True))
                if selection.marks is None or all(each.reach is not None for each in proof.remainders):
                    return proof
        return prove(selection)

    def _requirements(
        self, proof: Proof, selection: Selection, masks: list[ir.Value], pasts: tuple[Dim, ...]
    ) -> list[Record]:
        lengths = selection.lengths
        sizes = Sizes(self._analysis)
        found = []
        for tokens in (self._analysis.shape(mask)[1] for mask in masks):
            found += [] if tokens == lengths.sequence else sizes.at_least(tokens, lengths.keys)
        if proof.needs_equal_pasts:
            found += [Requirement("equal", size=sizes.of(pasts[0]), other=sizes.of(other)) for other in pasts[1:]]
        return [*proof.premises.requirements(), *map(as_logged, found)]

    def _prove(self, ladder: _Ladder, region: Region, zeroes_nan: bool) -> Proof:
        selection = ladder.claims.selection
        proved = ["the graph computes softmax(scale * q k + mask) v, head by head"]
        ladder.require(
            SelectionClaims.shows_or_hides, "the mask adds a bias to keys that it shows, and the op takes none"
        )
        ladder.require(
            SelectionClaims.heads_agree, "heads select different keys, in a way that their picks do not show"
        )
        heads = "all heads" if selection.groups == 1 else f"the heads in each of {selection.groups} groups"
        proved.append(f"the mask only shows or hides keys, alike for {heads}")
        best_scores = [node.outputs[0] for node in region.nodes if op_name(node) == "TopK"]
        hides_later_keys = _whatever(best_scores, SelectionClaims.hides_later_keys)
        ladder.require(hides_later_keys, "queries may select later keys, and the op is causal")
        proved.append("no later key is shown")
        if selection.rows is not None:
            ladder.require(SelectionClaims.gathers_once, "a key may be gathered twice, and the op takes each key once")
            proved.append("no visible key is gathered twice")
        proved.append(self._empty_rows(ladder, region, zeroes_nan))
        idle = _idle_guards(ladder)
        if idle:
            proved.append("what is set to zero after the Softmax belongs to hidden keys or to padding")

        claims = ladder.claims
        outputs = (value for node in region.nodes for value in node.outputs)
        conditions = [value for value in outputs if self._analysis.facts[value].dtype == ir.DataType.BOOL]
        fit_int32 = _whatever(conditions, SelectionClaims.picks_fit_int32)
        can_use_on = selection.on is not None and not (fit_int32(claims) or claims.picked_keys_meet_on())
        remainders = tuple(_remainder(claims, span, can_use_on) for span in selection.spans)
        if selection.rows is None:
            proved += _describe(selection, remainders, can_use_on)
        is_exact = selection.exact or not selection.knows_padding
        return Proof(
            claims.premises,
            bool(claims.equal_lengths),
            tuple(proved),
            idle,
            remainders,
            can_use_on,
            left_out=() if is_exact else tuple(map(Padding, claims.masks)),
            hides=cache(partial(self._hides, claims, region)),
        )

    def _hides(self, claims: SelectionClaims, region: Region, padding: Padding) -> bool:
        selection = claims.selection
        if padding != Padding(padding.mask) or padding.mask not in claims.masks or not selection.knows_padding:
            return False
        shape = self._analysis.shape(padding.mask)
        lacks_past = shape[1] == selection.lengths.sequence != selection.lengths.keys
        if lacks_past or len(selection.spans) > 1:
            return False
        sums = [node.outputs[0] for node in region.nodes if op_name(node) == "CumSum"]
        sums = [value for value in sums if self._analysis.facts[value].shape == shape]
        picks = [value for node in region.nodes if op_name(node) == "TopK" for value in node.outputs]
        whatever_is_picked = claims.overriding(dict.fromkeys(picks, Elements.unknown))  # which makes fewer cases
        return any(each.hides_padding(padding.mask, sums) is None for each in (whatever_is_picked, claims))

    def _empty_rows(self, ladder: _Ladder, region: Region, zeroes_nan: bool) -> str:
        """The op gives zeros to a query that sees no key. Says why the original does too, or has no such query."""
        selection = ladder.claims.selection
        guards = selection.core.guards
        if selection.core.sink is not None:
            return "a query that sees no key gives zeros, since the sink takes all weight"
        if zeroes_nan and ladder.claims.hides_by_infinity() is None:
            return "a query that sees no key gives zeros"
        zeroes = _whatever(_marked(selection), partial(SelectionClaims.zeroes_empty_rows, guards=guards))
        if guards and zeroes(ladder.claims) is None:
            return "a query that sees no key gives zeros"

        widths = [extent(each.picks.slot) for each in selection.all_marks]
        witnesses = Witnesses(self._analysis, region, [extent(selection.core.axes.t)] if selection.rows else widths)
        # Index scores that the caller feeds are activations too.
        fed = {value: any_score for value in region.inputs if _is_float(value) and value not in ladder.claims.masks}

        marks = sorted(selection.all_marks, key=lambda each: not each.picks.distinct)
        lists = [*([each] for each in marks), marks] if len(marks) > 1 else [marks]  # one alone makes fewer cases

        def shows_a_key(claims: SelectionClaims) -> Failure | None:
            failure = claims.shows_own_or_first_key()
            for one_slot, among, block in product(witnesses.slot_choices, lists, (None, *witnesses.blocks)):
                failure = failure and claims.overriding(fed).shows_a_pick(witnesses, block, among, one_slot)
            return failure

        ladder.require(shows_a_key, "a query may have no visible key, for which the op gives zeros")
        return "every query sees a key"

    def _claims(
        self, selection: Selection, region: Region, masks: list[ir.Value], pasts: tuple[Dim, ...]
    ) -> Iterator[SelectionClaims]:
        """Under ever stronger premises."""
        scores = dict.fromkeys(region.scores, any_score)
        weakest, *stronger = self._premises(selection, region, masks)
        equal_lengths = pasts if len(pasts) > 1 else ()
        rungs = [(weakest, ()), *((premises, equal_lengths) for premises in (weakest, *stronger))]
        for premises, lengths in dict.fromkeys(rungs):
            claims = SelectionClaims(self._prover, selection, tuple(masks), premises, scores, lengths)
            for node in region.nodes:
                if (number := self._constant_extreme(claims, node)) is not None:
                    claims = claims.overriding({node.outputs[0]: partial(_always, number)})
                elif self._is_integer_extreme(node):
                    claims = claims.overriding({node.outputs[0]: count_rules.deferred_extreme})
            yield claims

    def _premises(self, selection: Selection, region: Region, masks: list[ir.Value]) -> Iterator[Premises]:
        writers = [] if selection.slots is None else self._scores.region([selection.slots]).inputs
        premises = Premises(counts=frozenset(writers).difference(masks))
        yield premises
        if numeric := frozenset(mask for mask in masks if mask.dtype != ir.DataType.BOOL):
            premises = replace(premises, binary=numeric)
            yield premises
        by_token = (selection.lengths.sequence,)
        if positions := frozenset(value for value in premises.counts if self._analysis.shape(value)[-1:] == by_token):
            premises = replace(premises, counts=premises.counts - positions, consecutive=positions)
            yield premises
        casts = (node for node in region.nodes if op_name(node) in ("Cast", "Range"))
        if any(self._analysis.facts[node.outputs[0]].dtype == ir.DataType.FLOAT for node in casts):
            yield replace(premises, max_length=FLOAT32_LENGTH)

    def _is_integer_extreme(self, node: ir.Node) -> bool:
        """Whether a node is a minimum or a maximum of positions or counts."""
        dtype = self._analysis.facts[node.outputs[0]].dtype
        if op_name(node) not in ("ReduceMax", "ReduceMin") or dtype is None or not dtype.is_integer():
            return False
        return not self._prober.is_activation(node.outputs[0])

    def _constant_extreme(self, claims: SelectionClaims, node: ir.Node) -> int | None:
        """The integer that a minimum or a maximum always is, such as the start of the only sequence in a row.

        Knowing that keeps its cases out of every other proof.
        """
        value = node.outputs[0]
        if not self._is_integer_extreme(node):
            return None

        def limits(elements: Elements) -> tuple[float, float]:
            at = variables(elements.shape(value))
            elements.hints = list(at[-1:])
            return elements.case.bounds(elements.read(value, at))

        found: set[float] = set()
        with suppress(TooManyCases, RecursionError, Unknown):
            for _, pair in self._prover.cases(limits, claims.premises, claims.overrides):
                found.update(pair)
                if len(found) > 1:
                    return None
            return int(found.pop()) if found else None
        return None


class _Ladder:
    """`claims` are under the weakest premises that have been enough so far."""

    def __init__(self, rungs: Iterator[SelectionClaims]) -> None:
        self.claims = next(rungs)
        self._stronger = rungs

    def require(self, attempt: Attempt, obstacle: str) -> None:
        while attempt(self.claims) is not None:
            stronger = next(self._stronger, None)
            if stronger is None:
                raise Miss(f"{obstacle}: {attempt(replace(self.claims, explain=True))}", STAYS)
            self.claims = stronger


def _whatever(values: Sequence[ir.Value], attempt: Attempt) -> Attempt:
    """First tries with any elements in `values`, which spares the cases of all that they are computed from."""

    def briefly_first(claims: SelectionClaims) -> Failure | None:
        brief = replace(claims.overriding(dict.fromkeys(values, Elements.unknown)), explain=False)
        return None if values and attempt(brief) is None else attempt(claims)

    return briefly_first


def _marked(selection: Selection) -> list[ir.Value]:
    return [each.value for each in selection.all_marks]


def _idle_guards(ladder: _Ladder) -> frozenset[int]:
    """A guard on the output can stay outside the node. One on the probabilities must be idle."""
    idle = set()
    selection = ladder.claims.selection
    for index, guard in enumerate(selection.core.guards):
        attempt = _whatever(_marked(selection), partial(SelectionClaims.spares_visible_keys, guard=guard))
        if guard.result is None:
            ladder.require(attempt, "probabilities of visible keys may be set to zero after the Softmax")
        if guard.result is None or attempt(ladder.claims) is None:
            idle.add(index)
    return frozenset(idle)


def _remainder(claims: SelectionClaims, span: Span, can_use_on: bool) -> Remainder:
    selection = claims.selection
    reach = None if selection.marks is None else claims.reach(span)
    if reach is None:
        return Remainder()
    is_window = reach > 0 and len(selection.spans) > 1 and claims.shows_whole_window(reach) is None
    return Remainder(reach, is_window, can_use_on and reach == 0 and claims.shows_all_picks(span) is None)


def _describe(selection: Selection, remainders: tuple[Remainder, ...], can_use_on: bool) -> list[str]:
    if any(remainder.reach is None for remainder in remainders):
        return ["the op is given the keys that the graph's own mask shows"]
    shown = ["picked"] if selection.all_marks else []
    if remainders[-1].reach:
        shown.append(f"among the last {remainders[-1].reach}")
    proved = [f"a key is shown only if it is {' or '.join(shown) or 'never'}"]
    if can_use_on:
        proved.append("it does not matter how often a key is picked")
    if any(remainder.shows_picks for remainder in remainders):
        proved.append("every picked key is visible")
    return proved


def _zeroes_nan(guard: Guard, softmax: ir.Node) -> bool:
    """Whether a guard sets those probabilities to zero that are NaN, as all are in a row of scores that is -inf."""
    if guard.result is not None or not guard.zero_when or guard.condition.op != "IsNaN":
        return False
    node = operands(guard.condition.node)[0].producer()
    while node is not None and op_name(node) in ("Cast", *RESHAPES):
        node = operands(node)[0].producer()
    return node is softmax


def _anonymous(key: Any, past: Dim) -> Hashable:
    """A key in which this layer's own past has the name that it has in the keys of all layers."""

    def renamed(atom: Atom) -> Dim | None:
        if atom == expr.as_atom(past):
            return expr.symbol("own past")
        if isinstance(atom, Symbol) and atom.end is not None:
            return expr.symbol(atom.name, atom.low, expr.rewrite(atom.end, renamed))
        return None

    if isinstance(key, tuple | list):
        return tuple(_anonymous(each, past) for each in key)
    return expr.rewrite(key, renamed) if isinstance(key, Expr) else key


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _always(number: int, _elements: Elements, _value: ir.Value, _at: Index) -> Element:
    return number
