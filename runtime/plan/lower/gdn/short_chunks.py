"""WebGPU's `chunked` route, in two kernels. Without tensor cores, chunks of a few tokens cost least.

The solve kernel prepares every chunk in parallel, and the scan kernel carries the state through them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph import expr
from runtime.ops.gdn import Geometry, short_tiling
from runtime.ops.gdn.short_tiling import FactorLayout
from runtime.plan.ir.kernel import Array, Kernel, buffer_reader, buffer_writer
from runtime.plan.ir.options import Options
from runtime.plan.lower.gdn.call import DeltaCall

_SOLVE_THREADS = 64
_MAX_TEAM = 4  # shuffles reach so many neighbours, whatever the size of a subgroup
_MAX_KEPT_VECTORS = 2  # of each key


@dataclass(frozen=True, kw_only=True)
class _ChunkOptions(Options):
    geometry: Geometry
    threads: int
    in_arrays: bool  # whether the operands are bound as arrays, or else read through functions
    in_words: bool  # whether those arrays hold pairs of float16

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
    slices: int  # of a column's key channels
    team: int  # the neighbouring invocations that own as many columns together

    @property
    def keeps_keys(self) -> bool:
        """Whether a chunk's keys stay in registers until the state is updated, which saves a barrier."""
        return self.geometry.delta and self.own_vectors <= _MAX_KEPT_VECTORS

    @property
    def row_items(self) -> int:
        """In a head's row of the array of values."""
        return self.geometry.value_size // 2 if self.in_words else self.geometry.value_size

    @property
    def columns(self) -> int:
        return self.threads // self.slices

    @property
    def own_vectors(self) -> int:
        """Of each of an invocation's columns."""
        return self.row_vectors // (self.slices * self.team)

    @property
    def team_distances(self) -> list[int]:
        """Of the shuffles that add up a team's sums."""
        return [distance for distance in (2, 1) if distance < self.team]

    @property
    def groups_per_head(self) -> int:
        return -(-self.geometry.value_size // self.columns)

    @property
    def products(self) -> list[tuple[str, str, int]]:
        """The sums over a column of the state, each with what multiplies it, and the first row of that in `tiles`."""
        read = ("read", "queries", 0)
        return [read, ("recalled", "keys", self.chunk)] if self.geometry.delta else [read]


def _operand_arrays(call: DeltaCall) -> dict[str, Array]:
    """The queries, the keys and the values as they lie in memory, if each can be read so through one binding."""
    geometry = call.geometry
    program = call.program
    widest_row = max(geometry.key_heads * geometry.key_size, geometry.heads * geometry.value_size)
    is_too_large = 4 * program.total_bound(call.operands.tokens * widest_row) > program.target.binding_bytes
    if geometry.key_size % 8 or geometry.value_size % 8 or is_too_large:
        return {}
    query, key, value = map(call.operands.materialize, ("query", "key", "value"))
    if program.stacking and not all(map(program.stacking.is_aligned, (query, key, value))):
        return {}
    if len({query.dtype, key.dtype, value.dtype}) > 1:
        return {}
    in_words = query.dtype == ir.DataType.FLOAT16
    return {
        "query_vectors": Array(query, width=4, in_words=in_words),
        "key_vectors": Array(key, width=4, in_words=in_words),
        "values": Array(value, width=2 if in_words else 1, in_words=in_words),
    }


def _in_words(arrays: dict[str, Array]) -> bool:
    return any(array.in_words for array in arrays.values())


def _slices(call: DeltaCall) -> int:
    """Twice as many, in workgroups of half the columns, where few heads would leave half of the device idle."""
    target = call.program.target
    slices = short_tiling.SLICES
    groups = call.program.total_bound(call.total_heads) * -(-call.geometry.value_size // short_tiling.COLUMNS)
    keeps_teams = target.subgroups and short_tiling.row_vectors(call.geometry) % (2 * slices * _MAX_TEAM) == 0
    return 2 * slices if keeps_teams and 2 * groups <= target.multiprocessors else slices


def _solve_kernel(call: DeltaCall, arrays: dict[str, Array]) -> Kernel:
    options = SolveOptions(
        geometry=call.geometry, threads=_SOLVE_THREADS, in_arrays=bool(arrays), in_words=_in_words(arrays)
    )
    chunks = expr.ceil_div(call.operands.max_length, options.chunk)
    readers = call.operands.readers("decay", "beta", *(() if arrays else ("query", "key")))
    return Kernel(
        label=call.label,
        options=options,
        groups=call.total_heads * chunks,
        threads=options.threads,
        functions=readers | {"put_factor": buffer_writer(call.regions["factors"])},
        arrays={name: array for name, array in arrays.items() if name != "values"},
        sizes={"CHUNKS": chunks},
    )


def _scan_kernel(call: DeltaCall, arrays: dict[str, Array]) -> Kernel:
    slices = _slices(call)
    slice_vectors = short_tiling.row_vectors(call.geometry) // slices
    options = ScanOptions(
        geometry=call.geometry,
        threads=short_tiling.SLICES * short_tiling.COLUMNS,
        in_arrays=bool(arrays),
        in_words=_in_words(arrays),
        has_past=call.state.past is not None,
        slices=slices,
        team=math.gcd(slice_vectors, _MAX_TEAM) if call.program.target.subgroups else 1,
    )
    readers = call.operands.readers(*(() if arrays else ("query", "key", "value")))
    writers = {"put": call.output_writer(), **call.state.element_functions()}
    return Kernel(
        label=call.label,
        options=options,
        groups=call.total_heads * options.groups_per_head,
        threads=options.threads,
        functions=readers | writers | {"load_factor": buffer_reader(call.regions["factors"])},
        arrays=arrays,
        loop_iterations=expr.ceil_div(call.operands.max_length, options.chunk) + 1,
    )


def lower(call: DeltaCall) -> None:
    call.operands.compute_once("query", "key", "value")
    arrays = _operand_arrays(call)
    for make in (_solve_kernel, _scan_kernel):
        kernel = make(call, arrays)
        call.add_kernel(kernel if call.program.can_bind(kernel) else make(call, {}))
