"""Lists of routed tokens, and what is known of the values that have an axis along one.

Padding can change a list's length and every position in it. So an entry is known by its coordinates: the index, in the
tensor from which the list was made, of the element that it stands for. Marks and formulas are written in those.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from passes.axes import input_of, scalar_of
from passes.padding.marks import ANY_TOKEN, Marks, tokens_in
from passes.padding.shapes import Shapes
from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, op_name
from runtime.graph.inference import Analysis
from runtime.ops.independence.dependence import moved, own_index
from runtime.ops.independence.flow import Flow

EXACT_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)


@dataclass(frozen=True, kw_only=True)
class TokenList:
    name: str
    length: Dim
    coordinates: Index
    marks: Marks  # the tokens that decide whether an entry is there, and how it ranks among the others
    sort: ir.Node | None = None  # the TopK, if the list is a permutation

    def widened(self, width: int) -> TokenList:
        """The list in which each entry is followed by its copies, `width` in all."""
        name = f"{self.name} times {width}"
        coordinates = (*self.coordinates, expr.index(f"copy in {name}", width))
        return replace(self, name=name, length=self.length * width, coordinates=coordinates, sort=None)


class Listed(NamedTuple):
    """A value that has the entries of a list along one axis."""

    entries: TokenList
    axis: int


class Lists:
    """The lists of one graph."""

    def __init__(self, flow: Flow, shapes: Shapes) -> None:
        self.flow = flow
        self.shapes = shapes
        self.listed: dict[ir.Value, Listed] = {}
        self.positional: set[ir.Value] = set()  # those that hold positions in a list, or counts of its entries
        self.by_length: dict[Dim, TokenList] = {}  # those whose length is data
        self._facts = shapes.analysis.facts

    def of_elements(self, value: ir.Value, name: str) -> TokenList:
        """All elements of a tensor, in order."""
        shape = self.shapes.analysis.shape(value)
        coordinates = tuple(expr.index(f"c{axis} of {name}", extent) for axis, extent in enumerate(shape))
        marks = tokens_in(tuple(moved(each, shape, coordinates) for each in self.flow.dependences.get(value, ())))
        return TokenList(name=name, length=expr.product(shape), coordinates=coordinates, marks=marks)

    def part(self, whole: TokenList, name: str) -> TokenList:
        """Those entries that pass a test of their own data."""
        found = replace(whole, name=name, length=expr.symbol(f"{UNRESOLVED}entries of {name}"), sort=None)
        self.by_length[found.length] = found
        return found

    def enter(self, value: ir.Value, listed: Listed, marks: Marks = (), formula: Dim | None = None) -> None:
        self.listed[value] = listed
        self.flow.dependences[value] = tokens_in(listed.entries.marks + marks)
        if formula is not None:
            self.flow.formulas[value] = formula

    def enter_positional(self, value: ir.Value) -> None:
        self.positional.add(value)
        self.flow.dependences[value] = (ANY_TOKEN,)

    def holds_length(self, value: ir.Value) -> bool:
        """Whether a value is computed from the length of a list."""
        contents = self._facts[value].contents if self.by_length and value in self._facts else None
        if contents is None or contents.dtype != object:
            return False
        return any(expr.of_atom(symbol) in self.by_length for symbol in expr.symbols(*contents.flat))

    def source(self, value: ir.Value, at: Index | None = None, *, casts: bool = True) -> tuple[ir.Value, Index]:
        return source_of(self.shapes.analysis, value, at, casts=casts)

    def fill(self, value: ir.Value) -> float | None:
        return fill_of(self.shapes.analysis, value)


def source_of(
    analysis: Analysis, value: ir.Value, at: Index | None = None, *, casts: bool = True
) -> tuple[ir.Value, Index]:
    """Where an element comes from, through layout ops, and through casts that keep a small whole number."""
    at = own_index(analysis.shape(value)) if at is None else at
    while (node := value.producer()) is not None:
        fact = analysis.facts[value]
        if fact.view is not None:
            at = fact.view(at)
        elif not (casts and op_name(node) == "Cast" and fact.dtype in EXACT_TYPES):
            break
        value = input_of(node, 0)
    return value, at


def fill_of(analysis: Analysis, value: ir.Value) -> float | None:
    """The number that every element is, if there is one."""
    source, _ = source_of(analysis, value, casts=False)
    node = source.producer()
    if node is not None and op_name(node) == "ConstantOfShape":
        given = node.attributes.get_tensor("value")
        return 0.0 if given is None else float(given.numpy().item())
    return scalar_of(analysis, source)
