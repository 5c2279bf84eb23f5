"""Scan, Loop and If. The host counts and branches; bodies run as plans, and their tensors stay on the device."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError, ModelError
from runtime.graph.facts import Fact, Facts
from runtime.plan.body import body_graph, counter_fact, gather_inputs, infer
from runtime.plan.ir.graph import Graph
from runtime.session.concatenate import Concatenator, checked_axis
from runtime.session.sequences import single
from runtime.session.workspace import Values

_CREDIBLE_TRIPS = 4096  # a greater trip count is likely a bound that the condition ends long before
_FIRST_HORIZON = 256


class Body(Protocol):
    def evaluate(self, feeds: Values, horizon: int) -> list[Any]: ...


class Driver(ABC):
    """Runs one node. A body is prepared when it is first entered, and then serves every iteration and run."""

    def __init__(
        self, node: ir.Node, graph: Graph, concatenator: Concatenator, prepare: Callable[[Graph], Body]
    ) -> None:
        self._node, self._graph, self._concatenator, self._prepare = node, graph, concatenator, prepare
        self._bodies: dict[ir.Graph, Body] = {}
        self._read()

    @abstractmethod
    def _read(self) -> None:
        """Take in the node's attributes, and check that its bodies fit it."""

    @abstractmethod
    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        """`scope` holds the outer values. `horizon` is how far the loops around the node are expected to count."""

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise ModelError(f"{self._node.op_type} node {self._node.name!r} is not valid: {problem}")

    def _subgraph(self, name: str) -> ir.Graph:
        found = self._node.attributes.get(name)
        self._require(found is not None and found.type == ir.AttributeType.GRAPH, f"it has no {name}")
        return self._node.attributes[name].as_graph()

    def _body(self, body: ir.Graph, given: Facts, carried: Sequence[tuple[ir.Value, ir.Value]] = ()) -> Body:
        if body not in self._bodies:
            self._bodies[body] = self._prepare(body_graph(self._graph, body, given, carried))
        return self._bodies[body]

    def _initial(self, inner: Sequence[ir.Value], outer: Sequence[ir.Value | None]) -> Facts:
        """The facts of carried values in the first iteration, without the contents, which change."""
        facts = [Fact(None, None) if value is None else self._graph.analysis.facts[value] for value in outer]
        return {value: Fact(fact.dtype, fact.shape) for value, fact in zip(inner, facts, strict=True)}

    def _stacked(self, steps: list[Any], axis: int) -> Any:
        if not all(hasattr(step, "shape") for step in steps):
            raise ModelError(f"{self._node.op_type} node {self._node.name!r} has a scan output that is not a tensor")
        return self._concatenator.join(self._graph, self._node, steps, axis=axis, stack=True)

    def _no_steps(self, body: ir.Graph, feeds: Values, axes: Sequence[int]) -> list[np.ndarray]:
        """The scan outputs of no iterations. A dimension that only running the body could tell is 0."""
        if not axes:
            return []
        given = {
            value: Fact(ir.DataType.from_numpy(array.dtype), array.shape)
            if hasattr(array, "shape")
            else Fact(None, None)
            for value, array in feeds.items()
        }
        try:
            facts = infer(self._graph, body, given).facts
        except ModelError:  # a body that does not run need not fit these shapes
            facts = {}
        results = []
        for value, axis in zip(body.outputs[-len(axes) :], axes, strict=True):
            fact = facts.get(value, Fact(None, None))
            dtype, dims = fact.dtype or value.dtype, (value.shape or ()) if fact.shape is None else fact.shape
            if dtype is None:
                raise ModelError(f"{self._node.op_type} node {self._node.name!r} does not give {value.name!r} a type")
            shape = [dim if isinstance(dim, int) else 0 for dim in dims]
            shape.insert(checked_axis(self._node, axis, len(shape) + 1), 0)
            results.append(np.empty(shape, dtype.numpy()))
        return results


class _If(Driver):
    def _read(self) -> None:
        self._branches = self._subgraph("else_branch"), self._subgraph("then_branch")
        self._require(len(self._node.inputs) == 1, "it takes one condition")
        for branch in self._branches:
            fits = not branch.inputs and len(branch.outputs) == len(self._node.outputs)
            self._require(fits, "each branch must take nothing and give as many outputs as the node")

    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        branch = self._branches[bool(single(self._node, "condition", inputs[0]))]
        return self._body(branch, {}).evaluate(scope, horizon)


