"""Recognise how a top-k reaches an attention: as marks in its mask, or as the rows that its keys are gathered from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from passes.attention.core import STAYS, Axes, Core
from passes.axes import MOVES, SCALED, Place, extent, follow, gather_earliest, input_of, operand, scalar_of, variables
from passes.builder import Builder
from passes.log import Miss
from passes.probing import Prober
from runtime.graph import expr
from runtime.graph.expr import Call, Dim
from runtime.graph.facts import MICROSOFT
from runtime.graph.op_table import ELEMENTWISE
from runtime.graph.views import VIEWS, with_axis
from runtime.graph.walk import ancestors, cone, operands

INT32 = ir.DataType.INT32
PER_HEAD = Miss("heads select different keys, and the op has one selection for all heads of a token", STAYS)
_MIXING = ("MatMul", "Gemm", "Einsum", "MatMulNBits", "Conv", "Softmax", "Attention", "Scan", "Loop")
_GATHERS = ("Gather", "GatherElements", "GatherND")


@dataclass(frozen=True)
class Picks:
    """Chosen keys: `indices[b, s, m] * block + r - shift` for each `r < block`. A negative index first gains `wrap`."""

    indices: ir.Value
    wrap: Dim = 0
    block: int = 1
    shift: Dim = 0
    distinct: bool = False


@dataclass(frozen=True)
class Marks:
    """A tensor of a mask that equals `off`, except at its picks. There it holds one of `on`, if that is known."""

    value: ir.Value
    picks: Picks
    off: ir.Value
    on: tuple[float, ...] = ()


class Opaque(Exception):
    """A mask depends on the activations otherwise than through a list of picks."""


class SelectionFinder:
    def __init__(self, build: Builder, prober: Prober) -> None:
        self._build, self._analysis, self._prober = build, build.analysis, prober
        self._selected: dict[ir.Value, bool] = {}

    def _mixes(self, node: ir.Node) -> bool:
        mixing = node.op_type in _MIXING or (node.domain == MICROSOFT and "Rotary" not in node.op_type)
        return mixing and self._prober.is_activation(node.outputs[0])

    def is_selected(self, value: ir.Value) -> bool:
        """Whether a TopK decides a value with no product in between, as it does not after a mixture of experts."""
        for node in cone([value], self._selected)[0]:
            inherits = not self._mixes(node) and any(self._selected.get(each) for each in operands(node))
            self._selected.update(dict.fromkeys(node.outputs, node.op_type == "TopK" or inherits))
        return self._selected.get(value, False)

    def is_dynamic(self, value: ir.Value) -> bool:
        return self.is_selected(value) or self._prober.is_activation(value)

    def scores_behind(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """The nearest products that some values are computed from. Probes put random numbers in their place."""

        def is_product(value: ir.Value) -> bool:
            return (node := value.producer()) is not None and self._mixes(node)

        def earlier(value: ir.Value) -> list[ir.Value]:
            return operands(node) if (node := value.producer()) is not None and not is_product(value) else []

        return list(dict.fromkeys(each for value in values for each in ancestors(value, earlier) if is_product(each)))

    def _uncast(self, place: Place, through: Iterable[str] = VIEWS) -> Place:
        """Where an index comes from."""
        while (place := follow(self._analysis, place, set(through))[-1]).op == "Cast":
            if (dtype := self._build.facts[place.value].dtype) is None or dtype.bitwidth < 32:
                return place
            place = operand(self._analysis, place, 0)
        return place

    def _counted(self, place: Place) -> Dim | None:
        """The number at a place, if its tensor only counts."""
        place = self._uncast(place, MOVES)
        fact = self._build.facts[place.value]
        offset = expr.ravel(place.at, self._analysis.shape(place.value))
        if place.op == "Range":
            start, _, step = (self._build.facts[value].contents for value in operands(place.node))
            return None if start is None or step is None or step.item() != 1 else start.item() + offset
        if fact.constant is not None and fact.constant.size and (np.diff(fact.constant.reshape(-1)) == 1).all():
            return int(fact.constant.item(0)) + offset
        return None

    def _picks(self, place: Place, axes: Axes, m: Dim, wrap: Dim) -> Picks | None:
        """`place` is indexed by `m`, and should be by nothing else but the batch and the query."""
        chain, build = follow(self._analysis, place, VIEWS), self._build
        if expr.mentions(chain[-1].at, axes.h):
            raise PER_HEAD
        indices, dtype = gather_earliest(build, place, [[axes.b], [axes.s], [m]]), build.facts[place.value].dtype
        if indices is None or dtype is None or not dtype.is_integer():
            return None
        origin = self._uncast(place)
        distinct = origin.op == "TopK" and origin.value is origin.node.outputs[1]
        if distinct:
            op = self._analysis.op(origin.node)
            axis = op.axis(op.attr("axis", -1))
            distinct = origin.at[axis] == m and not expr.mentions(with_axis(origin.at, axis, 0), m)
        full = build.expand(build.cast(indices, INT32), (axes.lengths.batch, axes.lengths.sequence, extent(m)))
        return Picks(full, 0 if distinct else wrap, distinct=distinct)

    def _spread(self, place: Place, axes: Axes, m: Dim, wrap: Dim, position: Dim, key: Dim) -> Picks:
        """The picks of a tensor in which `key` reads the element at `position`."""
        block, atom = 1, expr.as_atom(position)
        if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.args[1], int):
            position, block = atom.args[0], atom.args[1]
        shift, picks = position - key, self._picks(place, axes, m, wrap)
        if picks is None or not self._build.can_compute(shift):
            raise Opaque
        return replace(picks, block=block, shift=shift)

    def _scattered(self, place: Place, axes: Axes, key: Dim) -> Marks:
        op, node = self._analysis.op(place.node), place.node
        axis = op.axis(op.attr("axis", 0))
        if with_axis(op.shape(1), axis, 0) != with_axis(op.shape(), axis, 0):
            raise Opaque
        m = expr.index("m", op.shape(1)[axis])
        indices = Place(input_of(node, 1), with_axis(place.at, axis, m))
        picks = self._spread(indices, axes, m, op.shape()[axis], place.at[axis], key)
        update, before = self._fill(input_of(node, 2)), self._fill(input_of(node, 0))
        reduction = op.attr("reduction", "none")
        on: tuple[float, ...] = (update,) if update is not None and reduction == "none" else ()
        if update is not None and before == 0 and reduction in ("add", "max"):
            on = (update, 2 * update) if reduction == "add" else (max(update, 0),)
        return Marks(place.value, picks, input_of(node, 0), on)

    def _fill(self, value: ir.Value) -> float | None:
        origin = follow(self._analysis, Place(value, variables(self._analysis.shape(value))), VIEWS)[-1]
        if origin.op == "ConstantOfShape":
            fill = self._analysis.op(origin.node).attr("value")
            return 0.0 if fill is None else float(fill.numpy().item())
        return scalar_of(self._analysis, origin.value)

    def _compared(self, place: Place, axes: Axes, key: Dim) -> Marks:
        """A sum or a maximum over the picks, of a one-hot or of a comparison with each key's number."""
        analysis, op = self._analysis, self._analysis.op(place.node)
        if len(reduced := op.reduced_axes()) != 1:
            raise Opaque
        m, axis = expr.index("m", op.shape()[reduced[0]]), reduced[0]
        at = (*place.at[:axis], m, *place.at[axis + bool(op.attr("keepdims", 1)) :])
        inner, picks = follow(analysis, Place(input_of(place.node, 0), at), VIEWS)[-1], None
        while inner.op == "Cast":  # every type holds 0 and 1
            inner = follow(analysis, operand(analysis, inner, 0), VIEWS)[-1]
        if inner.op == "OneHot" and np.array_equal((hot := analysis.op(inner.node)).fact(2).constant, [0, 1]):  # type: ignore[arg-type]
            axis = hot.axis(hot.attr("axis", -1), len(inner.at))
            indices = Place(input_of(inner.node, 0), (*inner.at[:axis], *inner.at[axis + 1 :]))
            picks = self._spread(indices, axes, m, analysis.shape(inner.value)[axis], inner.at[axis], key)
        for slot in (0, 1) if inner.op == "Equal" else ():
            if (position := self._counted(operand(analysis, inner, slot))) is not None:
                picks = self._spread(operand(analysis, inner, 1 - slot), axes, m, 0, position, key)
        if picks is None:
            raise Opaque
        return Marks(
            place.value, picks, filled(self._build, place.value, 0), (1, 2) if place.op == "ReduceSum" else (1,)
        )

    def marks(self, places: Sequence[Place], axes: Axes, key: Dim) -> list[Marks]:
        """All the ways in which the activations reach `places`, which are indexed by `key`. Raises `Opaque`."""
        found, queue = [], list(places)
        for start in queue:
            place = follow(self._analysis, replace(start, factor=1.0))[-1]
            if not self.is_dynamic(place.value):
                continue
            if place.op in (*ELEMENTWISE, "Cast", "Clip"):
                earlier = [operand(self._analysis, place, slot) for slot, v in enumerate(place.node.inputs) if v]
            elif place.op == "ScatterElements":
                found.append(self._scattered(place, axes, key))
                earlier = [replace(place, value=found[-1].off)]
            elif place.op in ("ReduceSum", "ReduceMax"):
                found.append(self._compared(place, axes, key))
                earlier = []
            else:
                raise Opaque
            queue += [each for each in earlier if each not in queue]
        return list(dict.fromkeys(found))

    def _gather(self, place: Place, axes: Axes) -> tuple[Place, Picks, Dim]:
        """For gathered keys or values: their place among all rows, the picks, and the index variable of the rows."""
        op, node, at = self._analysis.op(place.node), place.node, place.at
        indices = input_of(node, 1)
        if place.op == "GatherND":
            outer, first = len(op.shape(1)) - 1, op.attr("batch_dims", 0)
            columns = [Place(indices, (*at[:outer], column)) for column in range(*expr.fixed(op.shape(1)[-1:]))]
            counted = [self._counted(column) for column in columns]
            if counted.count(None) != 1:
                raise Miss("keys are gathered by several computed indices", STAYS)
            axis, chosen = first + counted.index(None), follow(self._analysis, columns[counted.index(None)])[-1]
            at = (*at[:first], *counted, *at[outer:])
        else:
            axis = op.axis(op.attr("axis", 0))
            end = axis + len(op.shape(1))
            chosen = Place(indices, at[axis:end] if place.op == "Gather" else at)
            at = (*at[:axis], 0, *at[end:]) if place.op == "Gather" else at
        row, picks = expr.index("t", op.shape()[axis]), self._picks(chosen, axes, axes.t, op.shape()[axis])
        if picks is None or expr.mentions(with_axis(at, axis, 0), axes.s, axes.t):
            raise Miss("the gathered keys are not whole rows of one cache", STAYS)
        return Place(input_of(node, 0), with_axis(at, axis, row), place.factor), picks, row

    def ungathered(self, core: Core) -> tuple[Core, Picks, Dim] | None:
        """If keys and values are gathered: the attention over all rows, the picks, and the variable of the value rows.

        That is not `t` where the model gives its two caches' lengths different names, since no op relates them.
        """
        ends = [follow(self._analysis, core.key, SCALED)[-1], follow(self._analysis, core.value)[-1]]
        if not self.is_selected(core.key.value):
            return None
        if any(end.op not in _GATHERS for end in ends):
            raise Miss("keys or values are changed after they are selected", STAYS)
        (key, picks, row), (value, value_picks, value_row) = (self._gather(end, core.axes) for end in ends)
        if picks.indices is not value_picks.indices:
            raise Miss("keys and values are gathered from different rows", STAYS)
        axes = replace(core.axes, t=row, lengths=replace(core.axes.lengths, keys=extent(row)))
        return replace(core, axes=axes, key=key, value=value), picks, value_row


def filled(build: Builder, like: ir.Value, number: float) -> ir.Value:
    dtype = build.facts[like].dtype
    assert dtype is not None
    return build.expand(build.constant(number, dtype), build.analysis.shape(like))
