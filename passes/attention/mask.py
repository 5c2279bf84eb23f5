"""Classify a mask by proof: causal or not, its window, and what is left for the fused op to add to the scores.

The plain forms are tried first. A mask that is none of them is handed to the op whole, which is exact but slower.
A form is searched for under the strongest premises, where a wrong one fails soonest; those not needed are then dropped.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.attention.core import HIDDEN, STAYS, Axes, Guard, Term
from passes.attention.mask_claims import Form, MaskClaims, Padding
from passes.axes import Place, follow, gather_earliest, types_along, variables
from passes.builder import Builder, attribute_key
from passes.log import Miss
from passes.probing import Prober
from passes.proof.elements import Element, Elements
from passes.proof.premises import FLOAT32_LENGTH, Premises
from passes.proof.prover import Failure, Prover
from runtime.graph import expr
from runtime.graph.assumptions import Sizes
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.views import VIEWS
from runtime.graph.walk import cone, operands

_FLOAT = ir.DataType.FLOAT
_DEPTHS = (HIDDEN, -6e4, -0.99e9)  # a bias that falls far, as ALiBi does, needs a lower number to hide a key
_KEEPS_PADDING = Failure(note="real tokens may read the rows of padding tokens, so those must not change")
_OWN_BIAS = "the op adds the graph's own bias"
_FILL_MAY_SHOW = "a key that is filled in as hidden may be seen after all"
_NO_KEY = "a query may see no key, and then averages all of them"
_NAME_THE_BATCH = "if the mask has a row for each request, export with one name for the batch axis of all inputs"


@dataclass(frozen=True)
class Mask:
    """What is left after `causal` and `window` is either the `padding` input, or a whole `bias`, or nothing."""

    causal: bool
    window: int | None = None
    padding: Padding | None = None
    bias: ir.Value | None = None
    premises: Premises = field(default_factory=Premises)
    equal_pasts: tuple[Dim, ...] = ()  # the lengths that the premises make the same
    left_out: tuple[Padding, ...] = ()  # the queries of which nothing is proved
    hides: tuple[Padding, ...] = ()  # the keys that no real query sees
    hidden: float = HIDDEN  # the bias at which the proofs count a key as hidden
    proved: tuple[str, ...] = ()
    not_causal: Failure | None = None  # why it is not known to be causal
    not_plain: Failure | None = None  # why it needs a whole bias
    needs_float32: bool = False  # whether the node's type would round that bias
    may_hide_all: bool = False  # nothing is proved of the bias, so the node must get exactly the graph's numbers
    idle_guards: frozenset[int] = frozenset()  # those that touch only hidden keys and padding


class _Obstacle(NamedTuple):
    """Why a whole bias cannot be used."""

    reason: str
    failure: Failure


def total_bias(build: Builder, terms: Sequence[Term], axes: Axes) -> ir.Value:
    """The sum of the terms as `[batch, heads, queries, keys]` in float32, with size 1 where it does not vary."""
    total = None
    for term in terms:
        if term.is_floor:
            continue
        value = gather_earliest(build, term.place, axes.scores)
        if value is None:
            raise Miss("the mask does not line up with the scores", STAYS)
        if term.keep is not None:
            choices = [total or build.constant(0, _FLOAT), build.constant(_FLOAT.min, _FLOAT)]
            total = build.op("Where", value, *(choices if term.keep else choices[::-1]))
            continue
        value = build.cast(value, _FLOAT)
        if term.place.factor != 1:
            value = build.op("Mul", value, build.constant(term.place.factor, _FLOAT))
        total = value if total is None else build.op("Add", total, value)
    return total or build.constant(np.zeros((1, 1, 1, 1)), _FLOAT)


class MaskReader:
    """Proves each distinct mask once."""

    def __init__(self, build: Builder, prober: Prober) -> None:
        self._build = build
        self._prober = prober
        self._prover = Prover(build.analysis, lambda _: False)  # no limit is assumed of any activation but the scores
        self._masks: dict[Hashable, Mask | Miss] = {}
        self._guards: dict[Hashable, bool] = {}
        self._key_paddings: dict[Hashable, bool] = {}

    def read(
        self,
        axes: Axes,
        terms: Sequence[Term],
        guards: Sequence[Guard],
        slots: ir.Value | None,
        causal: bool,
        dtype: ir.DataType = _FLOAT,
        *,
        exact: bool = False,
    ) -> Mask:
        """`slots` says where a static cache is written. With `causal`, the op itself hides later keys.

        With `exact`, the queries that are padding must keep their results too.
        """
        if any(self._prober.is_activation(term.place.value) for term in terms):
            raise Miss("the mask depends on the activations", STAYS)
        claims = MaskClaims(self._prover, self._build.analysis, axes, tuple(terms), slots, causal, exact=exact)
        key = (axes, tuple(terms), slots, causal, dtype, exact)
        if key not in self._masks:
            try:
                self._masks[key] = self._classify(claims, dtype)
            except Miss as miss:
                self._masks[key] = miss
        mask = self._masks[key]
        if isinstance(mask, Miss):
            raise mask
        claims = _as_proved(claims, mask)
        idle = [index for index, guard in enumerate(guards) if self._is_idle(claims, guard, key)]
        return replace(mask, idle_guards=frozenset(idle))

    def read_unaligned(
        self, axes: Axes, terms: Sequence[Term], guards: Sequence[Guard], dtype: ir.DataType, *, may_pass: bool
    ) -> Mask:
        """For an op that knows no positions, and so has no causal mask of its own. No query is left out.

        A bias that is computed from activations counts as a part of the scores. With `may_pass`, one of which
        nothing can be proved is passed on as it is, if the graph only adds it.
        """
        axes = replace(axes, lengths=replace(axes.lengths, are_aligned=False))
        computed = [term for term in terms if self._prober.is_activation(term.place.value)]
        if computed and (any(term.keep is not None for term in computed) or any(term.is_floor for term in terms)):
            raise Miss("the mask depends on the activations", STAYS)
        fixed = tuple(term for term in terms if term not in computed)
        claims = MaskClaims(self._prover, self._build.analysis, axes, fixed, None, False, exact=True)
        key = (axes, fixed, dtype, bool(computed))
        if key not in self._masks:
            self._masks[key] = self._classify_unaligned(claims, dtype, may_be_plain=not computed)
        mask = self._masks[key]
        if isinstance(mask, Miss):
            if not may_pass or any(term.keep is not None or term.is_floor for term in terms):
                raise mask
            is_changed = len(terms) > 1 or terms[0].place.factor != 1
            return Mask(
                causal=False,
                bias=total_bias(self._build, terms, axes),
                proved=(_OWN_BIAS,),
                needs_float32=dtype != _FLOAT and (is_changed or self._is_wider(terms, dtype)),
                may_hide_all=True,
            )
        if computed:
            needs_float32 = mask.needs_float32 or self._is_wider(computed, dtype)
            return replace(mask, bias=total_bias(self._build, terms, axes), needs_float32=needs_float32)
        idle = [index for index, guard in enumerate(guards) if self._is_idle(_as_proved(claims, mask), guard, key)]
        return replace(mask, idle_guards=frozenset(idle))

    def _classify_unaligned(self, claims: MaskClaims, dtype: ir.DataType, *, may_be_plain: bool) -> Mask | Miss:
        masks = self._padding_masks(self._data_inputs([term.place.value for term in claims.terms]))
        ladder = [replace(claims, premises=premises) for premises in self._premises(claims, masks)]
        strongest = ladder[-1]
        paddings = [padding for mask in masks for padding in _paddings(strongest, mask)]
        for form in _forms(strongest, paddings) if may_be_plain else ():
            if strongest.is_plain(form) is None:
                return _plain(ladder, form)
        for mask in masks if may_be_plain else ():
            if plain := self._plain_if_usual(ladder, mask):
                return plain
        if obstacle := _obstacle_to_whole(strongest, paddings):
            obstacle = _obstacle_to_whole(replace(strongest, explain=True), paddings) or obstacle
            return Miss(f"{obstacle.reason}: {obstacle.failure}", STAYS)
        proved = next((each for each in ladder[:-1] if not _obstacle_to_whole(each, paddings)), strongest)
        return Mask(
            causal=False,
            bias=total_bias(self._build, claims.terms, claims.axes),
            premises=proved.premises,
            proved=("every query sees a key", _OWN_BIAS),
            needs_float32=self._is_wider(claims.terms, dtype) and proved.survives_cast(dtype) is not None,
        )

    def is_key_padding(self, axes: Axes, bias: Place) -> bool:
        """Whether a bias hides the keys that a mask of 0 and 1 marks as padding, and does nothing else."""
        if (axes, bias) not in self._key_paddings:
            masks = self._padding_masks(self._data_inputs([bias.value]))
            premises = Premises(binary=frozenset(masks))
            claims = MaskClaims(self._prover, self._build.analysis, axes, (Term(bias),), None, False, premises)
            forms = (Form(False, None, padding) for mask in masks for padding in _paddings(claims, mask))
            self._key_paddings[axes, bias] = any(claims.is_plain(form) is None for form in forms)
        return self._key_paddings[axes, bias]

    def _classify(self, claims: MaskClaims, dtype: ir.DataType) -> Mask:
        inputs = self._data_inputs([term.place.value for term in claims.terms])
        masks = self._padding_masks(inputs)
        ladder = [replace(claims, premises=premises) for premises in self._premises(claims, masks)]
        strongest = ladder[-1]
        paddings = [padding for mask in masks for padding in _paddings(strongest, mask)]
        for form in _forms(strongest, paddings):
            if strongest.is_plain(form) is None:
                return _plain(ladder, form)
        for mask in masks:
            if plain := self._plain_if_usual(ladder, mask):
                return plain
        fed_whole = [value for value in inputs if self._rank(value) > 2]
        is_any_untied = {*masks} != {padding.mask for padding in paddings}
        whole = _whole(ladder, paddings, fed_whole, _NAME_THE_BATCH if is_any_untied else STAYS)
        is_rounded = self._is_wider(claims.terms, dtype) and _as_proved(claims, whole).survives_cast(dtype) is not None
        not_plain = replace(strongest, explain=True).is_plain(Form(whole.causal, None, next(iter(paddings), None)))
        return replace(
            whole,
            bias=total_bias(self._build, claims.terms, claims.axes),
            not_plain=not_plain or (_KEEPS_PADDING if claims.exact else None),
            needs_float32=is_rounded or whole.hidden < float(dtype.min),
        )

    def _plain_if_usual(self, ladder: Sequence[MaskClaims], mask: ir.Value) -> Mask | None:
        """The plain form, on the premise that `mask` covers all requests and keys, and the caches are equally long.

        An export that looks its mask up by a flat index runs with other shapes too, and then reads across the rows.
        """
        lengths = ladder[0].axes.lengths
        rows, columns = self._build.analysis.shape(mask)
        nodes, _ = cone([term.place.value for term in ladder[0].terms])
        is_flattened = any(rows * columns in (self._build.facts[node.outputs[0]].shape or ()) for node in nodes)
        if not is_flattened or not _may_be(rows, lengths.batch) or not _may_be(columns, lengths.keys):
            return None
        pasts = self._prober.pasts(lengths, nodes)
        pairs = [(rows, lengths.batch), (columns, lengths.keys), *permutations(pasts, 2)]
        sizes = Sizes(self._build.analysis)
        bounds = frozenset(bound for larger, smaller in pairs for bound in sizes.at_least(larger, smaller))
        usual = [replace(claims, premises=replace(claims.premises, bounds=bounds)) for claims in ladder]
        for form in _forms(usual[-1], _paddings(usual[-1], mask)):
            if form.padding and usual[-1].is_plain(form) is None:
                return replace(_plain(usual, form), equal_pasts=pasts)
        return None

    def _premises(self, claims: MaskClaims, masks: list[ir.Value]) -> Iterator[Premises]:
        """From the weakest to the strongest."""
        premises = Premises() if claims.slots is None else self._static_premises(claims, claims.slots)
        yield premises
        if numeric := [mask for mask in masks if mask.dtype != ir.DataType.BOOL]:
            premises = replace(premises, binary=frozenset(numeric))
            yield premises
        yield replace(premises, max_length=FLOAT32_LENGTH)

    def _static_premises(self, claims: MaskClaims, slots: ir.Value) -> Premises:
        """Those under which the new tokens are written one after another, as the fused op writes them."""
        analysis = self._build.analysis
        integers = [value for value in self._data_inputs([slots]) if value.dtype and value.dtype.is_integer()]
        masks = frozenset(value for value in integers if self._prober.role(value) == "mask")
        counts = frozenset(integers) - masks
        origin = follow(analysis, Place(slots, variables(analysis.shape(slots))), VIEWS)[-1]
        while origin.op == "Cast":
            origin = follow(analysis, replace(origin, value=operands(origin.node)[0]), VIEWS)[-1]
        tried = [Premises(binary=masks, counts=counts)]
        if origin.value in counts and origin.at:
            tried.append(Premises(counts=counts - {origin.value}, consecutive=frozenset([origin.value])))
        for premises in tried:
            if replace(claims, premises=premises).writes_in_order() is None:
                return premises
        failure = replace(claims, premises=tried[-1], explain=True).writes_in_order()
        raise Miss(f"the static cache may not be written in one run: {failure}", "export with a growing cache")

    def _is_wider(self, terms: Sequence[Term], dtype: ir.DataType) -> bool:
        """Whether a term was computed with more precision than a node of `dtype` has."""
        added = [term.place for term in terms if term.keep is None and not term.is_floor]
        return dtype != _FLOAT and any(dtype not in types_along(self._build.analysis, place) for place in added)

    def _is_idle(self, claims: MaskClaims, guard: Guard, mask_key: Hashable) -> bool:
        key = (mask_key, guard.zero_when, guard.condition.at, self._structure(guard.condition.value, guard))
        if key not in self._guards:
            self._guards[key] = claims.spares_visible_keys(guard) is None
        return self._guards[key]

    def _structure(self, value: ir.Value, guard: Guard) -> Hashable:
        """Equal for values that two layers compute alike, each from its own scores and probabilities."""
        node = value.producer()
        if value in (guard.scores, guard.probabilities):
            return value is guard.scores, self._build.facts[value].shape
        if node is None or node.op_type in ("MatMul", "Einsum") or not self._prober.is_activation(value):
            return value
        inputs = tuple(each and self._structure(each, guard) for each in node.inputs)
        return node.op_type, value.index(), attribute_key(node.attributes.values()), inputs

    def _padding_masks(self, inputs: list[ir.Value]) -> list[ir.Value]:
        return [value for value in inputs if self._prober.role(value) == "mask" and self._rank(value) == 2]

    def _rank(self, value: ir.Value) -> int:
        return len(self._build.facts[value].shape or ())

    def _data_inputs(self, values: list[ir.Value]) -> list[ir.Value]:
        """The graph's inputs whose contents, not only whose shapes, the values depend on."""
        nodes, _ = cone(values)
        read = {*values, *(each for node in nodes if node.op_type not in ("Shape", "Size") for each in operands(node))}
        return [value for value in self._build.graph.inputs if value in read]


