"""Apply the updates that a call has captured in `state_update`, for those of its tokens that are kept."""

from __future__ import annotations

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gdn import OP_TYPE
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, map_kernel
from runtime.plan.ir.scalar import Scalar
from runtime.plan.lower.gdn.call import DeltaCall


def commit_kernel(call: DeltaCall, kept: Dim) -> Kernel:
    """For each token, `state = decay * state + outer(delta, key)`. It is a map, so that layers share a launch."""
    geometry = call.geometry
    state = call.state.present
    layout = geometry.capture_layout
    widths = geometry.capture_widths
    shape = (call.operands.requests, geometry.heads, geometry.value_size, geometry.key_size)

    def stores(i: Dim) -> list[Store]:
        request, head, column, channel = expr.unravel(i, shape)
        own_decay = head * geometry.key_size + channel if geometry.per_key else head
        own_key = layout.keys_start + head // geometry.group * geometry.key_size + channel
        own_delta = layout.deltas_start + head * geometry.value_size + column

        def captured(offset: Dim) -> Scalar:
            return scalar.load(call.state_update, request * layout.size + offset)

        value = scalar.load(state, i)
        for token in range(geometry.capture_capacity):
            decayed = value * captured(own_decay + token * widths.decays)
            written = captured(own_delta + token * widths.deltas) * captured(own_key + token * widths.keys)
            value = scalar.apply("Where", scalar.less(token, kept), decayed + written, value)
        return [Store(state, i, value)]

    return map_kernel(f"{OP_TYPE} (commit)", expr.product(shape), stores)
