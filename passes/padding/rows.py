"""What the fusions say about padding, and what they are told in return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from passes.attention.mask_claims import Padding
from passes.log import Miss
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


def not_exact(leak: str, miss: Miss) -> Miss:
    """The miss of an attention that had to keep the rows of padding tokens, because of `leak`."""
    return Miss(f"{leak}, and the op would change those rows: {miss.reason}", _UNPADDED)
