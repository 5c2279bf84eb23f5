"""The columns of the k greatest elements of each row, in ascending order, by radix select."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, reader, writer
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.lower.indexer.lists import ListOptions

_PORTABLE_THREADS = 256
_CUDA_THREADS = 512
_KEYS_PER_LOAD = 4
_MAX_CLUSTER = 8
_MAX_KEPT_KEYS = 32768  # in the shared memory of a block
_STATIC_BYTES = 16 << 10  # of shared memory, which is enough for a block's counts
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
    """`put(row, rank, column)` is told the picks. Then the lists are made, if there are any."""

    template = "portable/indexer_select.wgsl"


@dataclass(frozen=True, kw_only=True)
class CudaSelectOptions(PortableSelectOptions):
    template = "cuda/indexer_select.cu"

    blocks_per_row: int
    kept_rounds: int  # of four keys for each thread, which stay in shared memory

    @property
    def cluster_size(self) -> int:
        return self.blocks_per_row


def add_select(program: Program, rankings: Rankings) -> Buffer:
    """Returns the picks, as int32 `[rows, k]`. The last launch writes them."""
    max_width = program.bound(rankings.width)
    parts = math.isqrt(max_width // max(program.bound(rankings.k), 1))
    parts = min(parts, _idle_share(program, rankings))
    if _has_clusters(program) or max_width <= _MAX_WHOLE_WIDTH or parts < 2:
        return _add_kernel(program, rankings, lambda _row, column: scalar.dim(column))
    return _add_in_parts(program, rankings, parts)


def _has_clusters(program: Program) -> bool:
    return program.target.backend == "cuda" and program.target.architecture >= 90


def _idle_share(program: Program, rankings: Rankings) -> int:
    """The workgroups that each row can have before the device is full."""
    return 2 * program.target.multiprocessors // max(program.total_bound(rankings.rows), 1)


def _add_in_parts(program: Program, whole: Rankings, parts: int) -> Buffer:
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
        return scalar.load(survivors, row * parts * whole.k + position)

    final = Rankings(
        rows=whole.rows,
        width=parts * whole.k,
        k=whole.k,
        element=lambda row, position: padded(row, survivor(row, position)),
        length=lambda row: unless_settled(row, parts * whole.k),
    )
    return _add_kernel(program, final, survivor)


def _cuda_options(program: Program, rankings: Rankings) -> CudaSelectOptions:
    round_keys = _KEYS_PER_LOAD * _CUDA_THREADS
    rounds = max(-(-program.bound(rankings.width) // round_keys), 1)
    most = min(_MAX_CLUSTER, rounds // 2, _idle_share(program, rankings)) if _has_clusters(program) else 1
    blocks = 1 << (max(most, 1).bit_length() - 1)
    room = min(_MAX_KEPT_KEYS, (program.target.shared_bytes - _STATIC_BYTES) // 4) // round_keys
    return CudaSelectOptions(blocks_per_row=blocks, kept_rounds=min(-(-rounds // blocks), room))


def _add_kernel(program: Program, rankings: Rankings, picked: Callable[[Dim, Dim], Scalar]) -> Buffer:
    """`picked(row, column)` is what is stored for a pick."""
    rows = rankings.rows
    picks = program.scratch(ir.DataType.INT32, rows * rankings.k)

    def stores(row: Dim, rank: Dim, column: Dim) -> list[Store]:
        return [Store(picks, row * rankings.k + rank, picked(row, column))]

    options = PortableSelectOptions()
    threads = _PORTABLE_THREADS
    shared_bytes = 0
    if program.target.backend == "cuda":
        options = _cuda_options(program, rankings)
        threads = _CUDA_THREADS
        shared_bytes = 4 * _KEYS_PER_LOAD * threads * options.kept_rounds
    kernel = Kernel(
        label="Indexer (select)",
        options=options,
        groups=rows * options.cluster_size,
        threads=threads,
        functions={
            "contenders": reader({"row": rows}, rankings.length),
            "element": reader({"row": rows, "column": rankings.width}, rankings.element),
            "put": writer({"row": rows, "rank": rankings.k, "column": rankings.width}, stores, kinds=""),
        },
        sizes={"K": rankings.k},
        shared_bytes=shared_bytes,
        loop_iterations=_PASSES * (program.bound(rankings.width) // threads + 40),
        bytes_moved=4 * rows * (rankings.width + rankings.k),
    )
    program.steps.append(kernel)
    return picks
