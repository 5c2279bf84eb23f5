"""The ops of which a delta rule may be made, computed without rounding.

Those are sums, products, quotients, `Exp` of a sum of decays, and moves that no data steers. Any other op on data,
such as a clamp, a comparison or `Tanh`, ends the proof unless it is idle.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from passes.recurrence import residues
from passes.recurrence.excerpt import unproved
from passes.recurrence.moves import MOVES
from passes.recurrence.residues import PRIME
from runtime.graph.facts import Op, Unknown, op_name
from runtime.graph.op_table import ELEMENTWISE, elementwise_row

_HIDDEN = -1e8  # an exponent this low is a mask, and no sum of the decays that the proof draws


class Kind(IntEnum):
    CONSTANT = 0  # no operand reaches it
    DECAY = 1  # linear in the decays, which are small integers in float64
    RESIDUE = 2


@dataclass(frozen=True)
class Tensor:
    array: np.ndarray
    kind: Kind = Kind.CONSTANT
    roundings: Mapping[ir.DataType, ir.Node] = field(default_factory=dict)  # the narrowing Casts on the way here


def holds(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether one float type has every number of another."""
    return wide == narrow or wide.bitwidth > narrow.bitwidth


def residues_of(tensor: Tensor) -> np.ndarray:
    if tensor.kind == Kind.RESIDUE:
        return tensor.array
    if not np.isfinite(tensor.array).all():
        raise Unknown
    return residues.of_floats(tensor.array)


def combined(
    tensors: Sequence[Tensor], function: Callable[[list[np.ndarray]], np.ndarray], kind: Kind = Kind.CONSTANT
) -> Tensor:
    """Apply a function with integer coefficients, in the most general kind among `tensors` and `kind`."""
    kind = max(kind, *(tensor.kind for tensor in tensors))
    arrays = [residues_of(tensor) if kind == Kind.RESIDUE else tensor.array for tensor in tensors]
    roundings = {dtype: node for tensor in tensors for dtype, node in tensor.roundings.items()}
    return Tensor(np.asarray(function(arrays)), kind, roundings)


def _linear(tensors: Sequence[Tensor], function: Callable[[list[np.ndarray]], np.ndarray]) -> Tensor:
    result = combined(tensors, function)
    return replace(result, array=result.array % PRIME) if result.kind == Kind.RESIDUE else result


