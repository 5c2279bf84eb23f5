"""What the expression of a masked score tells about a row: from which key on the mask hides them all.

A score itself is taken to be finite and far from the ends of its type, as it is in the proofs of the compiler.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.op_table import ELEMENTWISE
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, apply

_ABSORBING = -1e38  # adding a score to a number below this leaves it as it is
_MAX_FACTOR = 1e12  # by which a score can be multiplied and stay one
_FAR = 1 << 30  # beyond every position
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


class Tail(NamedTuple):
    """From key `start` on, an expression is the constant `value`. `start` may lie outside the row."""

    value: Scalar
    start: Scalar


class RowMask:
    """`masked` is computed from `score`, the element of a row at the index variable `key`."""

    def __init__(self, masked: Scalar, *, score: Scalar, key: Dim) -> None:
        self._masked = masked
        self._score = score
        self._key = key
        self._tails: dict[Scalar, Tail | None] = {}

    def hidden_tail(self) -> Tail | None:
        """The last keys, if they all have one value, which no other key's is below."""
        tail = self._tail(self._masked)
        if tail is None or math.isnan(tail.value.data):
            return None
        fills = self._fills(self._masked)
        is_least = fills is not None and _is_absorbing(tail.value.data) and tail.value.data <= min(fills, default=0)
        return tail if tail.value.data == -math.inf or is_least else None

    def only_hides(self) -> bool:
        """Whether every element is a score, or a constant that does not depend on one."""
        return self._fills(self._masked) is not None

    def _is_score(self, value: Scalar) -> bool:
        return self._fills(value) == frozenset()

    def _has_score(self, value: Scalar) -> bool:
        return self._score in scalar.walk(value)

    def _constants(self, value: Scalar) -> frozenset[float] | None:
        """All that an expression can be, if it only chooses between constants."""
        if value.op == "constant":
            return frozenset([value.data])
        if value.op != "Where" or self._has_score(value.args[0]):
            return None
        first, second = map(self._constants, value.args[1:])
        return None if first is None or second is None else first | second

    def _fills(self, value: Scalar) -> frozenset[float] | None:
        """The constants that an expression can be where it is not a score. None if it can be anything else."""
        if value is self._score:
            return frozenset()
        if (constants := self._constants(value)) is not None:
            return constants if all(map(_is_absorbing, constants)) else None
        if value.op == "Where" and not self._has_score(value.args[0]):
            first, second = map(self._fills, value.args[1:])
            return None if first is None or second is None else first | second
        if value.op == "round":
            return frozenset() if self._is_score(value.args[0]) else None
        for slot in {"Add": (0, 1), "Mul": (0, 1), "Div": (0,)}.get(value.op, ()):
            others = self._constants(value.args[1 - slot])
            if others is None or not self._is_score(value.args[slot]):
                continue
            if value.op != "Add":
                return frozenset() if all(1 / _MAX_FACTOR < abs(each) < _MAX_FACTOR for each in others) else None
            return others - {0.0} if all(map(_is_absorbing, others - {0.0})) else None
        return None

    def _tail(self, value: Scalar) -> Tail | None:
        if value not in self._tails:
            self._tails[value] = self._find_tail(value)
        return self._tails[value]

    def _find_tail(self, value: Scalar) -> Tail | None:
        if value.op == "constant":
            return Tail(value, scalar.dim(0))
        if value.op in _COMPARISONS and (compared := self._compared(value)):
            return compared
        tails = list(map(self._tail, value.args))
        known = [tail for tail in tails if tail]
        if value.op in ("And", "Or"):
            deciding = [tail for tail in known if tail.value.data == (value.op == "Or")]
            if deciding:
                return Tail(deciding[0].value, reduce(partial(apply, "Min"), (tail.start for tail in deciding)))
        if value.op == "Where" and tails[0]:
            chosen = tails[1 if tails[0].value.data else 2]
            return chosen and Tail(chosen.value, _latest([tails[0], chosen]))
        if value.op == "Where" and tails[1] and tails[2] and tails[1].value is tails[2].value:
            return Tail(tails[1].value, _latest(known))
        if value.op == "Add" and len(known) == 1 and _is_absorbing(known[0].value.data):
            return known[0] if any(map(self._is_score, value.args)) else None
        if not known or len(known) < len(tails):
            return None
        return _folded(value, known)

    def _compared(self, comparison: Scalar) -> Tail | None:
        """Of a comparison of a multiple of the key's number with something else."""
        left, right = comparison.args
        if left.kind != "i":
            return None
        dims = [scalar.as_dim(side) for side in comparison.args]
        slope, rest = expr.divide((dims[0] or 0) - (dims[1] or 0), self._key)
        # The left side less the right is `slope * key + offset`.
        offset = scalar.dim(rest)
        if dims[0] is None:
            offset = offset + _near(left)
        if dims[1] is None:
            offset = offset - _near(right)
        if not isinstance(slope, int) or slope == 0 or scalar.mentions(offset, self._key) or dims == [None, None]:
            return None
        asks_greater = comparison.op.startswith("Greater")
        result = asks_greater == (slope > 0)
        # The result is settled once `abs(slope) * key` reaches this. Where equal sides give it too, that is sooner.
        needed = offset if slope < 0 else scalar.dim(0) - offset
        if comparison.op.endswith("OrEqual") != result:
            needed = needed + scalar.dim(1)
        start = apply("Div", apply("Max", needed, scalar.dim(0)) + scalar.dim(abs(slope) - 1), scalar.dim(abs(slope)))
        return Tail(scalar.constant(result, "b"), start)


def _is_absorbing(number: float) -> bool:
    return number <= _ABSORBING


def _near(number: Scalar) -> Scalar:
    """It compares with every position as `number` does, and sums with it do not overflow."""
    return apply("Max", apply("Min", number, scalar.constant(_FAR, "i")), scalar.constant(-_FAR, "i"))


def _latest(tails: Iterable[Tail]) -> Scalar:
    return reduce(partial(apply, "Max"), (tail.start for tail in tails))


def _folded(value: Scalar, operands: list[Tail]) -> Tail | None:
    """Of an op whose operands all have a tail."""
    first = operands[0].value
    if value.op in ELEMENTWISE:
        result = apply(value.op, *(tail.value for tail in operands))
    elif value.op == "round":
        result = scalar.cast(first, value.data)
    elif value.op == "convert":
        result = scalar.convert(first, value.kind)
    else:
        return None
    return Tail(result, _latest(operands))