def _may_be(dim: Dim, length: Dim) -> bool:
    """Whether the caller can make `dim` equal to `length`, however long that is."""
    return dim == length or (expr.as_atom(dim) is not None and not expr.mentions([dim], length))


def _as_proved(claims: MaskClaims, mask: Mask) -> MaskClaims:
    return replace(claims, premises=mask.premises, hidden=mask.hidden, left_out=mask.left_out)


def _paddings(claims: MaskClaims, mask: ir.Value) -> list[Padding]:
    """The ways in which `mask` may say which keys are padding."""
    if claims.analysis.shape(mask)[0] != 1 and claims.is_as_large(mask, 0) is not None:
        return []
    if claims.is_as_large(mask, 1) is None:
        return [Padding(mask)]
    return [Padding(mask, beyond=True), Padding(mask, beyond=False)]


def _forms(claims: MaskClaims, paddings: Sequence[Padding]) -> Iterator[Form]:
    options = [*paddings, None]
    if not claims.axes.lengths.are_aligned:
        yield from (Form(False, None, padding) for padding in options)
        return
    causal_options = [None] if claims.exact else options  # a causal form with padding leaves out its queries
    yield from (Form(True, None, padding) for padding in causal_options)
    if window := replace(claims, left_out=tuple(paddings[:1])).widest_reach():
        yield from (Form(True, window, padding) for padding in causal_options)
    if not claims.forced_causal:
        yield from (Form(False, None, padding) for padding in options)


