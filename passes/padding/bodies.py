"""Follow changed rows through the body of an If, and of a Loop or a Scan that does not run over the tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from passes.padding.marks import Marks, are_named_by, tokens_in
from passes.padding.shapes import Shapes
from runtime.graph.bodies import FIRST_CARRIED_INPUT, FIRST_CARRIED_OUTPUT
from runtime.graph.dims import is_resolved
from runtime.graph.expr import Shape
from runtime.graph.facts import Index, Unknown
from runtime.graph.inference import initializer_facts
from runtime.graph.walk import cone, subgraphs
from runtime.ops.independence.dependence import moved, own_index
from runtime.ops.independence.flow import Flow, Reader

BODY_OPS = ("If", "Loop", "Scan")
_MAX_ROUNDS = 4  # in which the marks of the carried values must stop growing


class Bodies:
    """`follow` takes one node of a body, and raises if that leaks."""

    def __init__(self, flow: Flow, shapes: Shapes, follow: Callable[[ir.Node], None]) -> None:
        self._flow = flow
        self._shapes = shapes
        self._analysis = shapes.analysis
        self._follow = follow

    def marks(self, read: Reader) -> list[Marks]:
        """Those of each output."""
        if read.op.node.op_type == "If":
            return self._of_if(read)
        return self._of_loop(read) if read.op.node.op_type == "Loop" else self._of_scan(read)

    def _of_if(self, read: Reader) -> list[Marks]:
        node = read.op.node
        self._require_unchanged(node.inputs)
        found: list[Marks] = [()] * len(node.outputs)
        for branch in subgraphs(node):
            self._run(branch)
            for slot, result in enumerate(branch.outputs):
                found[slot] += self._of_result(result, read.output_shape(slot))
        return found

    def _of_loop(self, read: Reader) -> list[Marks]:
        body = read.op.attr("body")
        if not read.op.has(0) or read.op.fact(0).constant is None:  # it may be a recurrence over tokens
            raise Unknown
        self._require_unchanged(read.op.node.inputs[:FIRST_CARRIED_INPUT])
        self._shapes.revise(body.inputs[0], ir.DataType.INT64, ())
        self._shapes.revise(body.inputs[1], ir.DataType.BOOL, ())
        results = body.outputs[FIRST_CARRIED_OUTPUT:]
        found = self._carried(read, range(FIRST_CARRIED_INPUT, len(body.inputs)), results)
        self._require_unchanged(body.outputs[:FIRST_CARRIED_OUTPUT])
        return found + [self._stacked(read, slot, results[slot], 0) for slot in range(len(found), len(results))]

    def _of_scan(self, read: Reader) -> list[Marks]:
        body = read.op.attr("body")
        num_scanned = read.op.required("num_scan_inputs")
        num_carried = len(body.inputs) - num_scanned
        for slot, given in enumerate(read.op.attr("scan_input_axes", [0] * num_scanned), num_carried):
            shape = read.op.shape(slot)
            axis = read.op.axis(given, len(shape))
            at = own_index(_without(shape, axis))
            marks = tokens_in(read.across(slot, (*at[:axis], 0, *at[axis:]), [axis]))
            if not isinstance(shape[axis], int) or not are_named_by(at, marks):  # a recurrence over tokens
                raise Unknown
            self._shapes.revise(body.inputs[slot], read.op.dtype(slot), _without(shape, axis))
            self._give(body.inputs[slot], marks)
        found = self._carried(read, range(num_carried), body.outputs)
        axes = read.op.attr("scan_output_axes", [0] * (len(body.outputs) - num_carried))
        return found + [
            self._stacked(read, slot, body.outputs[slot], axis) for slot, axis in enumerate(axes, len(found))
        ]

    def _carried(self, read: Reader, slots: range, results: Sequence[ir.Value]) -> list[Marks]:
        """Marks that hold before the first iteration, and that each iteration keeps."""
        body = read.op.attr("body")
        shapes = [read.op.shape(slot) for slot in slots]
        if shapes != [read.output_shape(slot) for slot in range(len(slots))]:
            raise Unknown
        before = [self._of_result(read.value(slot), shape) for slot, shape in zip(slots, shapes, strict=True)]
        for _ in range(_MAX_ROUNDS):
            for slot, marks in zip(slots, before, strict=True):
                self._shapes.revise(body.inputs[slot], read.op.dtype(slot), read.op.shape(slot))
                self._give(body.inputs[slot], marks)
            self._run(body)
            triples = zip(before, results, shapes, strict=False)
            after = [tokens_in(marks + self._of_result(result, shape)) for marks, result, shape in triples]
            if after == before:
                return after
            before = after
        raise Unknown

    def _stacked(self, read: Reader, slot: int, result: ir.Value, axis: int) -> Marks:
        at = read.output_index(slot)
        axis = read.op.axis(axis, len(at))
        shape = _without(read.output_shape(slot), axis)
        return tokens_in(tuple(moved(each, shape, _without(at, axis)) for each in self._of_result(result, shape)))

    def _run(self, body: ir.Graph) -> None:
        self._analysis.facts.update(initializer_facts(body))
        outer = {value for node in body for value in node.inputs if value and value.graph is not body}
        needed = set(cone(body.outputs, outer).nodes)
        for node in body:
            if node in needed:
                self._follow(node)

    def _give(self, value: ir.Value, marks: Marks) -> None:
        if marks:
            self._flow.dependences[value] = marks

    def _of_result(self, value: ir.Value, shape: Shape) -> Marks:
        marks = tokens_in(self._flow.dependences.get(value, ()))
        if marks and (self._analysis.shape(value) != shape or not is_resolved(shape)):
            raise Unknown
        if not are_named_by(own_index(shape), marks):  # routed tokens that stay routed
            raise Unknown
        return marks

    def _require_unchanged(self, values: Sequence[ir.Value | None]) -> None:
        if any(value in self._flow.dependences for value in values):
            raise Unknown


def _without(at: Index, axis: int) -> Index:
    return (*at[:axis], *at[axis + 1 :])
