"""Recognise a rotary embedding by its algebra: each pair of channels is turned by one angle.

The graph's own cosines and sines are kept and handed to the fused node as tables with one row for each new token. So
scaled frequencies, frequencies that switch at long lengths and any source of positions stay exactly what they were.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from passes.attention.core import STAYS, Axes
from passes.axes import SIGNED, Place, earliest_whole, extent, follow, gather_axes, input_of, operand
from passes.builder import Builder
from passes.log import Miss
from passes.probing import Prober
from passes.proof.elements import Elements
from passes.proof.prover import Failure, Prover
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Op
from runtime.graph.views import with_axis
from runtime.ops.gqa import Geometry

_OPERATORS = ("RotaryEmbedding", f"{MICROSOFT}.RotaryEmbedding")
_PAIRS_MULTIPLE = 8  # what onnxruntime's kernels ask of the tables' width


@dataclass(frozen=True)
class Rotation:
    """`source` before rotation, and every use of the cosine and of the sine, indexed by `(b, s, pair)`."""

    source: Place
    pair: Dim
    interleaved: bool
    cosines: tuple[Place, ...]
    sines: tuple[Place, ...]


@dataclass(frozen=True)
class Rotary:
    """A rotary embedding that the fused node can apply. `cos` and `sin` are `[batch or 1, sequence, pairs]`."""

    query: Place
    key: Place
    cos: ir.Value
    sin: ir.Value
    channels: int
    interleaved: bool


class RotaryFinder:
    def __init__(self, build: Builder, prober: Prober) -> None:
        self._build = build
        self._analysis = build.analysis
        self._prober = prober
        self._prover = Prover(build.analysis, prober.is_activation)
        self._differences: dict[tuple[Place, ...], Failure | None] = {}

    def find(self, query: Place, key: Place, axes: Axes, kv: Dim, geometry: Geometry) -> Rotary | None:
        """None if there is no sign of a rotation. Raises `Miss` with the reason why one has to stay outside."""
        of_query = self._rotation(query, axes, axes.h, geometry.dtype)
        of_key = self._rotation(replace(key, factor=1.0), axes, kv, geometry.dtype)
        if of_query is None or of_key is None:
            if of_query or of_key:
                raise Miss("only one of the queries and the keys is rotated in pairs", STAYS)
            if self._looks_rotated(query, axes, geometry.dtype):
                raise Miss("it is not a rotation of pairs of channels, on a multiple of 16 channels", STAYS)
            return None
        self._require_agreement(of_query, of_key, axes)
        cos = self._table(of_query.cosines[0], axes, of_query.pair)
        sin = self._table(of_query.sines[0], axes, of_query.pair)
        # Without query_seqlens, which needs causal=1, onnxruntime gives the whole batch the first row's positions.
        if not geometry.causal and any(self._analysis.shape(table)[0] != 1 for table in (cos, sin)):
            raise Miss("each request has its own positions, which onnxruntime reads only under a causal mask", STAYS)
        (pairs,) = expr.fixed([extent(of_query.pair)])
        return Rotary(of_query.source, of_key.source, cos, sin, 2 * pairs, of_query.interleaved)

    def _looks_rotated(self, place: Place, axes: Axes, dtype: ir.DataType) -> bool:
        """Whether the first channel comes from the op, or is a sum of two products."""
        end = follow(self._analysis, place.where(axes.d, 0), rounding=dtype)[-1]
        if end.op not in ("Add", "Sub"):
            return end.op.endswith("RotaryEmbedding")
        return all(
            follow(self._analysis, operand(self._analysis, end, slot), SIGNED)[-1].op == "Mul" for slot in (0, 1)
        )

    def _rotation(self, place: Place, axes: Axes, head: Dim, dtype: ir.DataType) -> Rotation | None:
        """The rotation that makes `place`, which is indexed by `(b, head, s, d)`."""
        size = extent(axes.d)
        end = follow(self._analysis, place, rounding=dtype)[-1]
        if not isinstance(size, int) or size % (2 * _PAIRS_MULTIPLE):
            return None
        for pairs in range(size // 2, 0, -_PAIRS_MULTIPLE):
            for interleaved in (False, True):
                if rotation := self._try(end, axes, head, dtype, pairs, interleaved):
                    return rotation
        return None

    def _try(
        self, place: Place, axes: Axes, head: Dim, dtype: ir.DataType, pairs: int, interleaved: bool
    ) -> Rotation | None:
        pair = expr.index("pair", pairs)
        size = extent(axes.d)
        channels = [2 * pair, 2 * pair + 1] if interleaved else [pair, pair + pairs]
        if size != 2 * pairs:
            channels.append(2 * pairs + expr.index("rest", size - 2 * pairs))
        chains = [follow(self._analysis, place.where(axes.d, channel), rounding=dtype) for channel in channels]
        if chains[0][-1].op in _OPERATORS:
            found = self._from_operator(chains, channels, axes, head, pair)
        else:
            found = self._from_sums(chains[0][-1], chains[1][-1], head)
        if found is None:
            return None
        inputs, cosines, sines = found
        reads = [*inputs, *((chain, 2) for chain in chains[2:])]
        for start in reversed(inputs[0][0]):
            source = _over_channels(start, pair, channels[0], axes.d)
            if source is None or earliest_whole(self._analysis, [source], (axes.b, head, axes.s, axes.d)) is None:
                continue
            wanted = [source.where(axes.d, channel) for channel in channels]
            signs = [
                next((p.factor for p in chain if (p.value, p.at) == (source.value, wanted[part].at)), 0)
                for chain, part in reads
            ]
            if all(signs) and all(sign == 1 for sign in signs[4:]):
                tables = [
                    replace(table, factor=table.factor * sign)
                    for table, sign in zip((*cosines, *sines), signs, strict=False)
                ]
                return Rotation(source, pair, interleaved, tuple(tables[:2]), tuple(tables[2:]))
        return None

    def _from_sums(
        self, first: Place, second: Place, head: Dim
    ) -> tuple[list[tuple[list[Place], int]], list[Place], list[Place]] | None:
        """`first = x cos - y sin` and `second = y cos + x sin`: the chains to x, y, y, x, and their coefficients."""
        sums = [self._products(place, head) for place in (first, second)]
        if sums[0] is None or sums[1] is None:
            return None
        for (x, cos_a), (y, sin_a) in (sums[0], sums[0][::-1]):
            for (y_again, cos_b), (x_again, sin_b) in (sums[1], sums[1][::-1]):
                same = all((a[-1].value, a[-1].at) == (b[-1].value, b[-1].at) for a, b in ((x, x_again), (y, y_again)))
                gap = self._offset(y[-1]) - self._offset(x[-1])
                if same and x[-1].value is y[-1].value and gap != 0 and expr.nonnegative(gap):
                    minus_sin = replace(sin_a, factor=-sin_a.factor)
                    return [(x, 0), (y_again, 1), (x_again, 0), (y, 1)], [cos_a, cos_b], [sin_b, minus_sin]
        return None

    def _offset(self, place: Place) -> Dim:
        return expr.ravel(place.at, self._analysis.shape(place.value))

    def _products(self, place: Place, head: Dim) -> list[tuple[list[Place], Place]] | None:
        """For a sum of two products: the chain to each one's activation, and its coefficient."""
        if place.op not in ("Add", "Sub"):
            return None
        terms = [follow(self._analysis, operand(self._analysis, place, slot), SIGNED)[-1] for slot in (0, 1)]
        if any(term.op != "Mul" for term in terms):
            return None
        factors = [
            [
                follow(self._analysis, replace(operand(self._analysis, term, slot), factor=1.0), SIGNED)
                for slot in (0, 1)
            ]
            for term in terms
        ]
        signs = (terms[0].factor, -terms[1].factor if place.op == "Sub" else terms[1].factor)
        for slots in ((0, 0), (0, 1), (1, 0), (1, 1)):
            tables = [pair[1 - slot][-1] for pair, slot in zip(factors, slots, strict=True)]
            chains = [pair[slot] for pair, slot in zip(factors, slots, strict=True)]
            if chains[0][-1].value is chains[1][-1].value and not any(expr.mentions(t.at, head) for t in tables):
                return [
                    (c, replace(t, factor=t.factor * sign)) for c, t, sign in zip(chains, tables, signs, strict=True)
                ]
        return None

    def _from_operator(
        self, chains: Sequence[list[Place]], channels: Sequence[Dim], axes: Axes, head: Dim, pair: Dim
    ) -> tuple[list[tuple[list[Place], int]], list[Place], list[Place]] | None:
        """`chains` lead to the op's result from each of `channels`: both of a pair, and then any that is not turned."""
        build = self._build
        first = chains[0][-1]
        second = chains[1][-1]
        node = first.node
        op = self._analysis.op(node)
        cos, sin, positions = (2, 3, 1) if node.domain else (1, 2, 3)
        is_packed = len(op.shape()) == 3
        width = op.shape()[-1] // extent(head) if is_packed else op.shape()[-1]
        for chain, channel in zip(chains, channels, strict=True):
            at = (axes.b, axes.s, head * width + channel) if is_packed else (axes.b, head, axes.s, channel)
            if chain[-1].value is first.value and chain[-1].at != at:
                return None
        if second.value is not first.value or not _turns(op, extent(head), width, pair, channels[0] != pair):
            return None
        if op.shape(cos)[-1] != extent(pair) or (op.has(positions) and len(op.shape(positions)) != 2):
            return None
        tables = []
        for slot in (cos, sin):
            table = input_of(node, slot)
            table = build.op("Gather", table, input_of(node, positions)) if op.has(positions) else table
            tables.append(Place(table, (0 if self._analysis.shape(table)[0] == 1 else axes.b, axes.s, pair)))
        for chain in chains:
            if chain[-1].value is first.value:  # the op passes the remaining channels through
                chain += follow(self._analysis, replace(chain[-1], value=input_of(node, 0)))
        x, y = (follow(self._analysis, replace(place, value=input_of(node, 0))) for place in (first, second))
        return [(x, 0), (y, 1), (x, 0), (y, 1)], [tables[0]] * 2, [tables[1]] * 2

    def _require_agreement(self, query: Rotation, key: Rotation, axes: Axes) -> None:
        """Prove that queries and keys are turned alike, each pair by one cosine and one sine."""
        if (query.pair, query.interleaved) != (key.pair, key.interleaved):
            raise Miss("queries and keys pair their channels differently", STAYS)
        for uses in (query.cosines + key.cosines, query.sines + key.sines):
            places = tuple(dict.fromkeys(uses))
            if any(self._prober.is_activation(place.value) for place in places):
                raise Miss("its angles depend on the activations", STAYS)
            if places not in self._differences:
                shown = {"row": axes.b, "new token": axes.s, "pair": query.pair}
                self._differences[places] = self._prover.refute(partial(_are_equal, places), shown=shown)
            if failure := self._differences[places]:
                reason = "queries, keys and both channels of a pair are not proved to share their angle"
                raise Miss(f"{reason}: {failure}" if failure.counterexample else reason, STAYS)

    def _table(self, place: Place, axes: Axes, pair: Dim) -> ir.Value:
        """A coefficient as `[batch or 1, sequence, pairs]`."""
        build = self._build
        value = place.value
        at = place.at
        for axis, position in enumerate(place.at):
            step, start = expr.divide(position, pair)
            if isinstance(step, int) and isinstance(start, int) and step > 0:
                end = expr.minimum(start + step * extent(pair), self._analysis.shape(value)[axis])
                value = build.slice(value, axis, start, end, step)
                at = with_axis(at, axis, pair)
        found = gather_axes(build, Place(value, at), [[axes.b], [axes.s], [pair]])
        if found is None:
            shape = list(self._analysis.shape(place.value))
            raise Miss(f"its cosines or sines are only a part of {place.value.name!r}, of shape {shape}", STAYS)
        if self._analysis.shape(found)[1:] != (axes.lengths.sequence, extent(pair)):
            raise Miss("its angles are shared between tokens or between pairs of channels", STAYS)
        return found if place.factor == 1 else build.op("Neg", found)


