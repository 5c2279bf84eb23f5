"""Prove that an op erases the rows of padding tokens: by a factor of 0, a choice, or a fill that swallows them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from passes.attention.mask_claims import Padding, is_marked_real
from passes.padding.marks import slot_of
from passes.probing import Prober
from passes.proof import count_rules
from passes.proof.elements import Elements
from passes.proof.premises import Premises
from passes.proof.prover import RULES, Prover
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.graph.assumptions import Sizes
from runtime.graph.expr import Atom, Dim
from runtime.graph.facts import Index, op_name
from runtime.graph.walk import cone, operands
from runtime.ops.independence.dependence import Tokens
from runtime.ops.independence.flow import Reader

ERASING_OPS = ("Add", "Mul", "Where")
_SWALLOWS = -1e30  # adding an activation to this gives the same float32


class _Question(NamedTuple):
    """Does `control[at]` make the op ignore its input in `slot`, where `token` is padding and the `others` are not?"""

    op: str
    slot: int
    control: ir.Value
    at: Index
    token: Tokens
    others: tuple[Tokens, ...]


class Eraser:
    """`total` counts the tokens so far. `same` maps lengths to those that a premise makes them equal to."""

    def __init__(
        self, prober: Prober, padding: Padding, premises: Premises, total: Dim, same: Mapping[Atom, Dim]
    ) -> None:
        self._analysis = prober.analysis
        self._prober = prober
        self._prover = Prover(prober.analysis, lambda _: False, RULES | count_rules.RULES)
        self._padding = padding
        self._premises = premises
        self._total = total
        self._same = same
        self._answers: dict[Hashable, bool] = {}
        self._from_mask = {padding.mask}
        self.needs_exact_length = False  # whether a proof took the mask to be no longer than the tokens

    def note(self, node: ir.Node) -> None:
        """Called for each node that reads no changed row, in order."""
        if not self._from_mask.isdisjoint(operands(node)):
            self._from_mask.update(value for value in node.outputs if self._analysis.facts[value].contents is None)

    def remaining(self, read: Reader, slot: int, tokens: tuple[Tokens, ...]) -> tuple[Tokens, ...]:
        """Those `tokens` of the operand in `slot` that still count in the result."""
        name = op_name(read.op.node)
        other = 0 if name == "Where" else 1 - slot
        control = read.value(other)
        if other == slot or control not in self._from_mask:
            return tokens
        at = read.broadcast(other, read.output_index(), read.output_shape())
        for token in reversed(tokens):
            others = tuple(each for each in tokens if each != token)
            if self._answer(_Question(name, slot, control, at, token, others)):
                tokens = others
        return tokens

    def _answer(self, question: _Question) -> bool:
        if question not in self._answers:
            self._answers[question] = self._decide(question)
        return self._answers[question]

    def _decide(self, question: _Question) -> bool:
        if self._prober.is_activation(question.control):
            return False
        if self._is_proved(question, exact_length=False):
            return True
        columns = self._analysis.shape(self._padding.mask)[1]
        can_require = columns != self._total and expr.symbols(self._total) <= Sizes(self._analysis).holders.keys()
        if can_require and self._is_proved(question, exact_length=True):
            self.needs_exact_length = True
            return True
        return False

    def _equal_lengths(self, control: ir.Value) -> list[tuple[Dim, Dim]]:
        """Those that `control` is computed from. With one for each layer, a proof would grow with the model."""
        nodes, sources = cone([control])
        values = (*sources, *(node.outputs[0] for node in nodes))
        used = expr.symbols(*(dim for value in values for dim in self._analysis.facts[value].shape or ()))
        return [(expr.of_atom(length), self._same[length]) for length in sorted(used) if length in self._same]

    def _is_proved(self, question: _Question, *, exact_length: bool) -> bool:
        equal_lengths = self._equal_lengths(question.control)

        def claim(elements: Elements) -> bool:
            for length, other in equal_lengths:
                elements.case.assume_index(length - other, 1)
            if exact_length:
                elements.case.assume_index(elements.shape(self._padding.mask)[1] - self._total, 1)
            if not self._is_padding(elements, question.token):
                return True
            if any(self._is_padding(elements, each) for each in question.others):
                return True
            return _erases(elements, question)

        return self._prover.refute(claim, self._premises, explain=False) is None

    def _is_padding(self, elements: Elements, token: Tokens) -> bool:
        """A token that does not exist is not."""
        rows, columns = elements.shape(self._padding.mask)
        slot = slot_of(token)
        if not elements.case.is_nonnegative(slot) or not (rows == 1 or elements.case.is_index(token.row, rows)):
            return False
        if elements.case.is_nonnegative(slot - columns):
            return self._padding.beyond is False
        return not is_marked_real(elements, self._padding, token.row, slot)


def _erases(elements: Elements, question: _Question) -> bool:
    element = elements.read(question.control, question.at)
    if question.op == "Where":
        return bool(element) == (question.slot == 2)
    if not isinstance(element, Real):
        return question.op == "Mul" and elements.case.are_equal(element, 0)
    if question.op == "Mul":
        return element.is_constant and element.low == 0
    return element.is_at_most(_SWALLOWS)
