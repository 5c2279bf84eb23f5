"""Reductions over the keys to which later keys add nothing, as in a causal attention that is not fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis
from runtime.ops.independence.bounds import ZERO, Bounder, query_slot
from runtime.ops.independence.dependence import Dependence, Dependences, Tokens
from runtime.ops.independence.flow import Reader

_DISTANCE = expr.symbol("distance")  # between a query and a key


@dataclass(frozen=True)
class CausalKeys:
    """The keys up to the query in `slot`."""

    read: Reader
    slot: Dim
    skips_padding: bool  # a padded key adds nothing either

    def across(self, slot: int, at: Sequence[Dim], axis: int) -> Dependences:
        """The dependences of an input's elements at those keys."""
        key = self.slot - _DISTANCE
        found: list[Dependence] = [] if self.skips_padding else list(self.read.numbers(self.slot))
        for each in self.read.element(slot, with_axis(at, axis, key)):
            found.append(Tokens(each.row, self.slot) if isinstance(each, Tokens) and each.slot == key else each)
        return tuple(found)


def causal_keys(read: Reader, at: Sequence[Dim], axis: int) -> CausalKeys | None:
    """The keys that count in a reduction of the first input along `axis`, if none of them is later than the query."""
    query = query_slot(read, 0, tuple(at), axis)
    if query is None:
        return None
    if not _is_neutral(
        Bounder(read.flow), read, with_axis(at, axis, query + 1 + _DISTANCE), with_axis(at, axis, query)
    ):
        return None
    key = query - _DISTANCE
    earlier = with_axis(at, axis, key)
    reads_only_key = all(each.slot == key for each in read.element(0, earlier) if isinstance(each, Tokens))
    is_sum = read.op.node.op_type == "ReduceSum"
    skips_padding = (
        is_sum and reads_only_key and Bounder(read.flow, all_padding=True).of(read.value(0), earlier) == ZERO
    )
    return CausalKeys(read, query, skips_padding)


def _is_neutral(bounder: Bounder, read: Reader, later: tuple[Dim, ...], own: tuple[Dim, ...]) -> bool:
    """Whether the element at a `later` key changes nothing, given that at the query's `own` key."""
    value = read.value(0)
    match read.op.node.op_type:
        case "MatMul" | "ReduceSum":
            return bounder.of(value, later) == ZERO
        case "ReduceMax":
            return bounder.of(value, later).high <= bounder.of(value, own).low
        case "ReduceMin":
            return bounder.of(value, later).low >= bounder.of(value, own).high
        case "Softmax":
            return bounder.is_outweighed(value, later, own)
    return False
