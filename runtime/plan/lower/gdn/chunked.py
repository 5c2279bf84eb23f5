"""The `chunked` route: prefill on tensor cores, in two kernels.

The solve kernel prepares every chunk of 64 tokens in parallel, and the scan kernel carries the state through them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gdn import Geometry, routes
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.options import Options
from runtime.plan.lower.gdn.call import DeltaCall

_THREADS = 128
_SCAN_CHANNELS = 64  # the value channels of one block


@dataclass(frozen=True, kw_only=True)
class SolveOptions(Options):
    template = "cuda/delta_chunk_solve.cu"

    geometry: Geometry


@dataclass(frozen=True, kw_only=True)
class ScanOptions(Options):
    template = "cuda/delta_chunk_scan.cu"

    geometry: Geometry
    has_past: bool  # or else the state starts as zeros


def lower(call: DeltaCall) -> None:
    queries_and_keys = query_key_arrays(call)
    solve = solve_kernel(call, queries_and_keys)
    scan = Kernel(
        label=call.label,
        options=ScanOptions(geometry=call.geometry, has_past=call.state.past is not None),
        groups=scan_blocks(call),
        threads=_THREADS,
        functions={**call.operands.readers("value"), "put": call.output_writer(), **call.state.element_functions()},
        arrays=queries_and_keys | region_arrays(call, written=False),
        shared_bytes=routes.scan_shared_bytes(call.geometry),
    )
    call.program.steps.extend([solve, scan])


def solve_kernel(call: DeltaCall, queries_and_keys: Mapping[str, Array]) -> Kernel:
    """Fills the recipe's regions, with a block for each chunk of each head."""
    chunks = expr.ceil_div(call.operands.max_length, routes.CHUNK)
    return Kernel(
        label=call.label,
        options=SolveOptions(geometry=call.geometry),
        groups=call.total_heads * chunks,
        threads=_THREADS,
        functions=call.operands.readers("decay", "beta"),
        arrays={**queries_and_keys, **region_arrays(call, written=True)},
        sizes={"CHUNKS": chunks},
        shared_bytes=routes.solve_shared_bytes(call.geometry),
    )


def scan_blocks(call: DeltaCall) -> Dim:
    return call.total_heads * expr.ceil_div(call.geometry.value_size, _SCAN_CHANNELS)


def query_key_arrays(call: DeltaCall) -> dict[str, Array]:
    return {"queries": Array(call.operands.materialize("query")), "keys": Array(call.operands.materialize("key"))}


def region_arrays(call: DeltaCall, *, written: bool) -> dict[str, Array]:
    return {name: Array(buffer, written=written) for name, buffer in call.regions.items()}