def _bilinear(a: Tensor, b: Tensor, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Tensor:
    if a.kind + b.kind <= Kind.DECAY:
        return combined([a, b], lambda arrays: function(*arrays))
    if function is np.multiply:
        return combined([a, b], lambda arrays: arrays[0] * arrays[1] % PRIME, Kind.RESIDUE)
    return combined([a, b], lambda arrays: residues.contract(function, *arrays), Kind.RESIDUE)


def _divide(_op: Op, inputs: Sequence[Tensor]) -> Tensor:
    dividend, divisor = inputs
    if dividend.kind == Kind.DECAY and divisor.kind == Kind.CONSTANT:
        return replace(dividend, array=dividend.array / divisor.array)
    if not divisor.array.all():
        raise Unknown
    return combined(inputs, lambda arrays: arrays[0] * residues.inverse(arrays[1]) % PRIME, Kind.RESIDUE)


def _exp(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    (tensor,) = inputs
    hidden = tensor.array <= _HIDDEN
    exponents = np.where(hidden, 0, tensor.array)
    if tensor.kind != Kind.DECAY or not ((exponents == np.rint(exponents)) & (exponents < -_HIDDEN)).all():
        raise unproved(op.node, "takes something other than a sum of decays")
    return Tensor(np.where(hidden, 0, residues.exp(exponents)), Kind.RESIDUE, tensor.roundings)


def _reduce_sum(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    axes = tuple(op.reduced_axes())
    return _linear(inputs[:1], lambda arrays: arrays[0].sum(axes, keepdims=bool(op.attr("keepdims", 1))))


def _cumulative_sum(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    axis = op.axis(op.values(1)[0])

    def run(arrays: list[np.ndarray]) -> np.ndarray:
        terms = arrays[0]
        sums = np.flip(np.flip(terms, axis).cumsum(axis), axis) if op.attr("reverse", 0) else terms.cumsum(axis)
        return sums - terms if op.attr("exclusive", 0) else sums

    return _linear(inputs[:1], run)


def einsum_labels(op: Op) -> tuple[list[str], str]:
    """Those of each input and of the output, with a digit for each axis of an ellipsis."""
    left, arrow, output = op.required("equation").replace(" ", "").partition("->")
    inputs = []
    widest = ""
    for slot, labels in enumerate(left.split(",")):
        count = len(op.shape(slot)) - len(labels.replace("...", ""))
        digits = "".join(str(axis) for axis in reversed(range(count)))
        widest = max(widest, digits, key=len)
        inputs.append(labels.replace("...", digits))
    if not arrow:
        output = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return inputs, output.replace("...", widest)


def _einsum(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    labels, output = einsum_labels(op)
    numbers = {label: number for number, label in enumerate(dict.fromkeys("".join(labels)))}

    def product(terms: Sequence[str], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        of_a, of_b, of_result = ([numbers[label] for label in term] for term in terms)
        return np.asarray(np.einsum(a, of_a, b, of_b, of_result))

    result = Tensor(np.ones(()))
    held = ""
    for slot, tensor in enumerate(inputs):
        later = output + "".join(labels[slot + 1 :])
        kept = "".join(label for label in dict.fromkeys(later) if label in held + labels[slot])
        result = _bilinear(result, tensor, partial(product, (held, labels[slot], kept)))
        held = kept
    return result


def _cast(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    tensor = inputs[0]
    dtype = op.dtype(1) if op.has(1) else ir.DataType(op.required("to"))
    if tensor.kind == Kind.CONSTANT:
        return constant(tensor.array.astype(dtype.numpy()), dtype)
    if not dtype.is_floating_point():
        raise unproved(op.node, f"rounds to {dtype.name.lower()}")
    if holds(dtype, op.dtype()):
        return tensor
    return replace(tensor, roundings={**tensor.roundings, dtype: op.node})


def _clamp(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Idle if no finite number of the type lies outside the limits."""
    largest = float(op.dtype().max)
    data = [tensor for tensor in inputs if tensor.kind != Kind.CONSTANT]
    limits = [tensor.array for tensor in inputs if tensor.kind == Kind.CONSTANT]
    if op.node.op_type == "Clip":
        is_idle = data[0] is inputs[0] and not op.node.attributes
        signs = [sign for slot, sign in ((1, -1), (2, 1)) if op.has(slot)]
    else:
        is_idle = all(limit.size == 1 and limit.ndim <= data[0].array.ndim for limit in limits)
        signs = [1 if op.node.op_type == "Min" else -1] * len(limits)
    if (
        is_idle
        and len(data) == 1
        and all((sign * limit >= largest).all() for sign, limit in zip(signs, limits, strict=True))
    ):
        return data[0]
    raise unproved(op.node, "clamps data, and is not shown to be idle")


_Rule = Callable[[Op, Sequence[Tensor]], Tensor]
_RULES: dict[str, _Rule] = {
    "Add": lambda _op, inputs: _linear(inputs, lambda arrays: arrays[0] + arrays[1]),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clamp,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Einsum": _einsum,
    "Exp": _exp,
    "MatMul": lambda _op, inputs: _bilinear(inputs[0], inputs[1], np.matmul),
    "Max": _clamp,
    "Min": _clamp,
    "Mul": lambda _op, inputs: _bilinear(inputs[0], inputs[1], np.multiply),
    "Neg": lambda _op, inputs: _linear(inputs, lambda arrays: -arrays[0]),
    "ReduceSum": _reduce_sum,
    "Sub": lambda _op, inputs: _linear(inputs, lambda arrays: arrays[0] - arrays[1]),
    "Sum": lambda _op, inputs: _linear(inputs, lambda arrays: reduce(np.add, arrays)),
}
POLYNOMIAL_OPS = frozenset({*MOVES, *(name for name, rule in _RULES.items() if rule is not _clamp)})


def constant(array: np.ndarray, dtype: ir.DataType) -> Tensor:
    return Tensor(np.asarray(array).astype(np.float64 if dtype.is_floating_point() else dtype.numpy()))


def _of_constants(op: Op, arrays: list[np.ndarray]) -> np.ndarray | None:
    """The ops that make indices and masks."""
    name = op_name(op.node)
    if name == "Range":
        return np.arange(*(array.item() for array in arrays))
    if name == "ConstantOfShape":
        fill = op.attr("value", ir.tensor(np.zeros(1, np.float32)))
        return constant(np.full(op.values(0), fill.numpy().reshape(())), fill.dtype).array
    if name == "Clip" and not op.node.attributes:
        return np.clip(arrays[0], *(op.values(slot)[0] if op.has(slot) else None for slot in (1, 2)))
    row = elementwise_row(name, op.attr)
    if row is None or ELEMENTWISE[row].attributes or row == "Where":
        return None
    function = ELEMENTWISE[row].numpy
    return np.asarray(function(arrays[0]) if len(arrays) == 1 and name != "Sum" else reduce(function, arrays))


def apply(op: Op, inputs: Mapping[int, Tensor]) -> list[Tensor]:
    """`op` has the facts of `inputs`, which are keyed by slot. Raises `Unknown` for a form that it cannot compute."""
    name = op_name(op.node)
    tensors = list(inputs.values())
    if name in ("Shape", "Size"):
        dims = np.array(op.shape()[op.attr("start", 0) : op.attr("end")], np.int64)
        return [Tensor(dims if name == "Shape" else np.asarray(dims.prod()))]
    if name in MOVES:
        return _move(op, [inputs[slot] for slot in MOVES[name].moved_slots(op)])
    if all(tensor.kind == Kind.CONSTANT for tensor in tensors):
        array = _of_constants(op, [tensor.array for tensor in tensors])
        if array is not None:
            return [Tensor(array)]
        if name in ("Clip", "Div", "Exp"):
            raise Unknown
    if name not in _RULES:
        raise unproved(op.node, "is not a sum, a product or an exponential, and is not shown to be idle")
    return [_RULES[name](op, tensors)]


def _move(op: Op, tensors: Sequence[Tensor]) -> list[Tensor]:
    results: list[np.ndarray] = []

    def run(arrays: list[np.ndarray]) -> np.ndarray:
        results.extend(MOVES[op.node.op_type].run(op, arrays))
        return results[0]

    first = combined(tensors, run)
    return [replace(first, array=np.asarray(array)) for array in results]
