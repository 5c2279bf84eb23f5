"""The recurrent state of a GatedDeltaNet node: where it lies, and how a template reaches it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Shape
from runtime.ops.gdn import Slot
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, buffer_writer, reader
from runtime.plan.ir.scalar import Buffer
from runtime.plan.ir.tensor import StateBuffer
from runtime.plan.lower.context import LoweringContext

VECTOR_WIDTH = 4


@dataclass(frozen=True, kw_only=True)
class StateBuffers:
    """The state before and after a call, each `[request, head, value channel, key channel]` in float32."""

    past: Buffer | None  # None stands for zeros
    present: Buffer
    is_deferred: bool = False  # the call leaves it as it is, and captures each token's update for later

    @property
    def in_place(self) -> bool:
        return self.past is self.present

    @property
    def past_array(self) -> str:
        """The one of `vector_arrays` from which the past is read."""
        return "present" if self.in_place else "past"

    def vector_arrays(self) -> dict[str, Array]:
        """For a template that moves the state in vectors. A buffer that is updated in place is bound once."""
        arrays = {"present": Array(self.present, written=not self.is_deferred, width=VECTOR_WIDTH)}
        if self.past is not None and not self.in_place:
            arrays["past"] = Array(self.past, width=VECTOR_WIDTH)
        return arrays

    def element_functions(self) -> dict[str, Function]:
        """For a template that moves the state one number at a time."""
        functions = {} if self.is_deferred else {"store_present": buffer_writer(self.present)}
        if past := self.past:
            functions["load_past"] = reader({"i": self.present.count}, lambda i: scalar.load(past, i))
        return functions


def state_buffers(ctx: LoweringContext, shape: Shape, *, can_defer: bool) -> StateBuffers:
    """State that stays on the device is updated in place, and any other is written to a new buffer."""
    program = ctx.program
    resident = _resident_state(ctx)
    past = None
    if resident and not resident.is_tentative:
        program.updated.add(resident.buffer)
        return StateBuffers(past=resident.buffer, present=resident.buffer)
    if resident and can_defer:
        return StateBuffers(past=resident.buffer, present=resident.buffer, is_deferred=True)
    if resident:
        past = resident.buffer
    elif ctx.op.has(Slot.STATE):
        past = program.materialize(ctx.input(Slot.STATE))
    return StateBuffers(past=past, present=program.scratch(ir.DataType.FLOAT, expr.product(shape)))


def _resident_state(ctx: LoweringContext) -> StateBuffer | None:
    """The state that only this node reads and writes, if there is one."""
    past = ctx.node.inputs[Slot.STATE] if ctx.op.has(Slot.STATE) else None
    if past is None or len(ctx.node.outputs) < 2:
        return None
    chain = _state_chain(past, ctx.node.outputs[1])
    resident = ctx.values.tensor(chain[0]).cache
    is_private = all(ctx.values.graph.uses[value] == 1 for value in chain)
    if resident and resident.is_observed and chain[0] is not past:
        return None
    if resident and is_private and resident.successor is chain[-1]:
        return resident
    return None


def _state_chain(past: ir.Value, present: ir.Value) -> list[ir.Value]:
    """The values that the state passes through, taking in a transpose on the way in that is undone on the way out.

    Such a pair can be left out where the state starts as zeros and never leaves the device.
    """
    producer = past.producer()
    consumers = present.consumers()
    if producer is not None and len(consumers) == 1 and _swaps_channels(producer) and _swaps_channels(consumers[0]):
        source = producer.inputs[0]
        if source is not None:
            return [source, past, present, consumers[0].outputs[0]]
    return [past, present]


def _swaps_channels(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm") or ()) == [0, 1, 3, 2]
