"""Index tensors that are computed from the coordinates of a list's entries, and the way back from such an index."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, permutations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Symbol
from runtime.graph.facts import Index, op_name
from runtime.graph.views import with_axis
from runtime.ops.independence.flow import Reader
from runtime.ops.independence.formulas import formula_of

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def chosen(options: Sequence[Dim], choice: Dim) -> Dim:
    """`options[choice]` as one expression."""
    total = options[0]
    for number, (earlier, option) in enumerate(pairwise(options)):
        total = total + (option - earlier) * expr.clamp(choice - number, 2)
    return total


def entry_formula(read: Reader, slot: int) -> Dim | None:
    """The element of an output, if it is a known integer or truth value."""
    fact = read.step.analysis.facts[read.op.node.outputs[slot]]
    name = op_name(read.op.node)
    if fact.dtype not in _INDEX_TYPES:
        return None
    if name == "Concat":
        return _stacked(read)
    if name in ("And", "Div", "Equal", "Less", "Mod", "Where"):
        at = read.output_index()
        return integer_formula(
            name, [read.formula(each, read.broadcast(each, at, read.output_shape())) for each in read.slots()]
        )
    return formula_of(read, slot)


def _stacked(read: Reader) -> Dim | None:
    at = read.output_index()
    axis = read.op.axis(read.op.required("axis"), len(at))
    options = []
    for slot in read.slots():
        formula = read.formula(slot, with_axis(at, axis, 0)) if read.op.shape(slot)[axis] == 1 else None
        if formula is None:
            return None
        options.append(formula)
    return chosen(options, at[axis])


def integer_formula(name: str, operands: Sequence[Dim | None]) -> Dim | None:
    """Exporters spell a floor division, and an index from the back, with tests of the sign."""
    left, right = operands[:2]
    if name == "Where":
        return operands[1 if left else 2] if isinstance(left, int) else None
    if name == "And":
        return 0 if 0 in (left, right) else None
    if left is None or right is None:
        return None
    if name == "Less":
        return 0 if expr.nonnegative(left - right) else None
    if name == "Equal":
        return int(left == right) if isinstance(left - right, int) else None
    if not expr.nonnegative(left) or not expr.nonnegative(right - 1):
        return None
    return left // right if name == "Div" else left % right


def solved(formula: Dim | None, position: Dim, coordinates: Index) -> dict[Atom | None, Dim]:
    """What `formula == position` says of the coordinates. One that it leaves open stays a variable."""
    if not isinstance(formula, expr.Expr):
        return {}
    atom = expr.as_atom(formula)
    if formula in coordinates:
        return {atom: position}
    if isinstance(atom, Call) and atom.function == "floordiv":
        dividend, divisor = atom.args
        if isinstance(divisor, int) and dividend in coordinates:
            return {expr.as_atom(dividend): position * divisor + expr.index("remainder", divisor)}
    for outer, inner in permutations(coordinates, 2):
        variable = expr.as_atom(inner)
        if isinstance(variable, Symbol) and variable.end is not None and formula == outer * variable.end + inner:
            return {expr.as_atom(outer): position // variable.end, variable: position % variable.end}
    return {}
