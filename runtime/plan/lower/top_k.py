"""Lowerings of TopK, and of ArgMax and ArgMin as its first result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Array, Function, Kernel, Store, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import kind_of
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows

_MAX_PAIRWISE_WIDTH = 128  # in a row up to this long, top-k compares every pair
# The workgroup memory that the kept keys may take.
_CUDA_KEY_BYTES = 44 << 10
_WEBGPU_KEY_BYTES = 14 << 10


@dataclass(frozen=True, kw_only=True)
class _Order(Options):
    """`put(row, rank, column)` is told the columns of the `K` best of `element(row, column)`."""

    largest: bool  # the best are the largest, or else the smallest
    last_wins_ties: bool


@dataclass(frozen=True, kw_only=True)
class PairwiseTopKOptions(_Order):
    template = "portable/top_k.wgsl"

    @property
    def wins_by_value(self) -> str:
        return "greater" if self.largest else "!greater"

    @property
    def wins_tie(self) -> str:
        return "column > own_column" if self.last_wins_ties else "column < own_column"


@dataclass(frozen=True)
class KeyWord:
    """One 32-bit word of the sort key. The most significant has index 0."""

    index: int
    start: str  # source text for the place in `kept` of this word of a row's first key


@dataclass(frozen=True, kw_only=True)
class RadixTopKOptions(_Order):
    template = "portable/top_k_select.wgsl"

    is_float: bool
    is_int64: bool
    max_k: int
    max_shared_bytes: int

    @property
    def num_words(self) -> int:
        """In a key: the value's, and one for the column."""
        return 3 if self.is_int64 else 2

    @property
    def kept_words(self) -> int:
        """In all the kept keys of one row."""
        return self.max_k * self.num_words

    @property
    def in_shared_memory(self) -> bool:
        return 4 * self.kept_words <= self.max_shared_bytes

    @property
    def words(self) -> list[KeyWord]:
        row_start = "" if self.in_shared_memory else f"group * {self.kept_words} + "
        return [KeyWord(index, f"{row_start}{index * self.max_k}") for index in range(self.num_words)]

    @property
    def column_word(self) -> KeyWord:
        return self.words[-1]

    @property
    def word_type(self) -> str:
        return "u32" if self.in_shared_memory else "i32"

    @property
    def barrier(self) -> str:
        return "workgroupBarrier" if self.in_shared_memory else "storageBarrier"

    @property
    def value_flip(self) -> str:
        """The greater key wins, so the bits are inverted where the smaller value should."""
        return "" if self.largest else "~"

    @property
    def column_flip(self) -> str:
        return "" if self.last_wins_ties else "~"

    @property
    def threshold_beats_key(self) -> str:
        return self._beats("threshold", "key")

    @property
    def b_beats_a(self) -> str:
        return self._beats("b", "a")

    def _beats(self, left: str, right: str) -> str:
        """Source text that compares two keys word by word. The words of key `a` are named `a0`, `a1` and so on."""
        last = self.num_words - 1
        text = f"{left}{last} > {right}{last}"
        for word in reversed(range(last)):
            text = f"{left}{word} > {right}{word} || ({left}{word} == {right}{word} && ({text}))"
        return text


@dataclass(frozen=True, kw_only=True)
class _TopK:
    """What both kernels are built from."""

    label: str
    rows: Rows
    k: Dim
    dtype: ir.DataType
    largest: bool
    last_wins_ties: bool
    functions: Mapping[str, Function]

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"ROWS": self.rows.count, "WIDTH": self.rows.width, "K": self.k}


def _pairwise_kernel(top_k: _TopK) -> Kernel:
    return Kernel(
        label=top_k.label,
        options=PairwiseTopKOptions(largest=top_k.largest, last_wins_ties=top_k.last_wins_ties),
        groups=expr.ceil_div(expr.product(top_k.rows.shape), MAP_THREADS),
        threads=MAP_THREADS,
        functions=top_k.functions,
        sizes=top_k.sizes,
        loop_iterations=top_k.rows.width + 1,
    )


