"""Route `matvec` on WebGPU: the portable kernel for a few rows, with a dense or a quantized weight."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.graph import expr
from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.matmul import Fusible, MatmulStep, QuantizedWeight
from runtime.plan.ir.program import Program
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, matvec_arrays, matvec_functions

_THREADS = 256
_MAX_THREAD_ROWS = 8
_STREAMED_ELEMENTS = 1 << 22
_WIDE_CHUNK = 8
_BLOCK = 4  # the rows, and the columns, of a thread that does not take all rows


@dataclass(frozen=True)
class OwnedColumn:
    """A column of the weight that a thread multiplies."""

    slot: int  # among the thread's sums of a row
    offset: int  # from the thread's first column of the epilogue
    part_offset: int


@dataclass(frozen=True)
class ChunkLoad:
    """One of the chunks of a column that a thread loads in an iteration."""

    index: int
    offset: int  # from the iteration's first chunk
    may_overrun: bool  # whether the last iteration can take it past the end of `k`


@dataclass(frozen=True)
class PackedLevel:
    """Where a level lies in a chunk of four words."""

    word: str
    shift: int


@dataclass(frozen=True, kw_only=True)
class MatvecOptions(EpilogueOptions):
    template = "portable/matvec.wgsl"

    k: int
    max_rows: int  # of a thread
    row_blocks: int  # the neighboring workgroups that take those of the same columns
    chunk_size: int  # the elements along `k` that one load brings
    level_bits: int  # zero unless a chunk is packed levels, which the kernel unpacks itself
    lanes: int  # the threads that share a column
    thread_columns: int  # the columns of each part that a thread owns
    unroll: int  # the chunks of a column that a thread loads in one iteration
    shuffles: bool  # whether four neighboring threads add up their sums before they store them
    has_norm: bool
    epsilon: float  # of the norm

    @property
    def in_vectors(self) -> bool:
        return self.chunk_size > 1

    @property
    def in_words(self) -> bool:
        """Whether a chunk is 16 bytes of float16, which the kernel unpacks itself."""
        return self.chunk_size == _WIDE_CHUNK and not self.level_bits

    @property
    def chunks(self) -> int:
        return self.k // self.chunk_size

    @property
    def iteration_chunks(self) -> int:
        return self.lanes * self.unroll

    @property
    def chunk_loads(self) -> list[ChunkLoad]:
        is_ragged = self.chunks % self.iteration_chunks != 0
        return [ChunkLoad(i, i * self.lanes, may_overrun=is_ragged and i > 0) for i in range(self.unroll)]

    @property
    def chunk_vectors(self) -> int:
        """The vectors of four elements of `x` that one chunk is multiplied with. A lone element counts as one."""
        return -(-self.chunk_size // 4)

    @property
    def row_vectors(self) -> int:
        return self.k // 4

    @property
    def packed_levels(self) -> list[list[PackedLevel]]:
        """The four levels for each of `chunk_vectors`."""
        levels = []
        for position in range(4 * self.chunk_vectors):
            word, shift = divmod(position * self.level_bits, 32)
            levels.append(PackedLevel("xyzw"[word], shift))
        return [levels[start : start + 4] for start in range(0, len(levels), 4)]

    @property
    def level_mask(self) -> int:
        return (1 << self.level_bits) - 1

    @property
    def lane_groups(self) -> int:
        return _THREADS // self.lanes

    @property
    def owned_columns(self) -> list[OwnedColumn]:
        columns: list[OwnedColumn] = []
        for offset in range(self.thread_columns):
            for part_offset in self.part_offsets:
                columns.append(OwnedColumn(len(columns), offset, part_offset))
        return columns

    @property
    def squares_slot(self) -> int:
        """The norm's sum of squares comes after the sums of the columns."""
        return self.thread_columns * self.num_parts

    @property
    def slot_starts(self) -> range:
        """Where each slot of a thread's sums starts in shared memory."""
        slots = self.squares_slot + 1 if self.has_norm else self.squares_slot
        return range(0, slots * _THREADS, _THREADS)

    @property
    def shared_sums(self) -> int:
        return self.slot_starts.stop

    @property
    def summed_lanes(self) -> range:
        """The lanes whose stored sums add up to a column's."""
        return range(0, self.lanes, 4 if self.shuffles else 1)


