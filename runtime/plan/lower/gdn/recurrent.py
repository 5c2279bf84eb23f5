"""The `recurrent` route: the delta rule token by token, on either backend."""

from __future__ import annotations

import onnx_ir as ir

from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, buffer_writer
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.gdn import decode_step
from runtime.plan.lower.gdn.call import DeltaCall
from runtime.plan.lower.gdn.recurrent_options import THREADS, RecurrentOptions
from runtime.plan.lower.gdn.state import VECTOR_WIDTH

_MAX_STAGED_FLOATS = 2560  # of queries, keys, values and decays that a workgroup holds at once
_MAX_STAGED_TOKENS = 16


def lower_for_cuda(call: DeltaCall) -> None:
    if decode_step.can_serve(call):
        call.program.steps.append(decode_step.kernel(call))
    else:
        _lower_token_loop(call, lanes=8)


def lower_for_webgpu(call: DeltaCall) -> None:
    _lower_token_loop(call, lanes=4)


def _lower_token_loop(call: DeltaCall, *, lanes: int) -> None:
    options = _options(call, lanes)
    arrays = call.state.vector_arrays() if options.vectorized else {}
    functions = {} if options.vectorized else call.state.element_functions()
    functions["put"] = call.output_writer()
    if call.geometry.capture_capacity:
        functions["store_update"] = buffer_writer(call.state_update)
    if call.geometry.capture_capacity and not call.state.is_deferred:
        _clear_state_update(call)
    functions |= call.operands.all_readers()
    stages = call.operands.max_length // options.staged_tokens + 1
    kernel = Kernel(
        label=call.label,
        options=options,
        groups=call.total_heads * options.groups_per_head,
        threads=THREADS,
        functions=functions,
        arrays=arrays,
        sizes={"LENGTH": call.operands.max_length},
        loop_iterations=stages * (options.staged_tokens + 2),
    )
    call.add_kernel(kernel)


def _options(call: DeltaCall, lanes: int) -> RecurrentOptions:
    geometry = call.geometry
    program = call.program
    state = call.state
    fits_one_binding = program.max_bytes(state.present) <= program.target.binding_bytes
    is_decode = call.operands.max_length == 1
    return RecurrentOptions(
        geometry=geometry,
        lanes=lanes,
        staged_tokens=_staged_tokens(call, lanes),
        use_subgroups=program.target.subgroups,
        ragged=call.operands.ragged,
        has_past=state.past is not None,
        past_array=state.past_array,
        stores_state=not state.is_deferred,
        vectorized=geometry.key_size % VECTOR_WIDTH == 0 and fits_one_binding,
        head_functions=dict.fromkeys(("query", "key"), geometry.key_size) if is_decode else {},
    )


def _staged_tokens(call: DeltaCall, lanes: int) -> int:
    key_sized_rows = 3 if call.geometry.per_key else 2  # the query, the key, and perhaps the decays
    floats_per_token = key_sized_rows * call.geometry.key_size + THREADS // lanes
    fitting = max(_MAX_STAGED_FLOATS // floats_per_token, 1)
    return min(fitting, _MAX_STAGED_TOKENS, call.program.bound(call.operands.max_length))


def _clear_state_update(call: DeltaCall) -> None:
    """The kernel writes only the tokens that it captures."""
    zeros = Tensor((call.state_update.count,), ir.DataType.FLOAT, lambda _: scalar.constant(0))
    call.program.copy(zeros, call.state_update)
