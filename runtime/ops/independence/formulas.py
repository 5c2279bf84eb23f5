"""Elements that are known integers: positions, slots and lengths, as expressions in the element's index."""

from __future__ import annotations

import operator
from collections.abc import Callable

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import op_name
from runtime.ops.independence.dependence import own_index
from runtime.ops.independence.flow import Reader

_EXACT_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": expr.minimum,
    "Max": expr.maximum,
}


def formula_of(read: Reader, slot: int) -> Dim | None:
    """The element of the node's output in `slot`, at its own index."""
    fact = read.step.analysis.facts[read.op.node.outputs[slot]]
    name = op_name(read.op.node)
    if fact.dtype not in _EXACT_TYPES or not read.op.has(0) or not read.flow.may_have_formula(read.value(0)):
        return None
    if fact.view is not None:
        return read.formula(0, fact.view(read.output_index(slot)))
    return _RULES[name](read) if name in _RULES else None


def operand_formulas(read: Reader) -> list[Dim] | None:
    """Those of an elementwise op, if all are known."""
    if not all(read.flow.may_have_formula(read.value(slot)) for slot in read.slots()):
        return None
    found = []
    for slot in read.slots():
        formula = read.formula(slot, read.broadcast(slot, read.output_index(), read.output_shape()))
        if formula is None:
            return None
        found.append(formula)
    return found


def _arithmetic(read: Reader) -> Dim | None:
    operands = operand_formulas(read)
    if operands is None or len(operands) != 2:
        return None
    return _ARITHMETIC[read.op.node.op_type](*operands)


def _cast(read: Reader) -> Dim | None:
    return read.formula(0, read.output_index())


def _range(read: Reader) -> Dim | None:
    start = read.formula(0, own_index(read.op.shape(0)))
    step = read.formula(2, own_index(read.op.shape(2)))
    if start is None or step is None:
        return None
    return start + read.output_index()[0] * step


def _cumulative_sum(read: Reader) -> Dim | None:
    at = read.output_index()
    term = read.formula(0, at)
    if not isinstance(term, int) or read.op.attr("reverse", 0):
        return None
    axis = read.op.axis(read.op.values(1)[0])
    return term * (at[axis] + 1 - read.op.attr("exclusive", 0))


def _reduce(read: Reader) -> Dim | None:
    """A sum of equal terms, or the extreme of terms that rise or fall evenly. No axis may be empty."""
    shape = read.op.shape()
    at = own_index(shape)
    result = read.formula(0, at)
    if result is None:
        return None
    axes = read.op.reduced_axes()
    for axis in axes:
        if shape[axis] == 1:
            continue
        slope, rest = expr.divide(result, at[axis])
        if not isinstance(slope, int) or expr.mentions([rest], at[axis]) or not expr.nonnegative(shape[axis] - 1):
            return None
        if read.op.node.op_type != "ReduceSum":
            extreme = max if read.op.node.op_type == "ReduceMax" else min
            result = rest + extreme(slope, 0) * (shape[axis] - 1)
        elif slope == 0:
            result = rest * shape[axis]
        else:
            return None
    pairs = zip(map(expr.as_atom, at), unreduced_index(read, axes), strict=True)
    return expr.substitute(result, {atom: position for atom, position in pairs if atom is not None})


def unreduced_index(read: Reader, axes: list[int]) -> list[Dim]:
    """The index into the input of a reduction, with 0 along the reduced axes."""
    at = list(read.output_index())
    if len(at) < len(read.op.shape()):
        for axis in axes:
            at.insert(axis, 0)
    return at


_RULES: dict[str, Callable[[Reader], Dim | None]] = {
    "Cast": _cast,
    "CastLike": _cast,
    "CumSum": _cumulative_sum,
    "Range": _range,
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceSum"), _reduce),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
}
