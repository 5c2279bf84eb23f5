"""What the fusions say about padding, and what they are told in return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from passes.attention.mask_claims import Padding
from passes.log import Miss, Record
from passes.probing import Lengths
from runtime.graph import expr
from runtime.graph.expr import Dim

_UNPADDED = "if the inputs are never padded, pass --assume-unpadded"


@dataclass(frozen=True, kw_only=True)
class FusedRows:
    """How one fused attention treats padding."""

    node: ir.Node
    anchor: str
    lengths: Lengths
    slots: ir.Value | None  # of a static cache: where the new tokens go
    changes: tuple[Padding, ...]  # the result of a query that one of these marks may differ from the original's
    hides: Callable[[Padding], bool]  # whether no real query sees a key that this marks
    equal_pasts: tuple[Dim, ...] = ()  # lengths that a premise makes the same
    groups: int = 1  # the rows that the node has for each request, if groups of heads are folded into the batch

    @property
    def past(self) -> Dim:
        """The slot of the first new token. In a static cache that is data, for which a symbol stands."""
        if self.slots is None:
            return self.lengths.keys - self.lengths.sequence
        return expr.symbol(f"first of {self.slots.name}")


@dataclass(frozen=True)
class Leak:
    """A node through which the row of a padding token may reach a real token."""

    node: ir.Node
    reason: str
    is_unread: bool = False  # the proof has no rule for the node, and so neither shows the leak nor excludes it


class Demand(NamedTuple):
    """An attention is to keep the rows of padding tokens."""

    reason: str
    is_firm: bool  # if not, one that has no exact form is fused anyway, and the model refuses padding


def merged(demands: dict[str, Demand], more: dict[str, Demand]) -> dict[str, Demand]:
    """By anchor. An earlier demand stands, unless a firm one takes the place of one that is not."""
    stronger = {
        anchor: new for anchor, new in more.items() if anchor not in demands or new.is_firm > demands[anchor].is_firm
    }
    return demands | stronger


def fuse_as_demanded(demand: Demand | None, fuse: Callable[[bool], Record]) -> Record:
    """`fuse` is told whether the rows of padding must stay exact, and raises `Miss` if it cannot do it."""
    if demand is None:
        return fuse(False)
    try:
        return fuse(True)
    except Miss as miss:
        if demand.is_firm:
            raise Miss(f"{demand.reason}, and the op would change those rows: {miss.reason}", _UNPADDED) from None
    return fuse(False)
