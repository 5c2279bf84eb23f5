"""Classify a mask by proof: causal or not, its window, and what is left for the fused op to add to the scores.

The plain forms are tried first. A mask that is none of them is handed to the op whole, which is exact but slower.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from passes.attention.core import STAYS, Axes, Guard, Term
from passes.attention.mask_claims import MaskClaims, Padding
from passes.axes import Place, follow, gather_earliest, variables
from passes.builder import Builder, attribute_key
from passes.log import Miss
from passes.probing import Prober
from passes.proof.premises import FLOAT32_LENGTH, Premises
from passes.proof.prover import Failure, Prover
from runtime.graph.views import VIEWS
from runtime.graph.walk import cone, operands

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Mask:
    """What is left after `causal` and `window` is either the `padding` input, or a whole `bias`, or nothing."""

    causal: bool
    window: int | None = None
    padding: Padding | None = None
    bias: ir.Value | None = None
    premises: Premises = field(default_factory=Premises)
    proved: tuple[str, ...] = ()
    not_causal: Failure | None = None  # why it is not known to be causal
    not_plain: Failure | None = None  # why it needs a whole bias
    idle_guards: frozenset[int] = frozenset()  # those that touch only hidden keys and padding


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
            fills = [build.constant(fill, _FLOAT) for fill in (0, np.finfo(np.float32).min)]
            value = build.op("Where", value, *(fills if term.keep else fills[::-1]))
        value = build.cast(value, _FLOAT)
        if term.keep is None and term.place.factor != 1:
            value = build.op("Mul", value, build.constant(term.place.factor, _FLOAT))
        total = value if total is None else build.op("Add", total, value)
    return total or build.constant(np.zeros((1, 1, 1, 1)), _FLOAT)


class MaskReader:
    """Proves each distinct mask once."""

    def __init__(self, build: Builder, prober: Prober) -> None:
        self._build = build
        self._prober = prober
        self._prover = Prover(build.analysis, prober.is_activation)
        self._masks: dict[Hashable, Mask | Miss] = {}
        self._guards: dict[Hashable, bool] = {}

    def read(
        self, axes: Axes, terms: Sequence[Term], guards: Sequence[Guard], slots: ir.Value | None, causal: bool
    ) -> Mask:
        """`slots` says where a static cache is written. With `causal`, the op itself hides later keys."""
        if any(self._prober.is_activation(term.place.value) for term in terms):
            raise Miss("the mask depends on the activations", "none needed: a learned bias stays as it is")
        masks = [value for value in self._build.graph.inputs if self._prober.role(value) == "mask"]
        masks = [value for value in masks if len(self._build.facts[value].shape or ()) == 2]
        claims = MaskClaims(self._prover, self._build.analysis, axes, tuple(terms), slots, causal, tuple(masks))
        key = (axes, tuple(terms), slots, causal)
        if key not in self._masks:
            try:
                self._masks[key] = self._classify(claims)
            except Miss as miss:
                self._masks[key] = miss
        mask = self._masks[key]
        if isinstance(mask, Miss):
            raise mask
        idle = [index for index, guard in enumerate(guards) if self._is_idle(claims, mask, guard, key)]
        return replace(mask, idle_guards=frozenset(idle))

    def _classify(self, claims: MaskClaims) -> Mask:
        inputs = self._data_inputs([term.place.value for term in claims.terms])
        ladder = list(self._premises(claims, inputs))
        not_plain = None
        for premises in ladder:
            for causal, window, padding in self._plain_forms(claims, premises, inputs):
                failure = claims.is_plain(premises, causal=causal, window=window, padding=padding)
                if failure is None:
                    proved = (_describe(causal, window, padding),)
                    return Mask(causal, window, padding, premises=premises, proved=proved)
                not_plain = not_plain or failure
        is_fed_whole = any(len(self._build.facts[value].shape or ()) > 2 for value in inputs)
        return replace(self._whole(claims, ladder, is_fed_whole), not_plain=not_plain)

    def _premises(self, claims: MaskClaims, inputs: list[ir.Value]) -> Iterator[Premises]:
        """From the weakest to the strongest."""
        premises = Premises() if claims.slots is None else self._static_premises(claims, claims.slots)
        yield premises
        numeric = [mask for mask in claims.masks if mask in inputs and mask.dtype != ir.DataType.BOOL]
        if numeric:
            premises = replace(premises, binary=frozenset(numeric))
            yield premises
        yield replace(premises, max_length=FLOAT32_LENGTH)

    def _static_premises(self, claims: MaskClaims, slots: ir.Value) -> Premises:
        """Those under which the new tokens are written one after another, as the fused op writes them."""
        whole = Place(slots, variables(self._build.analysis.shape(slots)))
        inputs = frozenset(value for value in self._data_inputs([slots]) if value not in claims.masks)
        origin = follow(self._build.analysis, whole, VIEWS)[-1]
        while origin.op == "Cast":
            origin = follow(self._build.analysis, replace(origin, value=operands(origin.node)[0]), VIEWS)[-1]
        tried = [Premises(counts=inputs)]
        if origin.value in inputs and origin.at:
            tried.append(Premises(counts=inputs - {origin.value}, consecutive=frozenset([origin.value])))
        for premises in tried:
            failure = claims.writes_in_order(premises)
            if failure is None:
                return premises
        raise Miss(f"the static cache may not be written in one run: {failure}", "export with a growing cache")

    def _plain_forms(
        self, claims: MaskClaims, premises: Premises, inputs: list[ir.Value]
    ) -> Iterator[tuple[bool, int | None, Padding | None]]:
        paddings: list[Padding | None] = []
        for mask in claims.masks:
            if mask in inputs and mask in premises.binary:
                paddings.append(Padding(mask, "binary"))
            elif mask in inputs:
                paddings += [Padding(mask, "nonzero"), Padding(mask, "one")]
        paddings.append(None)
        yield from ((True, None, padding) for padding in paddings)
        if window := claims.widest_reach(premises):
            yield from ((True, window, padding) for padding in paddings)
        if not claims.forced_causal:
            yield from ((False, None, padding) for padding in paddings)

    def _whole(self, claims: MaskClaims, ladder: list[Premises], is_fed_whole: bool) -> Mask:
        """The mask as a whole bias; with the op's own causal mask if that is proved to change nothing.

        Where the caller feeds a mask for each query, a query from which that hides all keys counts as padding.
        """
        bias = total_bias(self._build, claims.terms, claims.axes)
        not_causal = None
        obstacle = ""
        for causal in (True,) if claims.forced_causal else (True, False):
            for premises in ladder:
                if causal and (failure := claims.hides_later_keys(premises)):
                    not_causal = not_causal or failure
                elif failure := claims.adds_up(premises):
                    obstacle = obstacle or f"a key that is filled in as hidden may be seen after all: {failure}"
                elif not is_fed_whole and (failure := claims.shows_a_key(premises)):
                    obstacle = obstacle or f"a query may see no key, and then averages all of them: {failure}"
                else:
                    proved = ["later keys are hidden"] if causal else []
                    proved += [] if is_fed_whole else ["every query sees a key"]
                    return Mask(
                        causal,
                        bias=bias,
                        premises=premises,
                        proved=(*proved, "the op adds the graph's own bias"),
                        not_causal=None if causal else not_causal,
                    )
        raise Miss(obstacle, STAYS)

    def _is_idle(self, claims: MaskClaims, mask: Mask, guard: Guard, mask_key: Hashable) -> bool:
        condition = guard.condition
        key = (mask_key, guard.zero_when, condition.at, self._structure(condition.value))
        if key not in self._guards:
            self._guards[key] = claims.spares_visible_keys(mask.premises, guard) is None
        return self._guards[key]

    def _structure(self, value: ir.Value) -> Hashable:
        """Equal for values that two layers compute alike, each from the results of its own matmuls and Softmax."""
        node = value.producer()
        if node is None or not self._prober.is_activation(value):
            return value
        if node.op_type in ("MatMul", "Einsum", "Softmax"):
            return node.op_type, self._build.facts[value].shape
        return node.op_type, attribute_key(node.attributes.values()), tuple(map(self._structure, operands(node)))

    def _data_inputs(self, values: list[ir.Value]) -> list[ir.Value]:
        """The graph's inputs whose contents, not only whose shapes, the values depend on."""
        nodes, _ = cone(values)
        read = {*values, *(each for node in nodes if node.op_type not in ("Shape", "Size") for each in operands(node))}
        return [value for value in self._build.graph.inputs if value in read]


def _describe(causal: bool, window: int | None, padding: Padding | None) -> str:
    conditions = ["is not later than the query"] if causal else []
    if window:
        conditions.append(f"is among the last {window}")
    if padding:
        conditions.append(f"is not padding in {padding.mask.name!r}")
    if not conditions:
        return "every key is seen, with no bias"
    return f"a key is seen, with no bias, exactly if it {' and '.join(conditions)}"
