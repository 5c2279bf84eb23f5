"""The `recurrent` route's kernels for one token, and for a few drafted ones, on CUDA. A block owns a head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from runtime.ops.gdn import Geometry
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.options import HeadOptions
from runtime.plan.lower.gdn.call import DeltaCall
from runtime.plan.lower.gdn.state import VECTOR_WIDTH

_THREADS = 512
_LANES = 8  # the threads that share a value channel
_MAX_STATE_VECTORS = 16  # in the registers of one thread
_MAX_VERIFIED_VALUES = 256  # of a head, for its tokens to fit in shared memory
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


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(DecodeStepOptions):
    template = "cuda/delta_verify.cu"

    @property
    def output_loads(self) -> int:
        """The results of a token that each lane of a warp finishes."""
        return -(-self.geometry.value_size // 32)


def can_serve(call: DeltaCall) -> bool:
    """Whether each request has one token or drafts, a block can hold a head's whole state, and it is faster."""
    geometry = call.geometry
    operands = call.operands
    is_one_token = operands.max_length == 1 and not operands.ragged and not geometry.capture_capacity
    has_drafts = call.state.is_deferred and not geometry.per_key and geometry.value_size <= _MAX_VERIFIED_VALUES
    if not (is_one_token or has_drafts) or geometry.key_size % VECTOR_WIDTH:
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
    options = (VerifyOptions if state.is_deferred else DecodeStepOptions)(
        geometry=geometry,
        has_past=state.past is not None,
        past_array=state.past_array,
        loads_state_early=state.in_place or past_is_constant,  # then no other kernel writes it
        head_functions=dict.fromkeys(_STAGED_FUNCTIONS, geometry.key_size),
        accepts_epilogue=True,
        output_head_size=geometry.value_size,
    )
    arrays = state.vector_arrays()
    if state.is_deferred:
        arrays["state_update"] = Array(call.state_update, written=True)
    return Kernel(
        label=call.label,
        options=options,
        groups=call.total_heads,
        threads=_THREADS,
        functions={**call.operands.all_readers(), "put": call.output_writer()},
        arrays=arrays,
        sizes={"LENGTH": call.operands.max_length},
    )
