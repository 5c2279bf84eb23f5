"""Leaving out the keys at the end of a request that its bias hides from every query."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.op_table import REDUCTIONS
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.rows import Rows, add_reduce

_MIN_KEYS = 129  # fewer are one tile, so counting them would save nothing
# Beside a key with a bias of at least _SHOWN, one with at most _HIDDEN has no weight. The latter is float16's lowest.
_SHOWN = -1e3
_HIDDEN = -65504.0


class KeyCounts(NamedTuple):
    last_keys: Tensor  # of each request, before its padding
    unbiased_keys: Callable[[Dim], Scalar]  # how many of a request's first keys have a bias of 0


def count_keys(ctx: LoweringContext, last_keys: Tensor, bias: Tensor, keys: Dim) -> KeyCounts | None:
    """Add a kernel that reads the bias, if that is the same for all of a request's heads and queries.

    All queries are still computed, those of padding too. The attentions that share a bias share the kernel.
    """
    program = ctx.program
    batch, sequence, _ = ctx.shape
    shape = (batch, bias.shape[1], sequence, keys)
    b, h, s, t = (expr.index(name, extent) for name, extent in zip("bhst", shape, strict=True))
    varies = any(scalar.mentions(bias.broadcast((b, h, s, t), shape), index) for index in (h, s) if index != 0)
    if varies or program.bound(keys) < _MIN_KEYS:
        return None

    def last_key(request: Dim) -> Scalar:
        return last_keys.reshaped((request,), (batch,))

    def term(at: Index) -> Scalar:
        """A request has two maxima: of the keys that it needs, and of the keys from the first with a bias on."""
        request, which, key = at
        value = bias.broadcast((request, 0, 0, key), shape)
        is_hidden = apply("LessOrEqual", value, scalar.constant(_HIDDEN))
        is_ignored = apply("Or", is_hidden, apply("Less", last_key(request), scalar.dim(key)))
        is_shown = apply("GreaterOrEqual", value, scalar.constant(_SHOWN))
        up_to = apply("Where", is_shown, scalar.dim(key + 1), scalar.dim(keys))  # one in between asks for all keys
        needed = apply("Where", is_ignored, scalar.dim(0), up_to)
        biased = apply("Where", apply("Equal", value, scalar.constant(0)), scalar.dim(0), scalar.dim(keys - key))
        return apply("Where", scalar.less(which, 1), needed, biased)

    rows = Rows((batch, 2, keys), [2])
    element = rows.reader(term)
    maxima = ctx.values.key_counts.get(element)
    if maxima is None:
        maxima = program.scratch(last_keys.dtype, rows.count)
        ctx.values.key_counts[element] = maxima
        maximum = REDUCTIONS["ReduceMax"]
        add_reduce(program, rows, label="keys before padding", element=element, out=maxima, reduction=maximum)

    def trimmed(at: Index) -> Scalar:
        """A request that is all padding keeps all its keys."""
        count = scalar.load(maxima, 2 * at[0])
        last = last_key(at[0])
        return apply("Where", apply("Less", scalar.dim(0), count), apply("Min", count - scalar.dim(1), last), last)

    def unbiased_keys(request: Dim) -> Scalar:
        return scalar.dim(keys) - scalar.load(maxima, 2 * request + 1)

    return KeyCounts(Tensor((batch,), last_keys.dtype, trimmed), unbiased_keys)