def _radix_kernel(program: Program, top_k: _TopK) -> Kernel:
    is_cuda = program.target.backend == "cuda"
    max_width = program.bound(top_k.rows.width)
    options = RadixTopKOptions(
        largest=top_k.largest,
        last_wins_ties=top_k.last_wins_ties,
        is_float=kind_of(top_k.dtype) == "f",
        is_int64=program.target.storage(top_k.dtype) == ir.DataType.INT64,
        max_k=program.bound(top_k.k),
        max_shared_bytes=_CUDA_KEY_BYTES if is_cuda else _WEBGPU_KEY_BYTES,
    )
    arrays = {}
    if not options.in_shared_memory:
        kept = program.scratch(ir.DataType.INT32, top_k.rows.count * options.kept_words)
        arrays["kept"] = Array(kept, written=True)
    num_passes = 4 * options.num_words + 1  # one for each byte of the key, and one that collects
    select_iterations = num_passes * (max_width // 256 + 40)
    sort_iterations = (options.max_k.bit_length() + 1) ** 2 * (options.max_k // 256 + 2)
    return Kernel(
        label=top_k.label,
        options=options,
        groups=top_k.rows.count,
        threads=1024 if is_cuda and max_width > 1024 else 256,
        functions=top_k.functions,
        arrays=arrays,
        sizes=top_k.sizes,
        loop_iterations=select_iterations + sort_iterations,
    )


def ranked(
    program: Program, source: Tensor, *, label: str, axis: int, k: Dim, largest: bool, last_wins_ties: bool = False
) -> tuple[Tensor, Tensor]:
    """The `k` best along an axis, in order, and their indices."""
    program.inline(source, cheap=True)
    rows = Rows(source.shape, [axis])
    result_rows = Rows(with_axis(source.shape, axis, k), [axis])
    values, value_buffer = program.result(result_rows.shape, source.dtype)
    indices, index_buffer = program.result(result_rows.shape, ir.DataType.INT64)

    def stores(row: Dim, rank: Dim, column: Dim) -> list[Store]:
        offset = expr.ravel(result_rows.index(row, rank), result_rows.shape)
        return [
            Store(value_buffer, offset, source.at(rows.index(row, column))),
            Store(index_buffer, offset, scalar.dim(column)),
        ]

    top_k = _TopK(
        label=label,
        rows=rows,
        k=k,
        dtype=source.dtype,
        largest=largest,
        last_wins_ties=last_wins_ties,
        functions={
            "element": rows.reader(source.at),
            "put": writer({"row": rows.count, "rank": k, "column": rows.width}, stores, kinds=""),
        },
    )
    is_short = program.bound(rows.width) <= _MAX_PAIRWISE_WIDTH
    program.steps.append(_pairwise_kernel(top_k) if is_short else _radix_kernel(program, top_k))
    return values, indices


def _top_k(ctx: LoweringContext) -> list[Tensor | None]:
    axis = ctx.op.axis(ctx.op.attr("axis", -1))
    largest = bool(ctx.op.attr("largest", 1))
    return [*ranked(ctx.program, ctx.input(0), label="TopK", axis=axis, k=ctx.shape[axis], largest=largest)]


def _arg_max_or_min(ctx: LoweringContext) -> Tensor:
    _, indices = ranked(
        ctx.program,
        ctx.input(0),
        label=ctx.node.op_type,
        axis=ctx.op.axis(ctx.op.attr("axis", 0)),
        k=1,
        largest=ctx.node.op_type == "ArgMax",
        last_wins_ties=bool(ctx.op.attr("select_last_index", 0)),
    )
    return ctx.moved(lambda index: indices.reshaped(index, ctx.shape), [indices])  # without keepdims, an axis less


LOWERINGS: dict[str, Lowering] = {"ArgMax": _arg_max_or_min, "ArgMin": _arg_max_or_min, "TopK": _top_k}
