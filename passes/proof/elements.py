"""One element of any tensor of a graph, in one case of a proof.

An element is a `bool`, a symbolic integer, or a `Real`. An op that has no rule gives an element of which nothing is
known but its type, so whatever is proved holds also where the graph could not be read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from passes.proof import reals
from passes.proof.cases import Case, Impossible, TooManyCases, each_case
from passes.proof.premises import Premises
from passes.proof.reals import Real
from passes.proof.tables import Table
from runtime.graph import expr
from runtime.graph.defaults import constant_tensor
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Op, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import broadcast_index

Element: TypeAlias = Any  # a bool, a Dim or a Real, as the tensor's type says
Rule: TypeAlias = Callable[["Elements", ir.Value, Index], Element]  # raises `Unknown` for a form that it cannot read

# What comes out of the network is taken to be finite, and small beside the number with which a mask hides a key.
MAX_ACTIVATION = 2000.0
_MAX_TABLE = 1 << 25  # elements


class Read(NamedTuple):
    value: ir.Value
    at: Index
    element: Element


@dataclass
class Subject:
    """The graph that proofs are about, with what all of their cases share."""

    analysis: Analysis
    rules: Mapping[str, Rule]
    is_activation: Callable[[ir.Value], bool]
    tables: dict[ir.Value, Table] = field(default_factory=dict)
    views: dict[tuple[ir.Value, Index], Index] = field(default_factory=dict)
    lemmas: dict[Hashable, list[Any] | None] = field(
        default_factory=dict
    )  # what rules have proved of whole tensors  # None if there were too many cases


class Elements:
    """`hints` are positions at which a minimum or a maximum over an axis is compared with that axis's element."""

    def __init__(
        self, subject: Subject, case: Case, premises: Premises, overrides: Mapping[ir.Value, Rule] | None = None
    ) -> None:
        self.subject = subject
        self.case = case
        self.premises = premises
        self.hints: list[Dim] = []
        self.unknowns: list[Read] = []  # of inputs, and of nodes that could not be read
        self.approximated: list[ir.Value] = []  # tensors that were read only in part, so a case may be spurious
        self._overrides = overrides or {}
        self._known: dict[tuple[ir.Value, Index], Element] = {}
        self._deferred: list[tuple[int, Callable[[], None]]] = []

    def dtype(self, value: ir.Value) -> ir.DataType:
        dtype = self.subject.analysis.facts[value].dtype
        if dtype is None or dtype.is_string():
            raise Unknown
        return dtype

    def shape(self, value: ir.Value) -> expr.Shape:
        return self.subject.analysis.shape(value)

    def op(self, value: ir.Value) -> Op:
        """The node that computes `value`."""
        node = value.producer()
        assert node is not None
        return self.subject.analysis.op(node)

    def read(self, value: ir.Value, at: Index) -> Element:
        """`at` must lie inside the tensor."""
        key = (value, tuple(at))
        if key not in self._known:
            self._known[key] = self._compute(*key)
        return self._known[key]

    def input(self, value: ir.Value, slot: int, at: Index) -> Element:
        """An element of an input of the node that computes `value`."""
        source = self.op(value).node.inputs[slot]
        assert source is not None
        return self.read(source, at)

    def operand(self, value: ir.Value, slot: int, at: Index) -> Element:
        """The element of that input which is broadcast to `value[at]`."""
        source = self.op(value).shape(slot)
        if all(dim == 1 for dim in source):
            return self.input(value, slot, (0,) * len(source))
        return self.input(value, slot, broadcast_index(at, self.shape(value), source))

    def literal(self, number: Any, dtype: ir.DataType) -> Element:
        if dtype == ir.DataType.BOOL:
            return bool(number)
        if dtype.is_floating_point():
            return reals.constant(number)
        return number if isinstance(number, expr.Expr) else int(number)

    def unknown(self, value: ir.Value, at: Index, make: Callable[[], Element] | None = None) -> Element:
        """Any element of the tensor's type, or what `make` gives; but the same one wherever the index is the same."""
        for earlier in self.unknowns:
            if earlier.value is value and all(map(self.case.are_equal, earlier.at, at)):
                return earlier.element
        element = make() if make else self._anything(value)
        self.unknowns.append(Read(value, at, element))
        return element

    def reads(self) -> list[Read]:
        """All the elements that have been read in this case."""
        return [Read(value, at, element) for (value, at), element in self._known.items()]

    def defer(self, assume_fact: Callable[[], None], cost: int = 0) -> None:
        """Keep a fact that splits the case until a claim is seen to need it. Those of a lower cost go first."""
        self._deferred.append((cost, assume_fact))

    def settle(self) -> None:
        """Assume the deferred facts. Raises `Impossible` as soon as they contradict the case."""
        while self._deferred:
            cheapest = min(self._deferred, key=lambda each: each[0])
            self._deferred.remove(cheapest)
            with suppress(Unknown):
                cheapest[1]()

    def lemma(self, key: Hashable, run: Callable[[Elements], Any]) -> list[Any]:
        """What `run` gives in all cases of a proof of its own. That is made once for each `key`."""
        key = (key, self.premises, tuple(self._overrides.items()))
        if key not in self.subject.lemmas:

            def afresh(case: Case) -> Any:
                return run(Elements(self.subject, case, self.premises, self._overrides))

            try:
                self.subject.lemmas[key] = list(each_case(afresh, self.premises.max_length))
            except TooManyCases:
                self.subject.lemmas[key] = None
        results = self.subject.lemmas[key]
        if results is None:
            raise TooManyCases
        return results

    def _anything(self, value: ir.Value) -> Element:
        dtype = self.dtype(value)
        origin = (value, len(self.unknowns))
        if dtype == ir.DataType.BOOL:
            return self.case.is_nonnegative(self.case.unknown(0, 1) - 1)
        if not dtype.is_floating_point():
            return self.case.unknown(int(dtype.min), int(dtype.max))
        if self.subject.is_activation(value):
            return Real(origin, -MAX_ACTIVATION, MAX_ACTIVATION, may_be_nan=False)
        return Real(origin)

    def _compute(self, value: ir.Value, at: Index) -> Element:
        fact = self.subject.analysis.facts[value]
        node = value.producer()
        if value in self._overrides:
            return self._overrides[value](self, value, at)
        if value.is_graph_input():
            return self._fed(value, at)
        if fact.contents is not None and fact.contents.dtype == object:
            return self._symbolic(value, fact.contents, at)
        if fact.contents is not None or node is None:
            return self._constant(value, at)
        try:
            if fact.view is not None:
                if (value, at) not in self.subject.views:
                    self.subject.views[value, at] = fact.view(at)
                return self.input(value, 0, self.subject.views[value, at])
            if op_name(node) in self.subject.rules:
                return self.subject.rules[op_name(node)](self, value, at)
        except Unknown:
            pass
        return self.unknown(value, at)

    def _fed(self, value: ir.Value, at: Index) -> Element:
        case = self.case
        dtype = self.dtype(value)
        if value in self.premises.consecutive:
            row_start = (*at[:-1], 0)
            return self.unknown(value, row_start, lambda: case.unknown(0, self.premises.max_length)) + at[-1]
        if value in self.premises.counts:
            return self.unknown(value, at, lambda: case.unknown(0, self.premises.max_length))
        if value in self.premises.binary:
            return self.unknown(value, at, lambda: self.literal(case.is_nonnegative(case.unknown(0, 1) - 1), dtype))
        return self.unknown(value, at)

    def _symbolic(self, value: ir.Value, contents: np.ndarray, at: Index) -> Element:
        """An element of a short vector of lengths."""
        offset = expr.ravel(at, contents.shape)
        items = [item if isinstance(item, expr.Expr) else int(item) for item in contents.flat]
        for position, item in enumerate(items):
            if not self.case.is_nonnegative(offset - position - 1):
                dtype = self.dtype(value)
                if dtype == ir.DataType.BOOL:
                    return not self.case.are_equal(item, 0)
                return reals.from_integer(self.case, item, dtype) if dtype.is_floating_point() else item
        raise Impossible

    def _constant(self, value: ir.Value, at: Index) -> Element:
        at = tuple(map(self.case.simplified, at))
        for position, extent in zip(at, self.shape(value), strict=True):
            self.case.assume_index(position, extent)
        whole = self._table(value)
        if whole is None:
            return self.unknown(value, at)
        table, index = whole.narrowed(at)
        entry = table.entry(self.case, index)
        dtype = self.dtype(value)
        if entry.formula is not None:
            return reals.from_integer(self.case, entry.formula, dtype) if dtype.is_floating_point() else entry.formula
        if entry.low == entry.high:
            return self.literal(entry.low, dtype)
        self.approximated.append(value)
        if dtype.is_floating_point():
            origin, negated = table.identity(index)
            if math.isnan(entry.low):
                return Real(origin, negated=negated)
            return Real(origin, entry.low, entry.high, may_be_nan=False, negated=negated)
        if dtype == ir.DataType.BOOL:
            return self.unknown(value, at)
        return self.unknown(value, at, lambda: self.case.unknown(int(entry.low), int(entry.high)))

    def _table(self, value: ir.Value) -> Table | None:
        if value not in self.subject.tables:
            array = self.subject.analysis.facts[value].constant
            if array is None and (tensor := constant_tensor(value)) is not None and tensor.size <= _MAX_TABLE:
                array = tensor.numpy()
            if array is None:
                return None
            self.subject.tables[value] = Table(array)
        return self.subject.tables[value]
