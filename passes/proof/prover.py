"""Prove a claim about the elements of tensors, for all sizes and all inputs, or say why that fails.

A claim is a Python function. It reads elements at symbolic indices and returns whether they are as they should be:

    def hides_the_future(elements):
        elements.case.assume(key - query - 1)
        return elements.read(bias, (query, key)).is_at_most(-1e4)

    failure = prover.refute(hides_the_future)

Wherever the graph or the claim compares two integers, the proof splits into cases, and the claim must hold in each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import onnx_ir as ir

from passes.proof import arithmetic_rules, indexing_rules, pick_rules, reduction_rules
from passes.proof.cases import Case, TooManyCases, each_case
from passes.proof.elements import Element, Elements, Rule, Subject
from passes.proof.premises import Premises
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.graph.expr import Dim, Symbol
from runtime.graph.facts import Unknown
from runtime.graph.inference import Analysis

Result = TypeVar("Result")
Claim = Callable[[Elements], bool]
RULES: dict[str, Rule] = {**arithmetic_rules.RULES, **indexing_rules.RULES, **pick_rules.RULES, **reduction_rules.RULES}
_FAILURES_SEARCHED = 6  # for one that has a counterexample
_NO_PREMISES = Premises()


@dataclass(frozen=True)
class Failure:
    """Why a claim is not proved: a counterexample, or a node that could not be read, or else only `note`."""

    counterexample: Mapping[str, int | float] = field(default_factory=dict)
    unread: ir.Value | None = None
    note: str = "the proof cannot decide it"

    def __str__(self) -> str:
        if self.counterexample:
            return "for example at " + ", ".join(f"{name} = {number}" for name, number in self.counterexample.items())
        if self.unread is None:
            return self.note
        if (node := self.unread.producer()) is None:
            return f"the proof cannot read the constant {self.unread.name!r}"
        return f"the proof cannot read {node.op_type} node {node.name!r}"


class Prover:
    def __init__(
        self, analysis: Analysis, is_activation: Callable[[ir.Value], bool], rules: Mapping[str, Rule] = RULES
    ) -> None:
        self._subject = Subject(analysis, rules, is_activation)

    def cases(
        self,
        run: Callable[[Elements], Result],
        premises: Premises = _NO_PREMISES,
        overrides: Mapping[ir.Value, Rule] | None = None,
    ) -> Iterator[tuple[Elements, Result]]:
        """What `run` gives in each case. `overrides` says how to read some tensors, in place of their nodes.

        Raises `TooManyCases`, and `Unknown` if a tensor that `run` itself reads has no known type.
        """

        def with_elements(case: Case) -> tuple[Elements, Result]:
            elements = Elements(self._subject, case, premises, overrides)
            return elements, run(elements)

        return each_case(with_elements, premises.max_length)

    def refute(
        self,
        claim: Claim,
        premises: Premises = _NO_PREMISES,
        *,
        shown: Mapping[str, Dim] | None = None,
        overrides: Mapping[ir.Value, Rule] | None = None,
        explain: bool = True,
    ) -> Failure | None:
        """None if the claim is proved. `shown` names the numbers that a counterexample gives, besides the inputs.

        Without `explain`, the first case that fails ends the proof, and no counterexample is searched for.
        """

        def settled(elements: Elements) -> bool:
            holds = claim(elements)
            if not holds:
                elements.settle()
            return holds

        failures: list[Failure] = []
        try:
            for elements, holds in self.cases(settled, premises, overrides):
                if holds:
                    continue
                if not explain:
                    return Failure()
                failures.append(_explained(elements, shown or {}))
                if failures[-1].counterexample or len(failures) == _FAILURES_SEARCHED:
                    break
        except (TooManyCases, RecursionError):
            failures.append(Failure(note="the proof has too many cases"))
        except Unknown:
            failures.append(Failure(note="a type or a shape that the proof needs is not known"))
        return max(failures, key=lambda each: (bool(each.counterexample), each.unread is not None), default=None)


def _explained(elements: Elements, shown: Mapping[str, Dim]) -> Failure:
    for value, _, _ in reversed(elements.unknowns):
        if not value.is_graph_input():
            return Failure(unread=value)
    if elements.approximated:
        return Failure(unread=elements.approximated[-1])
    indices = [position for read in elements.unknowns for position in read.at]
    integers = [read.element for read in elements.unknowns if isinstance(read.element, expr.Expr)]
    values = elements.case.example([*shown.values(), *indices, *integers])
    if values is None:
        return Failure()
    example: dict[str, int | float] = {name: _integer(number, values) for name, number in shown.items()}
    for value, at, element in elements.unknowns:
        index = ", ".join(str(_integer(position, values)) for position in at)
        number = _number(element, values)
        if number is None:
            return Failure(note=f"it depends on the numbers in input {value.name!r}")
        example[f"{value.name}[{index}]"] = number
    return Failure() if elements.case.has_guessed else Failure(example)


def _integer(number: Dim, values: Mapping[Symbol, int]) -> int:
    return int(expr.fixed([expr.substitute(number, values)])[0])


def _number(element: Element, values: Mapping[Symbol, int]) -> int | float | None:
    if isinstance(element, Real):
        return element.low if element.is_constant else None
    return _integer(element, values)
