"""The frozen record of an attention's arithmetic: `softmax(scale * q k + terms) v`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from passes.axes import Place
from passes.log import Miss
from passes.probing import Lengths
from runtime.graph import expr
from runtime.graph.expr import Dim

MASKED = -1e4  # a bias this low hides a key: exp(-1e4) is 0 in float32 by a margin that no real score closes
HIDDEN = 0.99 * MASKED  # as bfloat16 rounds it, and a little less
STAYS = "none needed: the attention stays as it is"
REEXPORT = "export this attention as plain eager or SDPA attention, if the model allows it"
TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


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
    fill: float | None = None  # the score that such a key is given, if the graph says so
    is_floor: bool = False  # it is not added: lower scores are raised to it


@dataclass(frozen=True)
class Guard:
    """A condition under which probabilities or outputs are set to zero. `result` is the output after it."""

    condition: Place
    zero_when: bool
    result: Place | None = None
    scores: ir.Value | None = None  # the matmul of queries and keys
    probabilities: ir.Value | None = None  # the Softmax's result


@dataclass(frozen=True)
class Past:
    """The cache ports of an op that appends by itself."""

    key: ir.Value
    value: ir.Value
    present_key: ir.Value | None
    present_value: ir.Value | None


@dataclass(frozen=True)
class Joined:
    """Queries or keys that the original has only in `parts`, since it adds up one product for each."""

    value: ir.Value
    parts: tuple[ir.Value, ...]


@dataclass(frozen=True)
class Core:
    """With `past`, `key` and `value` hold only the new tokens, and are indexed by `s` instead of `t`.

    `value` and `output` are indexed by `channel`, which is `axes.d` if value heads have the size of key heads.
    """

    axes: Axes
    query: Place
    key: Place
    value: Place
    output: Place
    scale: float
    channel: Dim
    terms: tuple[Term, ...] = ()
    guards: tuple[Guard, ...] = ()
    softcap: float = 0.0
    sink: Place | None = None
    causal: bool = False  # whatever the terms say
    past: Past | None = None
    inner_heads: int = 1  # of scores laid out as `[batch, heads / inner_heads, queries, inner_heads, keys]`
    joined: tuple[Joined, ...] = ()

    def sources_of(self, value: ir.Value) -> tuple[ir.Value, ...]:
        """The values of the original that stand for `value`."""
        return next((each.parts for each in self.joined if each.value is value), (value,))

    def result(self, idle_guards: Collection[int]) -> Place:
        """The value to replace: after the guards that change no specified result."""
        output = self.output
        for index, guard in enumerate(self.guards):
            if index in idle_guards:
                output = guard.result or output
            elif guard.result is None:
                raise Miss("some probabilities of visible keys are set to zero after the Softmax", STAYS)
        return output

    def split_heads(self, place: Place) -> tuple[Place, list[Dim]]:
        """A place of the queries or the output, with `h` written as the two head axes of that layout."""
        outer = expr.index("ho", self.axes.heads // self.inner_heads)
        inner = expr.index("hi", self.inner_heads)
        return place.where(self.axes.h, outer * self.inner_heads + inner), [outer, inner]