def _turns(op: Op, heads: Dim, width: Dim, pair: Dim, interleaved: bool) -> bool:
    """Whether the op's attributes make it turn just these pairs, in each of `heads` heads of `width` channels."""
    channels = 2 * extent(pair)
    if op.attr("scale", 1.0) != 1.0 or op.attr("is_packed_batching", 0):
        return False
    if bool(op.attr("interleaved", 0)) != interleaved or (op.attr("rotary_embedding_dim", 0) or width) != channels:
        return False
    return op.attr("num_heads", 0) == heads or (
        op.attr("num_heads", 0) == 0 and (len(op.shape()) == 4 or width == channels)
    )


def _are_equal(places: Sequence[Place], elements: Elements) -> bool:
    if len(places) == 1:
        return True
    numbers = [elements.read(place.value, place.at) for place in places]
    signed = [number if place.factor > 0 else -number for place, number in zip(places, numbers, strict=True)]
    return len({number.identity for number in signed}) == 1


def _over_channels(place: Place, pair: Dim, channel: Dim, d: Dim) -> Place | None:
    """A place known at one channel of each pair, for every channel `d`."""
    moving = [axis for axis, position in enumerate(place.at) if expr.mentions([position], pair)]
    if len(moving) != 1 or expr.mentions([base := place.at[moving[0]] - channel], pair):
        return None
    return Place(place.value, with_axis(place.at, moving[0], base + d))
