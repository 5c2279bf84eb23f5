"""A matmul of activations with a weight. It stays one step until fusion is done, and only then becomes kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Store, writer
from runtime.plan.ir.options import RmsNorm
from runtime.plan.ir.repacking import COLUMN_MULTIPLE, RepackedForm
from runtime.plan.ir.scalar import Buffer, Scalar

WeightElement = Callable[[Dim, Dim], Scalar]  # at a column of the result, and an index along `k`


@dataclass(frozen=True, kw_only=True)
class DenseWeight:
    """`weight[n, k]` in one buffer, with `k` innermost."""

    n: int
    k: int
    buffer: Buffer

    @property
    def bits(self) -> int:
        """Zero, since it is not quantized."""
        return 0

    @property
    def vectors(self) -> Buffer | None:
        """The buffer, if a kernel can read each column 16 bytes at a time."""
        return self.buffer if self.k % 8 == 0 else None

    @property
    def repacked(self) -> Repacked | None:
        return None

    def element(self, column: Dim, depth: Dim) -> Scalar:
        return scalar.load(self.buffer, column * self.k + depth)


@dataclass(frozen=True, kw_only=True)
class Repacked:
    """The buffers of a quantized weight that is laid out for tensor cores."""

    form: RepackedForm
    levels: Buffer
    scales: Buffer
    zero_points: Buffer | None

    @property
    def arrays(self) -> dict[str, Array]:
        buffers = {"levels": self.levels, "scales": self.scales, "zero_points": self.zero_points}
        return {name: Array(buffer, width=4) for name, buffer in buffers.items() if buffer}


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """`weight[n, k]` as levels of `bits` bits, with a scale and a zero point for each block along `k`."""

    n: int
    k: int
    bits: int
    level: WeightElement
    scale: WeightElement
    zero_point: WeightElement
    # The packed levels, if a kernel can read them 16 bytes at a time, each with one constant scale and zero point.
    vectors: Buffer | None
    repacked: Repacked | None = None

    def element(self, column: Dim, depth: Dim) -> Scalar:
        return (self.level(column, depth) - self.zero_point(column, depth)) * self.scale(column, depth)


Weight = DenseWeight | QuantizedWeight


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """What a matmul does with its sums: `function(row, column, *sums)` is called for each of `columns` columns.

    It takes one sum for each part: the one at column `column + offset` of the matmul, for each of `part_offsets`.
    A gated MLP whose gate and up projections are one matmul has two parts, so that it can multiply one by the other.
    """

    function: Function
    columns: int
    part_offsets: tuple[int, ...] = (0,)

    @property
    def num_parts(self) -> int:
        return len(self.part_offsets)


def store_sums(out: Buffer, *, rows: Dim, columns: Dim, stride: Dim, first_column: int = 0) -> Function:
    """The plain epilogue function. It stores each sum in a matrix whose rows are `stride` apart."""

    def stores(row: Dim, column: Dim, total: Scalar) -> list[Store]:
        return [Store(out, row * stride + first_column + column, total)]

    return writer({"row": rows, "column": columns}, stores)


@dataclass(frozen=True, kw_only=True)
class Fusible:
    """The neighboring work that a route's kernels can take over."""

    norm_prologue: bool = False  # an RMS norm of `x`
    max_epilogue_parts: int = 0  # with none, the route can only store its sums
    epilogue_run: int = 1  # the neighboring columns that are finished together, so an epilogue has a multiple of them


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulStep:
    """`x[m, k] @ weight[n, k].T`, handed to `epilogue`."""

    op_type: str
    route: str
    fusible: Fusible
    x: Buffer
    weight: Weight
    m: Dim
    epilogue: Epilogue
    # The matrix `out[m, out_stride]`, in `n` of whose columns the epilogue stores the sums until fusion replaces it.
    out: Buffer
    out_stride: int
    norm: RmsNorm | None = None  # the prologue, which is applied to `x`
    splits: int = 1  # the slices of `k` that are multiplied apart
    partials: Buffer | None = None  # their sums, as `[splits, m, n]`
    stacks_rows: bool = False  # in a plan for many requests, it becomes one matmul of all their rows

    @property
    def n(self) -> int:
        return self.weight.n

    @property
    def k(self) -> int:
        return self.weight.k

    @property
    def label(self) -> str:
        return f"{self.op_type} ({self.route})"

    @property
    def part_multiple(self) -> int:
        """The columns at whose multiples the parts of an epilogue may start."""
        return COLUMN_MULTIPLE if self.weight.repacked else 1

    def x_element(self, row: Dim, depth: Dim) -> Scalar:
        return scalar.load(self.x, row * self.k + depth)

    def reads(self) -> set[Buffer]:
        weight = self.weight.element(expr.index("n", self.n), expr.index("k", self.k))
        return {self.x} | scalar.buffers_of(weight, *self.epilogue.function.scalars())

    def writes(self) -> set[Buffer]:
        return {store.buffer for store in self.epilogue.function.stores}