def _chunk_size(step: MatmulStep, max_rows: int, target: Target) -> int:
    """One element, a vector of four, or 16 bytes."""
    weight = step.weight
    if weight.vectors is None:
        return 1
    if weight.bits:
        return 128 // weight.bits
    is_wide = target.backend == "webgpu" and weight.vectors.dtype == ir.DataType.FLOAT16 and step.k % _WIDE_CHUNK == 0
    return _WIDE_CHUNK if is_wide and _streams(step, max_rows) else 4


def _takes_row_blocks(step: MatmulStep, max_rows: int) -> bool:
    is_dense = step.weight.vectors is not None and not step.weight.bits
    return max_rows > (2 if is_dense else _MAX_THREAD_ROWS)


def _streams(step: MatmulStep, max_rows: int) -> bool:
    """Whether the weight is large enough to occupy the device with few threads, that each have many loads under way."""
    return max_rows == 1 and not step.weight.bits and step.n * step.k >= _STREAMED_ELEMENTS


def _thread_columns(step: MatmulStep, max_rows: int, target: Target) -> int:
    """A thread's columns share its loads of `x`, which outweigh those of a quantized weight, or if rows are many."""
    if _takes_row_blocks(step, max_rows):
        return _BLOCK // step.epilogue.num_parts
    if _streams(step, max_rows):
        return 2 // step.epilogue.num_parts
    if not isinstance(step.weight, QuantizedWeight) or max_rows > 2:
        return 1
    weight_columns = 4 if step.n >= 64 * target.multiprocessors else 2
    return max(weight_columns // step.epilogue.num_parts, 1)


def _lanes(*, chunks: int, min_loads: int, lane_groups: int, target: Target) -> int:
    """As many as leave each `min_loads` chunks, but fewer where all the groups of lanes would flood the device."""
    lanes = 128
    while lanes > 8 and lanes > chunks // min_loads:
        lanes //= 2
    while lanes > 32 and lane_groups * lanes > 4096 * target.multiprocessors:
        lanes //= 2
    return lanes


def _options(step: MatmulStep, program: Program) -> MatvecOptions:
    target = program.target
    epilogue = step.epilogue
    max_rows = program.bound(step.m)
    chunk_size = _chunk_size(step, max_rows, target)
    chunks = step.k // chunk_size
    if isinstance(step.weight, QuantizedWeight):
        min_loads = 1
        max_unroll = 1
    elif _streams(step, max_rows):
        min_loads = 32 // chunk_size if chunk_size > 1 else 8
        max_unroll = 9
    elif max_rows == 1:
        min_loads = 2
        max_unroll = 6
    else:
        min_loads = 4
        max_unroll = 3 if max_rows > 2 else 4
    thread_columns = _thread_columns(step, max_rows, target)
    thread_rows = min(_BLOCK, max_rows) if _takes_row_blocks(step, max_rows) else max_rows
    row_blocks = -(-max_rows // max(thread_rows, 1))
    lane_groups = epilogue.columns // thread_columns * row_blocks
    lanes = _lanes(chunks=chunks, min_loads=min_loads, lane_groups=lane_groups, target=target)
    return MatvecOptions(
        columns=epilogue.columns,
        part_offsets=epilogue.part_offsets,
        k=step.k,
        max_rows=thread_rows,
        row_blocks=row_blocks,
        chunk_size=chunk_size,
        level_bits=0 if step.weight.vectors is None else step.weight.bits,
        lanes=lanes,
        thread_columns=thread_columns,
        unroll=min(-(-chunks // lanes), max_unroll),
        shuffles=target.subgroups,
        has_norm=step.norm is not None,
        epsilon=step.norm.epsilon if step.norm else 0.0,
    )


def portable_kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    options = _options(step, program)
    arrays = matvec_arrays(step)
    if options.in_words:
        arrays["weight"] = replace(arrays["weight"], width=_WIDE_CHUNK, in_words=True)
    kernel = Kernel(
        label=step.label,
        options=options,
        groups=options.row_blocks * expr.ceil_div(options.columns, options.lane_groups * options.thread_columns),
        threads=_THREADS,
        functions=matvec_functions(step),
        arrays=arrays,
        sizes={"M": step.m},
        loop_iterations=options.chunks // options.lanes + 1,
    )
    return [kernel]


LOWERING = RouteLowering(kernels=portable_kernels, fusible=Fusible(norm_prologue=True, max_epilogue_parts=2))
