"""Lower a call that scores drafted tokens. Its state may show only those of them that are accepted.

A KV cache needs no rollback: rows beyond its length are never read. A delta rule records each token's update, and
the accepted ones are then applied. Any other state stays as it is during the call. Afterwards the nodes that compute
it run again on the accepted tokens alone, starting from what the call's matmuls gave for those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from runtime.generation.lowering import Call, CallLowering
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.graph.interface import BATCH, PAST, SEQUENCE, Interface, lengths
from runtime.graph.views import with_axis
from runtime.graph.walk import cone
from runtime.ops import matmul
from runtime.ops.contracts import CONTRACTS
from runtime.ops.independence import causal_values
from runtime.ops.independence.step import steps_of
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Buffer, Unsupported
from runtime.plan.ir.tensor import StateBuffer, Tensor
from runtime.plan.planner import Planner

_NO_ROW_FOR_EACH = "the model does not give logits for each of its new tokens"


def why_not_verifiable(graph: Graph, interface: Interface) -> str | None:
    step = next(steps_of(graph.model, interface))
    shape = step.analysis.facts[step.logits].shape or ()
    return None if shape[1:-1] == (step.sequence,) else _NO_ROW_FOR_EACH


def reusable_values(graph: Graph, interface: Interface) -> dict[ir.Value, int]:
    """The results of matmuls and fused ops that start as they would for fewer tokens, each with its axis of tokens."""
    fused = [node for node in graph.nodes if node.domain == MICROSOFT and node.op_type in CONTRACTS]
    matmuls = [node for node in graph.nodes if node.op_type in matmul.OP_TYPES]
    return causal_values(graph.model, interface, [node.outputs[0] for node in fused + matmuls])


class Verification:
    """Making one lowers the call. `logits` starts with a row for each token."""

    def __init__(self, planner: Planner, interface: Interface, call: Call) -> None:
        self._planner = planner
        self._interface = interface
        self._call = call
        lowering = CallLowering(planner, interface, call)
        self._states = lowering.bind_inputs(is_tentative=True)
        planner.lower_all(planner.graph.nodes)
        logits = planner.tensor(lowering.logits)
        if logits.shape[1:-1] != (call.sizes[SEQUENCE],):
            raise Unsupported(_NO_ROW_FOR_EACH)
        self.logits = planner.program.materialize(logits)

    def commit(self, kept: Dim, reusable: Callable[[], Mapping[ir.Value, int]]) -> None:
        """Add the steps that leave the state as a call of the first `kept` tokens would."""
        planner = self._planner
        program = planner.program
        pending = {cache.successor for cache, _ in self._states if not self._is_settled(cache)}
        if pending:
            self._compute_again(pending, kept, reusable())
            _hold_for_any_count(planner, kept, self._call.sizes[SEQUENCE])
        program.steps += [step(kept) for step in program.commits.values()]

    def _is_settled(self, cache: StateBuffer) -> bool:
        """Whether it has only gained rows, or its updates have been captured."""
        return cache.buffer in self._planner.program.commits or self._planner.tensor(cache.successor).cache is cache

    def _compute_again(self, successors: set[ir.Value], kept: Dim, reusable: Mapping[ir.Value, int]) -> None:
        planner = self._planner
        needed = cone(successors, self._stored_apart(successors, reusable))
        starts = {
            value: _first_tokens(planner.tensor(value), reusable[value], kept)
            for value in needed.sources
            if value in reusable
        }
        choices = dict(planner.program.choices)
        planner.start_over()
        sizes = self._call.sizes
        lowering = CallLowering(
            planner, self._interface, replace(self._call, sizes=lengths(sizes[BATCH], kept, sizes[PAST]))
        )
        states = lowering.bind_inputs()
        for value, tensor in starts.items():
            planner.bind(value, tensor)
        nodes = set(needed.nodes)
        planner.lower_all([node for node in planner.graph.nodes if node in nodes])
        if not planner.program.updated.isdisjoint(planner.program.commits):
            raise Unsupported("other state follows from a recurrent state")
        lowering.carry([state for state in states if state[0].successor in successors])
        planner.program.choices = choices

    def _stored_apart(self, successors: set[ir.Value], reusable: Mapping[ir.Value, int]) -> set[ir.Value]:
        """The reusable values on the way to `successors` that can be read without reading any state."""
        found = set(reusable) - successors
        while True:
            sources = [value for value in cone(successors, found).sources if value in found]
            read_state = {
                value
                for value in sources
                if any(map(self._is_state, scalar.buffers_of(self._planner.tensor(value).flat())))
            }
            if not read_state:
                return found
            found -= read_state

    def _is_state(self, buffer: Buffer) -> bool:
        return any(buffer is cache.buffer for cache, _ in self._states)


def _first_tokens(tensor: Tensor, axis: int, count: Dim) -> Tensor:
    return Tensor(with_axis(tensor.shape, axis, count), tensor.dtype, tensor.at)


def _hold_for_any_count(planner: Planner, kept: Dim, sequence: Dim) -> None:
    """The host chooses a plan before it knows `kept`, so what the plan assumes must hold for each value of that."""
    program = planner.program
    symbol = expr.as_atom(kept)
    counts = [{symbol: expr.minimum(count, sequence)} for count in range(1, program.bound(sequence) + 1)]
    dims = program.dims
    dims.guards = {expr.substitute(guard, count): None for guard in dims.guards for count in counts}
    if not dims.allows(dims.example):
        raise Unsupported("its shape arithmetic differs with the number of accepted tokens")
    program.checks = [
        check
        if isinstance(check.indices, Buffer)
        else replace(check, indices=expr.substitute(check.indices, count), extent=expr.substitute(check.extent, count))
        for check in program.checks
        for count in counts
    ]