def _plain(ladder: Sequence[MaskClaims], form: Form) -> Mask:
    """A form that is proved under the strongest premises, with the weakest that will do."""
    attempts = [(claims, marked) for claims in ladder for marked in _with_marks(form, claims.premises)]
    proved = (attempt for attempt in attempts[:-1] if attempt[0].is_plain(attempt[1]) is None)
    claims, form = next(proved, attempts[-1])
    hides = (form.padding.canonical(),) if form.padding else ()
    left_out = hides if form.causal else ()
    return Mask(*form, premises=claims.premises, left_out=left_out, hides=hides, proved=(_describe(form),))


def _with_marks(form: Form, premises: Premises) -> list[Form]:
    padding = form.padding
    if padding is None or padding.mask.dtype == ir.DataType.BOOL:
        return [form]
    if padding.mask in premises.binary:
        return [form._replace(padding=padding._replace(marks="binary"))]
    return [form, form._replace(padding=padding._replace(marks="one"))]


def _whole(ladder: Sequence[MaskClaims], paddings: Sequence[Padding], fed_whole: Sequence[ir.Value], hint: str) -> Mask:
    """What holds of a mask that becomes a whole bias. It is causal if the op's own causal mask changes nothing."""
    strongest = ladder[-1]
    for causal, hidden in product((True,) if strongest.forced_causal else (True, False), _DEPTHS):
        if isinstance(mask := _try_whole(replace(strongest, hidden=hidden), paddings, fed_whole, causal), _Obstacle):
            continue
        weaker = (_try_whole(replace(claims, hidden=hidden), paddings, fed_whole, causal) for claims in ladder[:-1])
        mask = next((each for each in weaker if isinstance(each, Mask)), mask)
        if causal:
            return mask
        obstacle = _try_whole(replace(strongest, hidden=hidden, explain=True), paddings, fed_whole, causal=True)
        return replace(mask, not_causal=obstacle.failure if isinstance(obstacle, _Obstacle) else None)
    obstacle = _try_whole(replace(strongest, explain=True), paddings, fed_whole, causal)
    assert isinstance(obstacle, _Obstacle)
    raise Miss(f"{obstacle.reason}: {obstacle.failure}", hint)


