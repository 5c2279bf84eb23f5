"""What the drivers of If, Loop and Scan share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.facts import Fact, Facts
from runtime.plan.body import body_graph, infer
from runtime.plan.ir.graph import Graph
from runtime.session.concatenate import Concatenator, checked_axis
from runtime.session.workspace import Values


class Body(Protocol):
    """A subgraph that is ready to run."""

    def evaluate(self, feeds: Values, horizon: int) -> list[Any]: ...


@dataclass(frozen=True)
class DriverContext:
    graph: Graph  # the one that holds the node
    concatenator: Concatenator
    prepare_body: Callable[[Graph], Body]


class Driver(ABC):
    """Runs one control flow node. A subclass reads the node's attributes, and checks its bodies, when it is made."""

    def __init__(self, node: ir.Node, context: DriverContext) -> None:
        self._node = node
        self._context = context
        self._bodies: dict[ir.Graph, Body] = {}

    @abstractmethod
    def run(self, inputs: list[Any], scope: Values, horizon: int) -> list[Any]:
        """The node's outputs.

        `scope` holds the outer values. `horizon` is the number of iterations that the loops around the node are
        expected to reach: plans leave room for it, so that they are not made again as a counter grows.
        """

    def _invalid(self, problem: str) -> ModelError:
        return ModelError(f"{self._node.op_type} node {self._node.name!r} {problem}")

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise self._invalid(f"is not valid: {problem}")

    def _subgraph(self, name: str) -> ir.Graph:
        attribute = self._node.attributes.get(name)
        self._require(attribute is not None and attribute.type == ir.AttributeType.GRAPH, f"it has no {name}")
        return self._node.attributes[name].as_graph()

    def _body(self, subgraph: ir.Graph, input_facts: Facts, carried: Sequence[tuple[ir.Value, ir.Value]] = ()) -> Body:
        """A body is prepared when it is first entered, and then serves every iteration and run.

        `carried` pairs each loop-carried input with the output that it takes in the next iteration.
        """
        if subgraph not in self._bodies:
            graph = body_graph(self._context.graph, subgraph, input_facts, carried)
            self._bodies[subgraph] = self._context.prepare_body(graph)
        return self._bodies[subgraph]

    def _initial_facts(self, body_inputs: Sequence[ir.Value], node_inputs: Sequence[ir.Value | None]) -> Facts:
        """The facts of loop-carried values in the first iteration, without the contents, which change."""
        facts = {}
        for inner, outer in zip(body_inputs, node_inputs, strict=True):
            fact = Fact(None, None) if outer is None else self._context.graph.analysis.facts[outer]
            facts[inner] = Fact(fact.dtype, fact.shape)
        return facts

    def _stack(self, pieces: Sequence[Any], axis: int) -> Any:
        """A scan output, from the piece of each iteration."""
        if not all(hasattr(piece, "shape") for piece in pieces):
            raise self._invalid("has a scan output that is not a tensor")
        return self._context.concatenator.join(self._context.graph, self._node, pieces, axis=axis, stack=True)

    def _empty_scan_outputs(self, subgraph: ir.Graph, feeds: Values, axes: Sequence[int]) -> list[np.ndarray]:
        """The scan outputs of no iterations. A dimension that only running the body could tell is 0."""
        if not axes:
            return []
        input_facts = {value: _fact_of(array) for value, array in feeds.items()}
        try:
            facts = infer(self._context.graph, subgraph, input_facts).facts
        except ModelError:  # a body that does not run need not fit these shapes
            facts = {}
        results = []
        for value, axis in zip(subgraph.outputs[-len(axes) :], axes, strict=True):
            fact = facts.get(value, Fact(None, None))
            dtype = fact.dtype or value.dtype
            if dtype is None:
                raise self._invalid(f"does not give {value.name!r} a type")
            dims = (value.shape or ()) if fact.shape is None else fact.shape
            shape = [dim if isinstance(dim, int) else 0 for dim in dims]
            shape.insert(checked_axis(self._node, axis, len(shape) + 1), 0)
            results.append(np.empty(shape, dtype.numpy()))
        return results


def _fact_of(array: Any) -> Fact:
    if not hasattr(array, "shape"):
        return Fact(None, None)
    return Fact(ir.DataType.from_numpy(array.dtype), array.shape)
