"""WebGPU's `chunked` route, in two kernels. Without tensor cores, chunks of a few tokens cost least.

The solve kernel prepares every chunk in parallel, and the scan kernel carries the state through them.
"""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph import expr
from runtime.ops.gdn import Geometry, short_tiling
from runtime.ops.gdn.short_tiling import FactorLayout
from runtime.plan.ir.kernel import Kernel, buffer_reader, buffer_writer
from runtime.plan.ir.options import Options
from runtime.plan.lower.gdn.call import DeltaCall

_SOLVE_THREADS = 64


@dataclass(frozen=True, kw_only=True)
class _ChunkOptions(Options):
    geometry: Geometry
    threads: int

    @property
    def chunk(self) -> int:
        return short_tiling.chunk_tokens(self.geometry)

    @property
    def layout(self) -> FactorLayout:
        return short_tiling.factor_layout(self.geometry)

    @property
    def row_vectors(self) -> int:
        """Of a query or a key in workgroup memory."""
        return short_tiling.row_vectors(self.geometry)

    @property
    def passes(self) -> range:
        """The first vector of each pass in which the invocations fill a tile."""
        return range(0, self.chunk * self.row_vectors, self.threads)


@dataclass(frozen=True, kw_only=True)
class SolveOptions(_ChunkOptions):
    template = "webgpu/delta_short_solve.wgsl"

    @property
    def pitch(self) -> int:
        """Rows are padded against bank conflicts."""
        return self.row_vectors + 1


@dataclass(frozen=True, kw_only=True)
class ScanOptions(_ChunkOptions):
    template = "webgpu/delta_short_scan.wgsl"

    has_past: bool  # or else the state starts as zeros

    @property
    def slices(self) -> int:
        return short_tiling.SLICES

    @property
    def columns(self) -> int:
        return short_tiling.COLUMNS

    @property
    def slice_vectors(self) -> int:
        return self.row_vectors // self.slices

    @property
    def groups_per_head(self) -> int:
        return -(-self.geometry.value_size // self.columns)

    @property
    def products(self) -> list[tuple[str, str]]:
        """The sums over a column of the state, each with the tile that multiplies it."""
        return [("read", "queries"), ("recalled", "keys")] if self.geometry.delta else [("read", "queries")]


def lower(call: DeltaCall) -> None:
    operands = call.operands
    operands.compute_once("query", "key", "value")
    factors = call.regions["factors"]
    solving = SolveOptions(geometry=call.geometry, threads=_SOLVE_THREADS)
    chunks = expr.ceil_div(operands.max_length, solving.chunk)
    solve = Kernel(
        label=call.label,
        options=solving,
        groups=call.total_heads * chunks,
        threads=solving.threads,
        functions=operands.readers("query", "key", "decay", "beta") | {"put_factor": buffer_writer(factors)},
        sizes={"CHUNKS": chunks},
    )
    call.add_kernel(solve)
    threads = short_tiling.SLICES * short_tiling.COLUMNS
    scanning = ScanOptions(geometry=call.geometry, threads=threads, has_past=call.state.past is not None)
    writers = {"put": call.output_writer(), **call.state.element_functions()}
    scan = Kernel(
        label=call.label,
        options=scanning,
        groups=call.total_heads * scanning.groups_per_head,
        threads=scanning.threads,
        functions=operands.readers("query", "key", "value") | writers | {"load_factor": buffer_reader(factors)},
        loop_iterations=chunks + 1,
    )
    call.add_kernel(scan)
