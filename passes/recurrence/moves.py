"""NumPy forms of the ops that only move elements, which therefore serve any kind of number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from runtime.graph import expr
from runtime.graph.facts import Op, Unknown
from runtime.graph.rules import pad_amounts
from runtime.graph.views import RESHAPES, VIEWS, with_axis


class Move(NamedTuple):
    """`run` gets the op, whose facts hold the other inputs, and the arrays in `slots`. None stands for all slots."""

    run: Callable[[Op, Sequence[np.ndarray]], list[np.ndarray]]
    slots: tuple[int, ...] | None = (0,)

    def moved_slots(self, op: Op) -> list[int]:
        return [slot for slot in self.slots or range(len(op.inputs)) if op.has(slot)]


def _parameter(op: Op, slot: int) -> np.ndarray:
    contents = op.fact(slot).contents
    if contents is None:
        raise Unknown
    return contents


def _view(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = []
    for view in VIEWS[op.node.op_type](op) or []:
        shape = expr.fixed(view.shape)
        if op.node.op_type in RESHAPES:
            results.append(arrays[0].reshape(shape))
        else:
            at = view.source_index(tuple(np.indices(shape, sparse=True)))
            results.append(np.broadcast_to(arrays[0][at], shape))
    return results


def _transpose(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [arrays[0].transpose(op.attr("perm"))]


def _gather(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.take(arrays[0], _parameter(op, 1), op.attr("axis", 0))]


def _concat(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    filled = [array for array in arrays if array.shape != (0,)]
    return [np.concatenate(filled or arrays, op.required("axis"))]


def _pad(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    if op.attr("mode", "constant") != "constant":
        raise Unknown
    fill = arrays[1].item() if len(arrays) > 1 else 0
    return [np.pad(arrays[0], [expr.fixed(amounts) for amounts in pad_amounts(op)], constant_values=fill)]


def _trilu(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    keep = np.triu if op.attr("upper", 1) else np.tril
    return [keep(arrays[0], op.values(1)[0] if op.has(1) else 0)]


def _where(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.where(_parameter(op, 0), arrays[0], arrays[1])]


def _element_index(op: Op) -> tuple[np.ndarray, ...]:
    indices = _parameter(op, 1)
    return with_axis(np.indices(indices.shape, sparse=True), op.axis(op.attr("axis", 0)), indices)  # type: ignore[arg-type]


def _row_index(op: Op) -> tuple[np.ndarray, ...]:
    return tuple(np.moveaxis(_parameter(op, 1), -1, 0))


def _scatter(op: Op, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    if op.attr("reduction", "none") != "none":
        raise Unknown
    result = arrays[0].copy()
    result[_row_index(op) if op.node.op_type == "ScatterND" else _element_index(op)] = arrays[1]
    return [result]


MOVES = {
    **dict.fromkeys(VIEWS, Move(_view)),
    "Concat": Move(_concat, None),
    "Gather": Move(_gather),
    "GatherElements": Move(lambda op, arrays: [arrays[0][_element_index(op)]]),
    "Pad": Move(_pad, (0, 2)),
    "ScatterElements": Move(_scatter, (0, 2)),
    "ScatterND": Move(_scatter, (0, 2)),
    "Transpose": Move(_transpose),
    "Trilu": Move(_trilu),
    "Where": Move(_where, (1, 2)),
}
