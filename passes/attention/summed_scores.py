"""Scores that are a sum of products, `q1 k1 + q2 k2`, are the one product `[q1, q2] [k1, k2]`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import onnx_ir as ir

from passes.attention.core import Axes, Core, Joined, Term
from passes.attention.products import CONTRACTIONS, factors_of
from passes.axes import SCALED, Place, extent, follow, gather_axes, storage_order
from passes.builder import Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS


class _Product(NamedTuple):
    query: Place
    key: Place
    d: Dim
    scale: float


def with_one_product(build: Builder, core: Core) -> Core:
    """`core` as it is, unless another product of queries and keys is added to its scores before any are hidden."""
    axes = core.axes
    if core.softcap or core.inner_heads != 1 or not core.scale:
        return core
    added = takewhile(lambda term: term.keep is None and not term.is_floor, core.terms)
    dtype = build.facts[core.query.value].dtype
    found = {index: each for index, term in enumerate(added) if (each := _product(build.analysis, term, axes, dtype))}
    if not found:
        return core
    products = [_Product(core.query, core.key, axes.d, core.scale), *found.values()]
    factors = [each.scale / core.scale for each in products]
    query = _join(build, axes, axes.s, [(each.query, each.d) for each in products], factors)
    key = _join(build, axes, axes.t, [(each.key, each.d) for each in products], [1.0] * len(products))
    if query is None or key is None:
        return core
    d = expr.index("d", sum(extent(each.d) for each in products))
    return replace(
        core,
        axes=replace(axes, d=d),
        query=Place(query.value, (axes.b, axes.h, axes.s, d)),
        key=Place(key.value, (axes.b, axes.h, axes.t, d)),
        terms=tuple(term for index, term in enumerate(core.terms) if index not in found),
        joined=(query, key),
    )


def _product(analysis: Analysis, term: Term, axes: Axes, dtype: ir.DataType | None) -> _Product | None:
    """The term as a product, in the type of the first, of something of the query and something of the key."""
    end = follow(analysis, term.place, SCALED)[-1]
    if end.op not in CONTRACTIONS or analysis.facts[end.value].dtype != dtype:
        return None
    with suppress(Miss):
        left, right, d = factors_of(analysis, end, "d")
        query, key = (right, left) if expr.mentions(left.at, axes.t) else (left, right)
        if expr.mentions(query.at, axes.h) and expr.mentions(key.at, axes.t) and isinstance(extent(d), int):
            return _Product(query, key, d, end.factor)
    return None


def _join(
    build: Builder, axes: Axes, token: Dim, parts: Sequence[tuple[Place, Dim]], factors: Sequence[float]
) -> Joined | None:
    """The parts side by side, as `[batch, heads, tokens, channels]`. None if one depends on another axis."""
    sources = []
    pieces = []
    for (place, d), factor in zip(parts, factors, strict=True):
        layout = (axes.b, axes.h, token, d)
        chain = follow(build.analysis, place, VIEWS)
        source = next((each for each in reversed(chain) if storage_order(build.analysis, each, layout)), None)
        piece = gather_axes(build, source, [[axis] for axis in layout]) if source else None
        dtype = build.facts[place.value].dtype
        if source is None or piece is None or dtype is None:
            return None
        if factor != 1:
            piece = build.op("Mul", piece, build.constant(factor, dtype))
        sources.append(source.value)
        pieces.append(build.expand(piece, [extent(axis) for axis in layout]))
    return Joined(build.concat(pieces, 3), tuple(sources))
