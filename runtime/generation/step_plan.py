"""Plan one step of a `Generator`: a call of the model on a padded batch, and sampling."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from runtime.generation.lowering import Call, StateKey, lower_call
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.interface import PAST, SEQUENCE, TOTAL, Interface, lengths
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.sampling import SETTINGS, SamplingCall, add_sampling
from runtime.plan.plan import Plan
from runtime.plan.planner import Planner

RING_STEPS = 4  # the host reads a token while at most one more step is queued
_INT32 = ir.DataType.INT32
_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class StepKind:
    batch: int
    decode: bool
    padded: bool
    filtered: bool


@dataclass(frozen=True, eq=False)
class StepPlan:
    plan: Plan
    logits: Buffer


def plan_step(
    graph: Graph,
    interface: Interface,
    target: Target,
    kind: StepKind,
    *,
    context: int,
    chunk: int,
    example: Mapping[str, int],
) -> StepPlan:
    """Raises `Unsupported` if the step cannot stay on the device."""
    planner = Planner(graph, target, {PAST: context - 1, SEQUENCE: chunk}, example)
    return _StepPlanner(planner, interface, kind, context).plan()


class _StepPlanner:
    def __init__(self, planner: Planner, interface: Interface, kind: StepKind, context: int) -> None:
        self._planner = planner
        self._program = planner.program
        self._interface = interface
        self._kind = kind
        self._context = context
        self._sizes = lengths(kind.batch, 1 if kind.decode else expr.symbol(SEQUENCE, 1), expr.symbol(PAST))
        self._externals: dict[Hashable, Buffer] = {}

    def plan(self) -> StepPlan:
        call = Call(sizes=self._sizes, context=self._context, tokens=self._tokens, state=self._state, padding=self._pad)
        logits = lower_call(self._planner, self._interface, call)
        self._sample(logits.buffer, logits.vocabulary)
        return StepPlan(self._planner.finish([], [logits.buffer]), logits.buffer)

    def _external(self, key: Hashable, dtype: ir.DataType, count: Dim) -> Buffer:
        return self._externals.setdefault(key, Buffer(self._program.target.storage(dtype), count, "external", key))

    def _tokens(self, shape: Shape, dtype: ir.DataType) -> Tensor:
        buffer = self._external("next" if self._kind.decode else "prompt", _INT32, expr.product(shape))
        return from_buffer(buffer, shape, dtype)

    def _state(self, key: StateKey, dtype: ir.DataType, capacity: Shape) -> Buffer:
        return self._external(key, dtype, expr.product(capacity))

    def _pad(self, row: Dim) -> Scalar:
        if not self._kind.padded:
            return scalar.dim(0)
        return scalar.load(self._external("pads", _INT32, self._kind.batch), row)

    def _sample(self, logits: Buffer, vocabulary: Dim) -> None:
        batch = self._kind.batch
        call = SamplingCall(
            batch=batch,
            vocabulary=vocabulary,
            total_length=self._sizes[TOTAL],
            padding=self._pad,
            filtered=self._kind.filtered,
            ring_steps=RING_STEPS,
            logits=logits,
            settings=self._external("settings", _FLOAT, len(SETTINGS)),
            seeds=self._external("seeds", _INT32, batch),
            cuts=self._external("cuts", _INT32, batch),
            next_tokens=self._external("next", _INT32, batch),
            ring=self._external("ring", _INT32, RING_STEPS * batch),
            lengths=self._planner.lengths,
        )
        add_sampling(self._program, call)
