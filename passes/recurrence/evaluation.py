"""Run an excerpt exactly, at given sizes: its control flow and sequences here, and its other ops in `algebra.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.recurrence import algebra
from passes.recurrence.algebra import Kind, Tensor
from passes.recurrence.excerpt import Branches, Excerpt, branch_of, named, unproved
from runtime.graph import expr
from runtime.graph.bodies import iteration_symbol
from runtime.graph.defaults import constant_tensor
from runtime.graph.dims import Dims, Mismatch
from runtime.graph.facts import Fact, Op, Unknown, op_name


class Invalid(Exception):
    """The graph does not take these sizes."""


class Evaluation:
    def __init__(self, excerpt: Excerpt, branches: Branches, sizes: Mapping[str, int]) -> None:
        self._excerpt = excerpt
        self._branches = branches
        self._sizes = dict(sizes)
        self._values: dict[ir.Value, Any] = {}  # a Tensor, or a list of them for a sequence
        self._rules = {
            "ConcatFromSequence": self._concat_from_sequence,
            "If": self._if,
            "Loop": self._loop,
            "Scan": self._scan,
            "SequenceAt": self._sequence_at,
            "SequenceConstruct": lambda node: [self._inputs(node)],
            "SequenceEmpty": lambda _node: [[]],
            "SequenceInsert": self._sequence_insert,
            "SplitToSequence": self._split_to_sequence,
            "Identity": self._inputs,
        }

    def run(self, operands: Mapping[ir.Value, Tensor]) -> list[Tensor]:
        self._values.update(operands)
        with np.errstate(all="ignore"):
            self._run_nodes(self._excerpt.graph)
        return [self._read(value) for value in self._excerpt.results]

    def _run_nodes(self, graph: ir.Graph) -> None:
        for node in self._excerpt.nodes_of(graph):
            try:
                results = self._rules.get(op_name(node), self._compute)(node)
            except (Unknown, KeyError):
                raise unproved(node, "has a form that the proof cannot read") from None
            except (Mismatch, IndexError, ValueError) as error:
                raise Invalid(f"{named(node)} fails: {error}") from error
            self._values.update(zip(node.outputs, results, strict=False))

    def _run_body(self, body: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        self._values.update(zip(body.inputs, inputs, strict=True))
        self._run_nodes(body)
        return [self._read(value) for value in body.outputs]

    def _read(self, value: ir.Value) -> Any:
        if value in self._values:
            return self._values[value]
        fact = self._excerpt.facts[value]
        contents = fact.contents
        if contents is None and (tensor := constant_tensor(value)) is not None:
            contents = tensor.numpy()
        if contents is None or fact.dtype is None:
            raise Unknown
        if contents.dtype == object:
            contents = np.reshape([expr.evaluate(dim, self._sizes) for dim in contents.flat], contents.shape)
        return algebra.constant(contents, fact.dtype)

    def _inputs(self, node: ir.Node, count: int = 0) -> list[Any]:
        """At least `count`, with None for those that are left out."""
        values = [*node.inputs, *[None] * (count - len(node.inputs))]
        return [self._read(value) if value is not None and value.name else None for value in values]

    def _compute(self, node: ir.Node) -> list[Tensor]:
        inputs = {slot: tensor for slot, tensor in enumerate(self._inputs(node)) if tensor is not None}
        facts: dict[Any, Fact] = {}
        for slot, tensor in inputs.items():
            value: Any = node.inputs[slot]
            if not isinstance(tensor, Tensor):
                raise Unknown
            contents = tensor.array if tensor.kind == Kind.CONSTANT else None
            facts[value] = Fact(self._excerpt.facts[value].dtype, tensor.array.shape, contents)
        return algebra.apply(Op(node, facts, Dims(), self._excerpt.op(node).opset), inputs)

    def _if(self, node: ir.Node) -> list[Any]:
        return self._run_body(branch_of(node, self._branches[node]), [])

    def _loop(self, node: ir.Node) -> list[Any]:
        body = node.attributes["body"].as_graph()
        limit, condition, *carried = self._inputs(node)
        if condition is None:
            condition = Tensor(np.array(True))
        counter = iteration_symbol(self._excerpt.facts[body.inputs[0]])
        stacked: list[list[Tensor]] = []
        while condition.array.all() and (limit is None or len(stacked) < limit.array.item()):
            self._sizes[counter.name] = len(stacked)
            condition, *results = self._run_body(body, [Tensor(np.array(len(stacked))), condition, *carried])
            stacked.append(results[len(carried) :])
            carried = results[: len(carried)]
        return carried + [_stack(items, 0) for items in zip(*stacked, strict=True)]

    def _scan(self, node: ir.Node) -> list[Any]:
        op = self._excerpt.op(node)
        inputs = self._inputs(node)
        count = op.required("num_scan_inputs")
        carried = inputs[:-count]
        axes = op.attr("scan_input_axes", [0] * count)
        directions = op.attr("scan_input_directions", [0] * count)
        scanned = [
            _unstack(tensor, axis)[:: -1 if backwards else 1]
            for tensor, axis, backwards in zip(inputs[-count:], axes, directions, strict=True)
        ]
        stacked = []
        for items in zip(*scanned, strict=True):
            results = self._run_body(op.attr("body"), [*carried, *items])
            stacked.append(results[len(carried) :])
            carried = results[: len(carried)]
        outputs = list(zip(*stacked, strict=True))
        axes = op.attr("scan_output_axes", [0] * len(outputs))
        directions = op.attr("scan_output_directions", [0] * len(outputs))
        return carried + [
            _stack(items[:: -1 if backwards else 1], axis)
            for items, axis, backwards in zip(outputs, axes, directions, strict=True)
        ]

    def _sequence_insert(self, node: ir.Node) -> list[Any]:
        items, item, position = self._inputs(node, 3)
        at = len(items) if position is None else position.array.item()
        return [[*items[:at], item, *items[at:]]]

    def _sequence_at(self, node: ir.Node) -> list[Any]:
        items, position = self._inputs(node)
        return [items[position.array.item()]]

    def _split_to_sequence(self, node: ir.Node) -> list[Any]:
        op = self._excerpt.op(node)
        tensor, size = self._inputs(node, 2)
        axis = op.attr("axis", 0)
        if size is not None and (size.array != 1).any():
            raise Unknown
        items = _unstack(tensor, axis)
        if size is None and not op.attr("keepdims", 1):
            return [items]
        return [[_stack([item], axis) for item in items]]

    def _concat_from_sequence(self, node: ir.Node) -> list[Any]:
        op = self._excerpt.op(node)
        (items,) = self._inputs(node)
        axis = op.required("axis")
        if op.attr("new_axis", 0):
            return [_stack(items, axis)]
        return [algebra.combined(items, lambda arrays: np.concatenate(arrays, axis))]


def _stack(items: Sequence[Tensor], axis: int) -> Tensor:
    return algebra.combined(items, lambda arrays: np.stack(arrays, axis))


def _unstack(tensor: Tensor, axis: int) -> list[Tensor]:
    return [replace(tensor, array=np.asarray(item)) for item in np.moveaxis(tensor.array, axis, 0)]