def _try_whole(
    claims: MaskClaims, paddings: Sequence[Padding], fed_whole: Sequence[ir.Value], causal: bool
) -> Mask | _Obstacle:
    """Where the caller feeds a mask for each query, a query from which that hides all keys counts as padding."""
    neutral = [{value: partial(_filled, number) for value in fed_whole} for number in ((0, 1) if fed_whole else (0,))]
    quick = [replace(claims, overrides=overrides, explain=False) for overrides in neutral]
    hidden = tuple(padding for padding in paddings if any(each.hides_padding(padding) is None for each in quick))
    hides = tuple(padding for padding in hidden if not fed_whole or claims.hides_padding(padding) is None)
    left_out = () if claims.exact else hidden
    claims = replace(claims, left_out=left_out)
    if failure := claims.adds_up():
        return _Obstacle(_FILL_MAY_SHOW, failure)
    failures = [_sees_no_key(replace(claims, overrides=overrides), hidden) for overrides in neutral]
    if all(failures) and failures[0]:
        return _Obstacle(_NO_KEY, failures[0])
    if causal and (failure := claims.hides_later_keys()):
        return _Obstacle("a query may see a later key", failure)
    proved = ["later keys are hidden"] if causal else []
    proved.append("only the mask that is fed can hide all keys from a query" if fed_whole else "every query sees a key")
    proved.append(_OWN_BIAS)
    return Mask(
        causal, premises=claims.premises, left_out=left_out, hides=hides, hidden=claims.hidden, proved=tuple(proved)
    )


