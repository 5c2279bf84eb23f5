"""If, Loop and Scan. The host counts and branches; bodies run as plans, and their tensors stay on the device."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph.facts import Fact
from runtime.plan.body import counter_fact, gather_inputs
from runtime.session.concatenate import checked_axis
from runtime.session.driver import Driver, DriverContext
from runtime.session.sequences import optional_input, read_scalar
from runtime.session.workspace import Values

_MAX_CREDIBLE_TRIP_COUNT = 4096  # a greater one is likely a bound that the condition ends long before
_MIN_HORIZON = 256
_BODY_MISMATCH = "its body does not have the inputs and outputs that the node needs"


class _If(Driver):
    def __init__(self, node: ir.Node, context: DriverContext) -> None:
        super().__init__(node, context)
        self._else_branch = self._subgraph("else_branch")
        self._then_branch = self._subgraph("then_branch")
        self._require(len(node.inputs) == 1, "it takes one condition")
        for branch in (self._else_branch, self._then_branch):
            fits = not branch.inputs and len(branch.outputs) == len(node.outputs)
            self._require(fits, "each branch must take nothing and give as many outputs as the node")

    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        condition = read_scalar(self._node, "condition", inputs[0])
        branch = self._then_branch if condition else self._else_branch
        return self._body(branch, {}).evaluate(scope, horizon)


class _Loop(Driver):
    """The node maps (trip count, condition, states) to (states, scan outputs).

    Its body maps (counter, condition, states) to (condition, states, a piece of each scan output).
    """

    def __init__(self, node: ir.Node, context: DriverContext) -> None:
        super().__init__(node, context)
        body = self._subgraph("body")
        num_states = max(len(node.inputs) - 2, 0)
        self._require(len(body.inputs) == num_states + 2, _BODY_MISMATCH)
        self._require(len(body.outputs) == len(node.outputs) + 1 > num_states, _BODY_MISMATCH)
        self._body_graph = body
        self._counter, self._condition, *self._states = body.inputs
        self._counter_shape = _single_element_shape(self._counter)
        self._true = np.ones(_single_element_shape(self._condition), np.bool_)  # or the body would not be entered
        self._input_facts = self._initial_facts(self._states, node.inputs[2:])
        self._input_facts[self._counter] = counter_fact(self._counter, self._counter_shape)
        self._input_facts[self._condition] = Fact(ir.DataType.BOOL, self._true.shape, self._true)
        self._carried = list(zip(self._states, body.outputs[1:], strict=False))

    def _feeds(self, scope: Values, states: list[Any], iteration: int) -> Values:
        counter = np.full(self._counter_shape, iteration, np.int64)
        feeds = scope | {self._condition: self._true, self._counter: counter}
        feeds.update(zip(self._states, states, strict=True))
        return feeds

    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        trip_count = optional_input(inputs, 0)
        if trip_count is not None:
            trip_count = read_scalar(self._node, "trip count", trip_count)
        condition = optional_input(inputs, 1)
        states = inputs[2:]
        num_states = len(self._states)
        pieces_by_iteration = []
        for iteration in itertools.count() if trip_count is None else range(trip_count):
            if condition is not None and not read_scalar(self._node, "condition", condition):
                break
            body = self._body(self._body_graph, self._input_facts, self._carried)
            body_horizon = max(horizon, _expected_iterations(trip_count, iteration))
            condition, *results = body.evaluate(self._feeds(scope, states, iteration), body_horizon)
            states = results[:num_states]
            pieces_by_iteration.append(results[num_states:])
        if not pieces_by_iteration:
            axes = [0] * (len(self._node.outputs) - num_states)
            return states + self._empty_scan_outputs(self._body_graph, self._feeds(scope, states, 0), axes)
        return states + [self._stack(pieces, 0) for pieces in zip(*pieces_by_iteration, strict=True)]


def _single_element_shape(value: ir.Value) -> tuple[int, ...]:
    """The shape of one element, at the rank that `value` declares."""
    return (1,) * len(value.shape or ())


def _expected_iterations(trip_count: int | None, iteration: int) -> int:
    if trip_count is not None and trip_count <= _MAX_CREDIBLE_TRIP_COUNT:
        return trip_count
    return max(_MIN_HORIZON, 4 * iteration)


@dataclass(frozen=True)
class _ScanLayout:
    """How a scan input is read, or a scan output written."""

    axis: int
    reverse: bool


class _Scan(Driver):
    """The node maps (states, scan inputs) to (states, scan outputs).

    A copy of its body gathers the element of each scan input itself, so an iteration feeds only states and indices.
    """

    def __init__(self, node: ir.Node, context: DriverContext) -> None:
        super().__init__(node, context)
        body = self._subgraph("body").clone(allow_outer_scope_values=True)
        num_scan_inputs = node.attributes.get_int("num_scan_inputs") or 0
        num_states = len(node.inputs) - num_scan_inputs
        scan_inputs = [value for value in node.inputs[num_states:] if value is not None]
        fits = num_states >= 0 and 0 < num_scan_inputs == len(scan_inputs)
        self._require(fits, "num_scan_inputs does not fit its inputs")
        self._require(len(body.inputs) == len(node.inputs), _BODY_MISMATCH)
        self._require(len(body.outputs) == len(node.outputs) >= num_states, _BODY_MISMATCH)
        self._input_layouts = self._layouts("input", num_scan_inputs)
        self._output_layouts = self._layouts("output", len(node.outputs) - num_states)

        self._forward_index = ir.Value(name=f"{node.name}/forward")
        self._backward_index = ir.Value(name=f"{node.name}/backward")
        gathers = []
        for value, layout in zip(scan_inputs, self._input_layouts, strict=True):
            index = self._backward_index if layout.reverse else self._forward_index
            gathers.append((value, layout.axis, index))
        gather_inputs(body, gathers)

        self._body_graph = body
        self._states = list(body.inputs[:num_states])
        self._input_facts = self._initial_facts(self._states, node.inputs[:num_states])
        for index in (self._forward_index, self._backward_index):
            self._input_facts[index] = counter_fact(index)
        self._carried = list(zip(self._states, body.outputs, strict=False))

    def _layouts(self, side: str, count: int) -> list[_ScanLayout]:
        axes_name = f"scan_{side}_axes"
        directions_name = f"scan_{side}_directions"
        axes = self._node.attributes.get_ints(axes_name) or [0] * count
        directions = self._node.attributes.get_ints(directions_name) or [0] * count
        fits = len(axes) == len(directions) == count
        self._require(fits, f"{axes_name} and {directions_name} must have {count} entries")
        return [_ScanLayout(axis, bool(direction)) for axis, direction in zip(axes, directions, strict=True)]

    def _feeds(self, scope: Values, states: list[Any], *, iteration: int, length: int) -> Values:
        feeds = dict(scope)
        feeds[self._forward_index] = np.array(iteration, np.int64)
        feeds[self._backward_index] = np.array(length - 1 - iteration, np.int64)
        feeds.update(zip(self._states, states, strict=True))
        return feeds

    def _length(self, scan_inputs: list[Any]) -> int:
        lengths = []
        for array, layout in zip(scan_inputs, self._input_layouts, strict=True):
            lengths.append(array.shape[checked_axis(self._node, layout.axis, array.ndim)])
        if len(set(lengths)) > 1:
            raise FeedError(f"Scan node {self._node.name!r} cannot take scan inputs of different lengths: {lengths}")
        return lengths[0]

    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        num_states = len(self._states)
        states = inputs[:num_states]
        length = self._length(inputs[num_states:])
        if not length:
            feeds = self._feeds(scope, states, iteration=0, length=0)
            axes = [layout.axis for layout in self._output_layouts]
            return states + self._empty_scan_outputs(self._body_graph, feeds, axes)
        body = self._body(self._body_graph, self._input_facts, self._carried)
        body_horizon = max(horizon, length)
        pieces_by_iteration = []
        for iteration in range(length):
            results = body.evaluate(self._feeds(scope, states, iteration=iteration, length=length), body_horizon)
            states = results[:num_states]
            pieces_by_iteration.append(results[num_states:])
        pieces_by_output = zip(*pieces_by_iteration, strict=True)
        scan_outputs = []
        for pieces, layout in zip(pieces_by_output, self._output_layouts, strict=True):
            scan_outputs.append(self._stack(pieces[::-1] if layout.reverse else pieces, layout.axis))
        return states + scan_outputs


DRIVERS: dict[str, type[Driver]] = {"If": _If, "Loop": _Loop, "Scan": _Scan}
