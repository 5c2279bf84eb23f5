"""Recognise how a top-k reaches an attention: as marks in its mask, or as the rows that its keys are gathered from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from passes.attention.core import STAYS, Axes, Core
from passes.axes import MOVES, SCALED, Place, extent, follow, gather_earliest, group_size, input_of, operand
from passes.builder import INT64, Builder
from passes.log import Miss
from passes.probing import Prober
from passes.proof.pick_rules import fill_of, top_k_axis
from passes.proof.premises import MAX_LENGTH
from passes.sparse.scores import mixes
from runtime.graph import expr
from runtime.graph.expr import Call, Dim
from runtime.graph.facts import Index, Unknown
from runtime.graph.op_table import ELEMENTWISE
from runtime.graph.views import VIEWS, with_axis
from runtime.graph.walk import ancestors, cone, operands

INT32 = ir.DataType.INT32
_BY_ELEMENT = (*ELEMENTWISE, "Cast", "Clip")
_GATHERS = ("Gather", "GatherElements", "GatherND")


@dataclass(frozen=True)
class Picks:
    """Chosen keys: `indices[b, s, m] * block + r - shift` for each `r < block`. A negative index first gains `wrap`.

    `indices` are int32. `source` is where the graph has them, indexed by `slot` for `m`. Where `groups` of heads have
    picks of their own, `b` counts the groups of all requests.
    """

    indices: ir.Value
    source: Place
    slot: Dim
    wrap: Dim = 0
    block: int = 1
    shift: Dim = 0
    distinct: bool = False
    groups: int = 1


@dataclass(frozen=True)
class Marks:
    """A tensor of a mask that equals `off`, except at its picks. There it holds `on`, if that is known."""

    value: ir.Value
    picks: Picks
    off: ir.Value
    on: float | None = None
    adds_up: bool = False  # it holds `on` once for each time that a key is picked


@dataclass(frozen=True)
class Ungathered:
    """An attention over all rows of its caches, and the `picks` that it gathers from them, if it does.

    `value_row` is not `t` where the model gives its two caches' lengths different names, since no op relates them.
    """

    core: Core
    picks: Picks | None
    value_row: Dim


class Opaque(Exception):
    """A mask depends on the activations otherwise than through a list of picks."""


class SelectionFinder:
    def __init__(self, build: Builder, prober: Prober) -> None:
        self._build = build
        self._analysis = build.analysis
        self._prober = prober
        self._selected: dict[ir.Value, bool] = {}

    def is_selected(self, value: ir.Value) -> bool:
        """Whether a TopK decides a value with no matmul in between, as it does not after a mixture of experts."""
        for node in cone([value], self._selected)[0]:
            inherits = not self._mixes(node) and any(self._selected.get(each) for each in operands(node))
            self._selected.update(dict.fromkeys(node.outputs, node.op_type == "TopK" or inherits))
        return self._selected.get(value, False)

    def scores_behind(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """The nearest matmuls that some values are computed from. The check puts random numbers in their place."""

        def is_matmul(value: ir.Value) -> bool:
            return (node := value.producer()) is not None and self._mixes(node)

        def earlier(value: ir.Value) -> list[ir.Value]:
            return operands(node) if (node := value.producer()) is not None and not is_matmul(value) else []

        return list(dict.fromkeys(each for value in values for each in ancestors(value, earlier) if is_matmul(each)))

    def marks(self, places: Sequence[Place], axes: Axes, key: Dim) -> tuple[Marks, ...]:
        """All the ways in which the activations reach `places`, which are indexed by `key`. Raises `Opaque`."""
        found = []
        queue = list(places)
        for start in queue:
            place = follow(self._analysis, replace(start, factor=1.0))[-1]
            if not self.is_selected(place.value) and not self._prober.is_activation(place.value):
                continue
            if place.op in _BY_ELEMENT:
                earlier = self._operands(place)
            elif place.op == "ScatterElements":
                found.append(self._scattered(place, axes, key))
                earlier = [replace(place, value=found[-1].off)]
            elif place.op in ("ReduceSum", "ReduceMax"):
                found.append(self._compared(place, axes, key))
                earlier = []
            else:
                raise Opaque
            queue += [each for each in earlier if each not in queue]
        return tuple(dict.fromkeys(found))

    def head_groups(self, places: Sequence[Place], axes: Axes) -> int:
        """A guess at how many groups of heads select keys of their own, for a mask whose picks are not known."""
        ends = []
        queue = list(places)
        for start in queue:
            place = follow(self._analysis, replace(start, factor=1.0))[-1]
            if not self.is_selected(place.value):
                continue
            if place.op in _BY_ELEMENT:
                queue += [each for each in self._operands(place) if each not in queue]
            else:
                ends.append(place)
        return axes.heads // group_size(axes.h, *ends)

    def _operands(self, place: Place) -> list[Place]:
        return [operand(self._analysis, place, slot) for slot, value in enumerate(place.node.inputs) if value]

    def ungathered(self, core: Core) -> Ungathered:
        if not self.is_selected(core.key.value):
            return Ungathered(core, None, core.axes.t)
        key_end = follow(self._analysis, core.key, SCALED)[-1]
        value_end = follow(self._analysis, core.value)[-1]
        if key_end.op not in _GATHERS or value_end.op not in _GATHERS:
            raise Miss("keys or values are changed after they are selected", STAYS)
        key, picks, row = self._gather(key_end, core.axes)
        value, value_picks, value_row = self._gather(value_end, core.axes)
        if picks.indices is not value_picks.indices:
            raise Miss("keys and values are gathered from different rows", STAYS)
        axes = replace(core.axes, t=row, lengths=replace(core.axes.lengths, keys=extent(row)))
        return Ungathered(replace(core, axes=axes, key=key, value=value), picks, value_row)

    def _mixes(self, node: ir.Node) -> bool:
        return mixes(node) and self._prober.is_activation(node.outputs[0])

    def _uncast(self, place: Place, through: Iterable[str] = VIEWS) -> Place:
        """Where an index comes from, before casts that cannot change a position in a tensor."""
        while (place := follow(self._analysis, place, set(through))[-1]).op == "Cast":
            if self._build.facts[place.value].dtype not in (INT32, INT64):
                return place
            place = operand(self._analysis, place, 0)
        return place

    def _counted(self, place: Place) -> Dim | None:
        """The number at a place, if its tensor only counts, within the range of int32."""
        place = self._uncast(place, MOVES)
        fact = self._build.facts[place.value]
        if fact.dtype not in (INT32, INT64):
            return None
        if place.op == "Range":
            start, _, step = (self._build.facts[value].contents for value in operands(place.node))
            if start is None or step is None or step.item() != 1:
                return None
            first = start.item()
        elif fact.constant is not None and fact.constant.size and (np.diff(fact.constant.reshape(-1)) == 1).all():
            first = int(fact.constant.item(0))
        else:
            return None
        if abs(expr.terms(first).get((), 0)) >= MAX_LENGTH:
            return None
        return first + expr.ravel(place.at, self._analysis.shape(place.value))

    def _picks(self, place: Place, axes: Axes, slot: Dim, wrap: Dim) -> Picks | None:
        """`place` is indexed by `slot`, and should be by nothing else but the batch, the head and the query."""
        build = self._build
        members = group_size(axes.h, follow(self._analysis, place, VIEWS)[-1])
        groups = axes.heads // members
        group = expr.index("group", groups)
        by_group = [[group]] if groups > 1 else []
        indices = gather_earliest(build, place.where(axes.h, group * members), [[axes.b], *by_group, [axes.s], [slot]])
        dtype = build.facts[place.value].dtype
        if indices is None or dtype is None or not dtype.is_integer():
            return None
        distinct = self._is_top_k(self._uncast(place), slot)
        batch = axes.lengths.batch
        each = (axes.lengths.sequence, extent(slot))
        full = build.expand(build.cast(indices, INT32), (batch, groups, *each) if by_group else (batch, *each))
        rows = build.reshape(full, (batch * groups, *each))
        return Picks(rows, place, slot, 0 if distinct else wrap, distinct=distinct, groups=groups)

    def _is_top_k(self, place: Place, slot: Dim) -> bool:
        """Whether `slot` runs over the indices that a TopK gives for one row."""
        if place.op != "TopK" or place.value is not place.node.outputs[1]:
            return False
        axis = top_k_axis(self._analysis.op(place.node))
        return place.at[axis] == slot and not expr.mentions(with_axis(place.at, axis, 0), slot)

    def _spread(self, picks: Picks | None, position: Dim, key: Dim) -> Picks:
        """The picks of a tensor in which `key` reads the element at `position`."""
        block = 1
        atom = expr.as_atom(position)
        if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.args[1], int):
            position = atom.args[0]
            block = atom.args[1]
        if picks is None or not self._build.can_compute(position - key):
            raise Opaque
        return replace(picks, block=block, shift=position - key)

    def _scattered(self, place: Place, axes: Axes, key: Dim) -> Marks:
        op = self._analysis.op(place.node)
        before, indices, updates = operands(place.node)
        axis = op.axis(op.attr("axis", 0))
        if with_axis(op.shape(1), axis, 0) != with_axis(op.shape(), axis, 0):
            raise Opaque
        slot = expr.index("m", op.shape(1)[axis])
        picks = self._picks(Place(indices, with_axis(place.at, axis, slot)), axes, slot, op.shape()[axis])
        marks = Marks(place.value, self._spread(picks, place.at[axis], key), before)
        update = fill_of(self._analysis, updates)
        reduction = op.attr("reduction", "none")
        if reduction == "none":
            return replace(marks, on=update)
        if update is None or reduction not in ("add", "max") or fill_of(self._analysis, before) != 0:
            return marks
        return replace(marks, on=update, adds_up=True) if reduction == "add" else replace(marks, on=max(update, 0.0))

    def _compared(self, place: Place, axes: Axes, key: Dim) -> Marks:
        """A sum or a maximum over the picks, of a one-hot or of a comparison with each key's number."""
        analysis = self._analysis
        op = analysis.op(place.node)
        if len(op.reduced_axes()) != 1:
            raise Opaque
        (axis,) = op.reduced_axes()
        if place.op == "ReduceMax" and not expr.nonnegative(op.shape()[axis] - 1):  # that of no picks is not 0
            raise Opaque
        slot = expr.index("m", op.shape()[axis])
        at = (*place.at[:axis], slot, *place.at[axis + bool(op.attr("keepdims", 1)) :])
        hits = follow(analysis, Place(input_of(place.node, 0), at), VIEWS)[-1]
        while hits.op == "Cast":  # every type holds 0 and 1
            hits = follow(analysis, operand(analysis, hits, 0), VIEWS)[-1]
        picks = self._one_hot(hits, axes, slot, key) if hits.op == "OneHot" else self._equal(hits, axes, slot, key)
        return Marks(place.value, picks, filled(self._build, place.value, 0), 1.0, place.op == "ReduceSum")

    def _one_hot(self, hits: Place, axes: Axes, slot: Dim, key: Dim) -> Picks:
        op = self._analysis.op(hits.node)
        numbers = op.fact(2).constant
        if numbers is None or numbers.tolist() != [0, 1]:
            raise Opaque
        axis = op.axis(op.attr("axis", -1), len(hits.at))
        indices = Place(input_of(hits.node, 0), (*hits.at[:axis], *hits.at[axis + 1 :]))
        picks = self._picks(indices, axes, slot, self._analysis.shape(hits.value)[axis])
        return self._spread(picks, hits.at[axis], key)

    def _equal(self, hits: Place, axes: Axes, slot: Dim, key: Dim) -> Picks:
        for side in (0, 1) if hits.op == "Equal" else ():
            if (position := self._counted(operand(self._analysis, hits, side))) is not None:
                picks = self._picks(operand(self._analysis, hits, 1 - side), axes, slot, 0)
                return self._spread(picks, position, key)
        raise Opaque

    def _gather(self, place: Place, axes: Axes) -> tuple[Place, Picks, Dim]:
        """For gathered keys or values: their place among all rows, the picks, and the index variable of the rows."""
        op = self._analysis.op(place.node)
        data, indices = operands(place.node)
        at = place.at
        if place.op == "GatherND":
            axis, chosen, at = self._gathered_column(place)
        elif place.op == "Gather":
            axis = op.axis(op.attr("axis", 0))
            end = axis + len(op.shape(1))
            chosen = Place(indices, at[axis:end])
            at = (*at[:axis], 0, *at[end:])
        else:
            axis = op.axis(op.attr("axis", 0))
            chosen = Place(indices, at)
        row = expr.index("t", op.shape()[axis])
        picks = self._picks(chosen, axes, axes.t, op.shape()[axis])
        if picks is None or expr.mentions(with_axis(at, axis, 0), axes.s, axes.t):
            raise Miss("the gathered keys are not whole rows of one cache", STAYS)
        return Place(data, with_axis(at, axis, row), place.factor), picks, row

    def _gathered_column(self, place: Place) -> tuple[int, Place, Index]:
        """Of a GatherND whose indices all count but one: the axis of that one, its place, and the data's index."""
        op = self._analysis.op(place.node)
        *outer, depth = op.shape(1)
        if not isinstance(depth, int):
            raise Unknown
        batch_rank = op.attr("batch_dims", 0)
        columns = [Place(input_of(place.node, 1), (*place.at[: len(outer)], column)) for column in range(depth)]
        counted = [self._counted(column) for column in columns]
        if counted.count(None) != 1:
            raise Miss("keys are gathered by several computed indices", STAYS)
        computed = counted.index(None)
        at = (*place.at[:batch_rank], *(each or 0 for each in counted), *place.at[len(outer) :])
        return batch_rank + computed, follow(self._analysis, columns[computed])[-1], at


def filled(build: Builder, like: ir.Value, number: float) -> ir.Value:
    dtype = build.facts[like].dtype
    assert dtype is not None
    return build.expand(build.constant(number, dtype), build.analysis.shape(like))