def _obstacle_to_whole(claims: MaskClaims, paddings: Sequence[Padding]) -> _Obstacle | None:
    """For unaligned queries: each must see the first key, or all that are not padding."""
    if failure := claims.adds_up():
        return _Obstacle(_FILL_MAY_SHOW, failure)
    failure = claims.shows_a_key()
    if failure and all(claims.shows_real_keys(padding) for padding in paddings):
        return _Obstacle(_NO_KEY, failure)
    return None


def _sees_no_key(claims: MaskClaims, paddings: Sequence[Padding]) -> Failure | None:
    """Why a query that is not left out may see no key. In an encoder, those that are padding see the real ones."""
    failure = claims.shows_a_key()
    for padding in paddings if failure and claims.exact else ():
        if not (claims.shows_real_keys(padding) or replace(claims, left_out=(padding,)).shows_a_key()):
            return None
    return failure


def _filled(number: int, elements: Elements, value: ir.Value, _at: Index) -> Element:
    return elements.literal(number, elements.dtype(value))


def _describe(form: Form) -> str:
    conditions = ["is not later than the query"] if form.causal else []
    if form.window:
        conditions.append(f"is among the last {form.window}")
    if form.padding:
        conditions.append(f"is not padding in {form.padding.mask.name!r}")
    if not conditions:
        return "every key is seen, with no bias"
    return f"a key is seen, with no bias, exactly if it {' and '.join(conditions)}"
