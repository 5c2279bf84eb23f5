"""The columns of the k greatest elements of each row, in ascending order, by radix select."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Kernel, Store, reader, writer
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.lower.indexer.lists import ListOptions

_PORTABLE_THREADS = 256
_CUDA_THREADS = 512
_MAX_CLUSTER = 8
_MIN_SEGMENT = 8 * _CUDA_THREADS  # for fewer keys another block in the cluster does not pay
_MAX_SEGMENT = 32 * _CUDA_THREADS
_BINS = 4096
_STATIC_BYTES = 1 << 10  # of shared memory, at most
_MAX_WHOLE_WIDTH = 32768  # without clusters, a few longer rows are cut into parts, in a launch of their own
_PASSES = 6  # over a row: one for each byte of a key, and two that collect


@dataclass(frozen=True, kw_only=True)
class Rankings:
    """Rows of `element(row, column)`. Only the first `length(row)` columns can be among the `k` best.

    Where that is no more than `k`, the first `k` columns are the best, and the row is not read.
    """

    rows: Dim
    width: Dim
    k: Dim
    element: Callable[[Dim, Dim], Scalar]
    length: Callable[[Dim], Scalar]


@dataclass(frozen=True, kw_only=True)
class PortableSelectOptions(ListOptions):
    """`put(row, rank, column, value)` is told the picks. Then the lists are made, if there are any."""

    template = "portable/indexer_select.wgsl"


@dataclass(frozen=True, kw_only=True)
class CudaSelectOptions(PortableSelectOptions):
    template = "cuda/indexer_select.cu"

    blocks_per_row: int
    segment: int  # the keys that a block stages at once
    max_k: int
    stores_columns: bool = True  # `put` stores its column as it is, in the array `picks`

    @property
    def shared_bytes(self) -> int:
        return 4 * (2 * _BINS + self.segment + 3 * self.max_k)

    @property
    def cluster_size(self) -> int:
        return self.blocks_per_row


class Picks(NamedTuple):
    """Each is `[rows, k]`. A value may differ from its element in the sign of a zero, or the bits of a NaN."""

    columns: Buffer
    values: Buffer


def add_select(program: Program, rankings: Rankings) -> Picks:
    """The last launch writes the picks."""
    max_width = program.bound(rankings.width)
    parts = math.isqrt(max_width // max(program.bound(rankings.k), 1))
    parts = min(parts, _idle_share(program, rankings))
    if _has_clusters(program) or max_width <= _MAX_WHOLE_WIDTH or parts < 2:
        return _add_kernel(program, rankings)
    return _add_in_parts(program, rankings, parts)


def _has_clusters(program: Program) -> bool:
    return program.target.backend == "cuda" and program.target.architecture >= 90


def _idle_share(program: Program, rankings: Rankings) -> int:
    """The workgroups that each row can have before the device is full."""
    return 2 * program.target.multiprocessors // max(program.total_bound(rankings.rows), 1)


def _add_in_parts(program: Program, whole: Rankings, parts: int) -> Picks:
    """The best of a row are the best of those of its parts. Columns past its end lose even a tie."""
    part_width = expr.maximum(expr.ceil_div(whole.width, parts), whole.k)

    def padded(row: Dim, column: Scalar) -> Scalar:
        element = whole.element(row, scalar.as_index(column, whole.width))
        return apply("Where", apply("Less", column, scalar.dim(whole.width)), element, scalar.constant(-math.inf))

    def unless_settled(row: Dim, length: Dim) -> Scalar:
        is_settled = apply("LessOrEqual", whole.length(row), scalar.dim(whole.k))
        return apply("Where", is_settled, scalar.dim(0), scalar.dim(length))

    def column_of(part: Dim, column: Dim) -> Scalar:
        return scalar.dim(part % parts * part_width + column)

    each_part = Rankings(
        rows=whole.rows * parts,
        width=part_width,
        k=whole.k,
        element=lambda part, column: padded(part // parts, column_of(part, column)),
        length=lambda part: unless_settled(part // parts, part_width),
    )
    survivors = _add_kernel(program, each_part, column_of)

    def survivor(row: Dim, position: Dim) -> Scalar:
        return scalar.load(survivors.columns, row * parts * whole.k + position)

    final = Rankings(
        rows=whole.rows,
        width=parts * whole.k,
        k=whole.k,
        element=lambda row, position: scalar.load(survivors.values, row * parts * whole.k + position),
        length=lambda row: unless_settled(row, parts * whole.k),
    )
    return _add_kernel(program, final, survivor)


def _cuda_options(program: Program, rankings: Rankings) -> CudaSelectOptions | None:
    """None before compute capability 8.0, or if the picks would not fit in a block's shared memory."""
    max_width = max(program.bound(rankings.width), 1)
    most = min(_MAX_CLUSTER, max_width // _MIN_SEGMENT, _idle_share(program, rankings))
    blocks = 1 << (max(most, 1).bit_length() - 1) if _has_clusters(program) else 1
    keys = 1 << (-(-max_width // blocks) - 1).bit_length()
    segment = min(max(keys, _MIN_SEGMENT), _MAX_SEGMENT)
    options = CudaSelectOptions(blocks_per_row=blocks, segment=segment, max_k=program.bound(rankings.k))
    target = program.target
    fits = options.shared_bytes + _STATIC_BYTES <= target.shared_bytes
    return options if target.backend == "cuda" and target.architecture >= 80 and fits else None


def _add_kernel(program: Program, rankings: Rankings, picked: Callable[[Dim, Dim], Scalar] | None = None) -> Picks:
    """`picked(row, column)` is stored in place of the column, if it is given."""
    rows = rankings.rows
    picks = Picks(*(program.scratch(dtype, rows * rankings.k) for dtype in (ir.DataType.INT32, ir.DataType.FLOAT)))

    def stores(row: Dim, rank: Dim, column: Dim, value: Scalar) -> list[Store]:
        offset = row * rankings.k + rank
        stored = picked(row, column) if picked else scalar.dim(column)
        return [Store(picks.columns, offset, stored), Store(picks.values, offset, value)]

    on_cuda = _cuda_options(program, rankings)
    threads = _CUDA_THREADS if on_cuda else _PORTABLE_THREADS
    arrays = {"picks": Array(picks.columns, written=True), "best": Array(picks.values, written=True)}
    kernel = Kernel(
        label="Indexer (select)",
        options=replace(on_cuda, stores_columns=picked is None) if on_cuda else PortableSelectOptions(),
        groups=rows * (on_cuda.blocks_per_row if on_cuda else 1),
        threads=threads,
        functions={
            "contenders": reader({"row": rows}, rankings.length),
            "element": reader({"row": rows, "column": rankings.width}, rankings.element),
            "put": writer({"row": rows, "rank": rankings.k, "column": rankings.width}, stores),
        },
        arrays=arrays if on_cuda else {},
        sizes={"K": rankings.k},
        shared_bytes=on_cuda.shared_bytes if on_cuda else 0,
        loop_iterations=_PASSES * (program.bound(rankings.width) // threads + 40),
        bytes_moved=4 * rows * (rankings.width + 2 * rankings.k),
    )
    program.steps.append(kernel)
    return picks
