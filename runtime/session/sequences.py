"""Sequence ops. A sequence is a list on the host whose tensors stay where they are."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError, ModelError
from runtime.execution.memory import on_host
from runtime.plan.ir.graph import Graph
from runtime.session.concatenate import Concatenator

SEQUENCE_OPS = frozenset(
    {
        "ConcatFromSequence",
        "SequenceAt",
        "SequenceConstruct",
        "SequenceEmpty",
        "SequenceErase",
        "SequenceInsert",
        "SequenceLength",
    }
)


def optional_input(inputs: list[Any], index: int) -> Any:
    """None if the node leaves this input out."""
    return inputs[index] if index < len(inputs) else None


def read_scalar(node: ir.Node, role: str, array: Any) -> int:
    """The one number in a condition, a count or a position, read back if it lies on the device."""
    if getattr(array, "size", None) != 1:
        found = f"shape {list(array.shape)}" if hasattr(array, "shape") else "no tensor"
        raise FeedError(f"{node.op_type} node {node.name!r} takes one number as its {role}, and was given {found}")
    return int(on_host(array).item())


def _position(node: ir.Node, array: Any, length: int, *, allow_end: bool = False) -> int:
    """A position in a sequence, counted from the front. With `allow_end` it may be the one after the last item."""
    position = read_scalar(node, "position", array)
    end = length + 1 if allow_end else length
    if not -length <= position < end:
        raise FeedError(f"{node.op_type} node {node.name!r} cannot take position {position} in a sequence of {length}")
    return position + length if position < 0 else position


def run_sequence_op(concatenator: Concatenator, graph: Graph, node: ir.Node, inputs: list[Any]) -> Any:
    """The node's one result. No list is changed, since other nodes may read it."""
    if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
        return inputs
    items = optional_input(inputs, 0)
    if not isinstance(items, list) or not all(hasattr(item, "dtype") for item in items):
        raise FeedError(f"{node.op_type} node {node.name!r} takes a sequence; feed one as a list of arrays")
    length = len(items)
    match node.op_type:
        case "SequenceLength":
            return np.array(length, np.int64)
        case "SequenceAt":
            return items[_position(node, optional_input(inputs, 1), length)]
        case "SequenceInsert":
            position = optional_input(inputs, 2)
            index = length if position is None else _position(node, position, length, allow_end=True)
            return [*items[:index], optional_input(inputs, 1), *items[index:]]
        case "SequenceErase":
            position = optional_input(inputs, 1)
            index = _position(node, np.array(-1) if position is None else position, length)
            return items[:index] + items[index + 1 :]
    return _concat_from_sequence(concatenator, graph, node, items)


def _concat_from_sequence(concatenator: Concatenator, graph: Graph, node: ir.Node, items: list[Any]) -> Any:
    axis = node.attributes.get_int("axis")
    if axis is None:
        raise ModelError(f"{node.op_type} node {node.name!r} has no axis")
    if not items:
        raise FeedError(f"{node.op_type} node {node.name!r} cannot join an empty sequence")
    return concatenator.join(graph, node, items, axis=axis, stack=bool(node.attributes.get_int("new_axis", 0)))
