"""The node that picks each token's experts, and the ways in which reading on from it can fail."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from passes.axes import input_of
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import op_name
from runtime.graph.inference import Analysis
from runtime.graph.walk import used_output

STAYS = "none needed: the experts stay as they are, and are slower"


class Inexpressible(Miss):
    """These are experts, and the op cannot compute them."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, STAYS)


class Unreadable(Miss):
    """The proof cannot go on. The value may be no sum of experts at all."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, STAYS)


@dataclass(frozen=True)
class Choice:
    """A TopK or an ArgMax over a last axis of fixed size. A token's picks are distinct, and each has a slot."""

    node: ir.Node
    scores: ir.Value
    picks: ir.Value
    token_shape: Shape
    experts: int
    slots: int

    @cached_property
    def tokens(self) -> Dim:
        return expr.product(self.token_shape)

    @cached_property
    def pairs(self) -> Dim:
        return self.tokens * self.slots

    @cached_property
    def token(self) -> Dim:
        """This and the next two are the variables in which a mixture is described."""
        return expr.index("token", self.tokens)

    @cached_property
    def slot(self) -> Dim:
        return expr.index("slot", self.slots)

    @cached_property
    def expert(self) -> Dim:
        return expr.index("expert", self.experts)


def choice_at(analysis: Analysis, node: ir.Node) -> Choice | None:
    name = op_name(node)
    if name not in ("TopK", "ArgMax"):
        return None
    op = analysis.op(node)
    scores = op.fact(0)
    picks = used_output(node, 1 if name == "TopK" else 0)
    if picks is None or not scores.shape or scores.dtype is None or not scores.dtype.is_floating_point():
        return None
    experts = scores.shape[-1]
    slots = 1 if name == "ArgMax" else (analysis.facts[picks].shape or (None,))[-1]
    is_last_axis = op.axis(op.attr("axis", -1 if name == "TopK" else 0)) == len(scores.shape) - 1
    if not is_last_axis or not isinstance(experts, int) or not isinstance(slots, int) or experts < 2 or slots < 1:
        return None
    return Choice(node, input_of(node, 0), picks, scores.shape[:-1], experts, slots)
