"""The `hopper_chunked` route: the solve kernel of `chunked`, then a scan that uses warpgroup matmuls."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.ops.gdn import routes
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.lower.gdn import chunked
from runtime.plan.lower.gdn.call import DeltaCall

_THREADS = 256  # one warpgroup multiplies, and one copies


@dataclass(frozen=True, kw_only=True)
class HopperScanOptions(chunked.ScanOptions):
    template = "cuda/delta_hopper_scan.cu"

    @property
    def padded_key_size(self) -> int:
        return routes.hopper_key_size(self.geometry)


def lower(call: DeltaCall) -> None:
    queries_and_keys = chunked.query_key_arrays(call)
    solve = chunked.solve_kernel(call, queries_and_keys)
    arrays = {
        **queries_and_keys,
        **chunked.region_arrays(call, written=False),
        "values": Array(call.operands.materialize("value")),
        "out": Array(call.output, written=True),
    }
    scan = Kernel(
        label=call.label,
        options=HopperScanOptions(geometry=call.geometry, has_past=call.state.past is not None),
        groups=chunked.scan_blocks(call),
        threads=_THREADS,
        functions=call.operands.readers() | call.state.element_functions(),
        arrays=arrays,
        shared_bytes=routes.hopper_shared_bytes(call.geometry),
    )
    call.program.steps.extend([solve, scan])
