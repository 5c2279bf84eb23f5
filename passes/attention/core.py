"""The frozen record of an attention's arithmetic: `softmax(scale * q k + terms) v`."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from passes.axes import Place
from passes.probing import Lengths
from runtime.graph import expr
from runtime.graph.expr import Dim

MASKED = -1e4  # a bias this low hides a key: exp(-1e4) is 0 in float32 by a margin that no real score closes


@dataclass(frozen=True)
class Axes:
    """Index variables for the batch, the head, the query, the key and the channel."""

    b: Dim
    h: Dim
    s: Dim
    t: Dim
    d: Dim
    lengths: Lengths
    heads: int

    @classmethod
    def of(cls, batch: Dim, heads: int, sequence: Dim, keys: Dim, head_size: Dim) -> Axes:
        extents = {"b": batch, "h": heads, "s": sequence, "t": keys, "d": head_size}
        found = {name: expr.index(name, extent) for name, extent in extents.items()}
        return cls(**found, lengths=Lengths(batch, sequence, keys), heads=heads)

    @property
    def scores(self) -> list[list[Dim]]:
        return [[self.b], [self.h], [self.s], [self.t]]


@dataclass(frozen=True)
class Term:
    """Added to the scores. With `keep`, a condition instead: the key is hidden where it differs from `keep`."""

    place: Place
    keep: bool | None = None


@dataclass(frozen=True)
class Guard:
    """A condition under which probabilities or outputs are set to zero. `result` is the output after it."""

    condition: Place
    zero_when: bool
    result: Place | None = None


@dataclass(frozen=True)
class Past:
    """The cache ports of an op that appends by itself."""

    key: ir.Value
    value: ir.Value
    present_key: ir.Value | None
    present_value: ir.Value | None


@dataclass(frozen=True)
class Core:
    """With `past`, `key` and `value` hold only the new tokens, and are indexed by `s` instead of `t`."""

    axes: Axes
    query: Place
    key: Place
    value: Place
    output: Place
    scale: float
    terms: tuple[Term, ...] = ()
    guards: tuple[Guard, ...] = ()
    softcap: float = 0.0
    sink: Place | None = None
    causal: bool = False  # whatever the terms say
    past: Past | None = None