class _Loop(Driver):
    def _read(self) -> None:
        node, body = self._node, self._subgraph("body")
        count = max(len(node.inputs) - 2, 0)
        fits = len(body.inputs) == count + 2 and len(body.outputs) == len(node.outputs) + 1 > count
        self._require(fits, "its body does not have the inputs and outputs that the node needs")
        self._source, (self._counter, condition, *self._states) = body, body.inputs
        self._counter_shape, shape = ((1,) * len(value.shape or ()) for value in (self._counter, condition))
        self._running = {condition: np.ones(shape, np.bool_)}  # or the body would not be entered
        self._given = self._initial(self._states, node.inputs[2:]) | {
            self._counter: counter_fact(self._counter, self._counter_shape),
            condition: Fact(ir.DataType.BOOL, shape, self._running[condition]),
        }
        self._carried = list(zip(self._states, body.outputs[1:], strict=False))

    def _feeds(self, scope: Values, step: int, states: list[Any]) -> Values:
        counter = {self._counter: np.full(self._counter_shape, step, np.int64)}
        return scope | self._running | counter | dict(zip(self._states, states, strict=True))

    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        (limit, condition), states, count = (*inputs, None, None)[:2], inputs[2:], len(self._states)
        trips = None if limit is None else single(self._node, "trip count", limit)
        steps: list[list[Any]] = []
        for step in itertools.count() if trips is None else range(trips):
            if condition is not None and not single(self._node, "condition", condition):
                break
            expected = trips if trips is not None and trips <= _CREDIBLE_TRIPS else max(_FIRST_HORIZON, 4 * step)
            body = self._body(self._source, self._given, self._carried)
            condition, *results = body.evaluate(self._feeds(scope, step, states), max(horizon, expected))
            states = results[:count]
            steps.append(results[count:])
        if not steps:
            axes = [0] * (len(self._node.outputs) - count)
            return states + self._no_steps(self._source, self._feeds(scope, 0, states), axes)
        return states + [self._stacked(list(column), 0) for column in zip(*steps, strict=True)]


class _Scan(Driver):
    def _read(self) -> None:
        node, body = self._node, self._subgraph("body").clone(allow_outer_scope_values=True)
        scans = node.attributes.get_int("num_scan_inputs") or 0
        count = len(node.inputs) - scans
        wholes = [value for value in node.inputs[count:] if value is not None]
        self._require(count >= 0 and 0 < scans == len(wholes), "num_scan_inputs does not fit its inputs")
        fits = len(body.inputs) == len(node.inputs) and len(body.outputs) == len(node.outputs) >= count
        self._require(fits, "its body does not have the inputs and outputs that the node needs")
        self._input_axes, reverses = self._layout("input", scans)
        self._output_axes, self._output_reverses = self._layout("output", len(node.outputs) - count)
        self._indices = [ir.Value(name=f"{node.name}/{direction}") for direction in ("forward", "backward")]
        indices = [self._indices[bool(reverse)] for reverse in reverses]
        gather_inputs(body, list(zip(wholes, self._input_axes, indices, strict=True)))
        self._source, self._states = body, list(body.inputs[:count])
        self._given = self._initial(self._states, node.inputs[:count]) | {i: counter_fact(i) for i in self._indices}
        self._carried = list(zip(self._states, body.outputs, strict=False))

    def _layout(self, side: str, count: int) -> list[list[int]]:
        names = (f"scan_{side}_axes", f"scan_{side}_directions")
        found = [list(self._node.attributes.get_ints(name) or [0] * count) for name in names]
        self._require(all(len(each) == count for each in found), f"{' and '.join(names)} must have {count} entries")
        return found

    def _feeds(self, scope: Values, step: int, length: int, states: list[Any]) -> Values:
        positions = (np.array(position, np.int64) for position in (step, length - 1 - step))
        return scope | dict(zip(self._indices, positions, strict=True)) | dict(zip(self._states, states, strict=True))

    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        node, count = self._node, len(self._states)
        scanned = zip(inputs[count:], self._input_axes, strict=True)
        lengths = [array.shape[checked_axis(node, axis, array.ndim)] for array, axis in scanned]
        if len(set(lengths)) > 1:
            raise FeedError(f"Scan node {node.name!r} cannot take scan inputs of different lengths: {lengths}")
        states, length = inputs[:count], lengths[0]
        if not length:
            return states + self._no_steps(self._source, self._feeds(scope, 0, 0, states), self._output_axes)
        body, steps = self._body(self._source, self._given, self._carried), []
        for step in range(length):
            results = body.evaluate(self._feeds(scope, step, length, states), max(horizon, length))
            states = results[:count]
            steps.append(results[count:])
        columns = zip(zip(*steps, strict=True), self._output_axes, self._output_reverses, strict=True)
        return states + [self._stacked(list(each[:: -1 if reverse else 1]), axis) for each, axis, reverse in columns]


DRIVERS: dict[str, type[Driver]] = {"If": _If, "Loop": _Loop, "Scan": _Scan}
