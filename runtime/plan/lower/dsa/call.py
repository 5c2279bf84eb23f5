"""The sizes, inputs and scratch memory of one DynamicSparseAttention node."""

from __future__ import annotations

from collections.abc import Mapping

from runtime.graph.expr import Dim
from runtime.ops.dsa import KEYS, VALUES, Geometry, Slot
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext

_CACHE_SLOTS = (KEYS.past, VALUES.past, KEYS.auxiliary, VALUES.auxiliary)
_SPARE_BINDINGS = 8  # what the validating kernel may need besides the node's inputs


class SparseCall:
    """A `token` numbers the new tokens of all requests together, and `b` numbers a request."""

    def __init__(self, ctx: LoweringContext, geometry: Geometry, regions: Mapping[str, Buffer]) -> None:
        self.ctx = ctx
        self.program = ctx.program
        self.geometry = geometry
        self.regions = regions
        self.batch, self.sequence, _ = ctx.shape
        self.tokens = self.batch * self.sequence
        self.selected = ctx.op.shape(Slot.INDICES)[1]
        self.max_candidates = self.selected + geometry.window
        self.cache_shape = ctx.results[KEYS.present].shape or ()
        self.capacity = self.cache_shape[2]
        self.auxiliary_rows = ctx.op.shape(Slot.AUXILIARY_KEY)[2] if geometry.window else 0
        self.inputs = self._inlined_inputs()  # all but the caches
        self.can_bind_all_inputs = self._fit_inputs_to_bindings()

    def _inlined_inputs(self) -> dict[Slot, Tensor]:
        inputs = {}
        for slot in Slot:
            tensor = None if slot in _CACHE_SLOTS else self.ctx.optional(slot)
            if tensor is not None:
                inputs[slot] = self.program.inline(tensor)
        return inputs

    def _fit_inputs_to_bindings(self) -> bool:
        """Whether one kernel can read all the inputs. If not, each that reads several buffers is stored in one."""
        buffers = {tensor: scalar.buffers_of(tensor.flat()) for tensor in self.inputs.values() if tensor.count != 0}
        if len(set().union(*buffers.values())) + _SPARE_BINDINGS <= self.program.target.bindings:
            return True
        for tensor, read in buffers.items():
            if len(read) > 1:
                self.program.materialize(tensor)
        return False

    def total_length(self, b: Dim) -> Scalar:
        """A request's tokens, new ones included. A length that overflows the cache is clamped to `capacity + 1`."""
        last = self.inputs[Slot.SEQLENS_K].reshaped((b,), (self.batch,))
        clamped = apply("Max", apply("Min", last, scalar.dim(self.capacity)), scalar.dim(-1))
        return clamped + scalar.dim(1)

    def cache_position(self, token: Dim) -> Scalar:
        return self.total_length(token // self.sequence) + scalar.dim(token % self.sequence - self.sequence)

    def rotary_position(self, token: Dim) -> Scalar:
        if Slot.POSITIONS in self.inputs:
            return self.inputs[Slot.POSITIONS].reshaped((token,), (self.tokens,))
        return self.cache_position(token)
