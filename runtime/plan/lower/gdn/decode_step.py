"""The `recurrent` route's kernel for a decode step on CUDA: one token, with a block for each head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from runtime.ops.gdn import Geometry
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.options import HeadOptions
from runtime.plan.lower.gdn.call import DeltaCall
from runtime.plan.lower.gdn.state import VECTOR_WIDTH

_THREADS = 512
_LANES = 8  # the threads that share a value channel
_MAX_STATE_VECTORS = 16  # in the registers of one thread
_BLOCKS_PER_MULTIPROCESSOR = 2
_STAGED_FUNCTIONS = ("query", "key")  # in the order of their rows in shared memory


class StagedInput(NamedTuple):
    """The query or the key, on its way into shared memory."""

    function: str
    row: int  # of the shared array


@dataclass(frozen=True, kw_only=True)
class DecodeStepOptions(HeadOptions):
    template = "cuda/delta_step.cu"
    prefetching_functions = ("put",)

    geometry: Geometry
    has_past: bool  # or else the state starts as zeros
    past_array: str
    loads_state_early: bool  # before the previous kernel has ended

    @property
    def warps_per_input(self) -> int:
        """The warps that stage the query, or the key. Each leaves a partial sum."""
        return -(-self.geometry.key_size // 32)

    @property
    def staged_inputs(self) -> list[StagedInput]:
        return [StagedInput(function, row) for row, function in enumerate(_STAGED_FUNCTIONS)]

    @property
    def summed_inputs(self) -> list[StagedInput]:
        return [StagedInput(function, _STAGED_FUNCTIONS.index(function)) for function in self.sums]


def can_serve(call: DeltaCall) -> bool:
    """Whether each request has one token, a block can hold a head's whole state, and it is the faster kernel."""
    geometry = call.geometry
    operands = call.operands
    if operands.max_length != 1 or operands.ragged or geometry.capture_capacity or geometry.key_size % VECTOR_WIDTH:
        return False
    vectors_per_row = -(-geometry.key_size // (_LANES * VECTOR_WIDTH))
    rows_per_thread = -(-geometry.value_size // (_THREADS // _LANES))
    # Counting at least two vectors also keeps the rows within the lanes, each of which writes one result.
    if max(vectors_per_row, 2) * rows_per_thread > _MAX_STATE_VECTORS:
        return False
    if call.program.stacking:  # the neighbors that it takes over save more than its turns cost
        return True
    max_blocks = call.program.bound(operands.requests) * geometry.heads
    return max_blocks <= _BLOCKS_PER_MULTIPROCESSOR * call.program.target.multiprocessors


def kernel(call: DeltaCall) -> Kernel:
    geometry = call.geometry
    state = call.state
    past_is_constant = state.past is not None and state.past.kind == "constant"
    options = DecodeStepOptions(
        geometry=geometry,
        has_past=state.past is not None,
        past_array=state.past_array,
        loads_state_early=state.in_place or past_is_constant,  # then no other kernel writes it
        head_functions=dict.fromkeys(_STAGED_FUNCTIONS, geometry.key_size),
        accepts_epilogue=True,
        output_head_size=geometry.value_size,
    )
    return Kernel(
        label=call.label,
        options=options,
        groups=call.total_heads,
        threads=_THREADS,
        functions={**call.operands.all_readers(), "put": call.output_writer()},
        arrays=state.vector_arrays(),
    )
