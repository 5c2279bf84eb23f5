"""The portable tiled matmul kernel. It reads its operands through functions, so any lowering can use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.matmul import Tile, choose_tile
from runtime.plan.ir.kernel import Function, Kernel, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Scalar

BatchedElement = Callable[[Dim, Dim, Dim], Scalar]  # the element at a batch, a row and a column

_STAGE_BYTES = 16 << 10  # the shared memory that WebGPU promises
_VECTOR_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class Load:
    """A vector of four along K that each invocation loads for each tile."""

    is_left: bool
    first_line: int  # of the tile's rows and then its columns: the one that the first invocation loads
    array: str | None  # that holds the operand along K, or else it is read through its function
    first_row: int = 0  # the operand's first line in that array
    level_bits: int = 0  # if the array holds words of packed levels

    @property
    def name(self) -> str:
        return f"next{self.first_line}"

    @property
    def per_item(self) -> int:
        """The elements in one item of the array."""
        return 32 // self.level_bits if self.level_bits else 4


@dataclass(frozen=True, kw_only=True)
class TiledMatmulOptions(Options):
    template = "portable/matmul.wgsl"

    tile: Tile
    is_unrolled: bool
    stages: int  # of shared memory. Two take turns, which saves a barrier
    splits: int = 1  # if more than one, each batch is a slice of K
    left_array: str | None = None
    right_array: str | None = None
    right_first_row: int = 0  # the row of `right_array` that holds column 0 of the right operand
    right_level_bits: int = 0  # of packed levels, whose blocks have `scale(column, k)` and `zero_point(column, k)`

    @property
    def lines(self) -> int:
        return self.tile.height + self.tile.width

    @property
    def steps(self) -> int:
        """The vectors of each line in a stage."""
        return min(_STAGE_BYTES // (_VECTOR_BYTES * self.lines), 8)

    @property
    def depth(self) -> int:
        return 4 * self.steps

    @property
    def blocks_across(self) -> int:
        return self.tile.width // (8 * self.tile.side)

    @property
    def loads(self) -> list[Load]:
        height = self.tile.height
        at_once = self.tile.threads // self.steps
        left = Load(is_left=True, first_line=0, array=self.left_array)
        right = Load(
            is_left=False,
            first_line=height,
            array=self.right_array,
            first_row=self.right_first_row,
            level_bits=self.right_level_bits,
        )
        return [replace(left if line < height else right, first_line=line) for line in range(0, self.lines, at_once)]


def tiled_matmul(
    program: Program,
    label: str,
    *,
    batch: Dim,
    m: Dim,
    n: Dim,
    k: Dim,
    left: BatchedElement,
    right: BatchedElement,
    epilogue: Function,
    tile: Tile | None = None,
) -> Kernel:
    """`left[batch, m, k] @ right[batch, k, n]`. `epilogue` takes `(row, column, sum)`, for `batch * m` rows."""
    tile = tile or choose_tile(program.bound(m), program.bound(n), program.target)
    target = program.target
    has_two_stages = tile.side > 4 and target.backend == "webgpu" and target.shared_bytes >= 2 * _STAGE_BYTES
    is_unrolled = tile.side > 4 or not target.compiles_slowly
    return Kernel(
        label=f"{label} (tiled)",
        options=TiledMatmulOptions(tile=tile, is_unrolled=is_unrolled, stages=2 if has_two_stages else 1),
        groups=batch * expr.ceil_div(m, tile.height) * expr.ceil_div(n, tile.width),
        threads=tile.threads,
        functions={
            "left": reader({"batch": batch, "row": m, "k": k}, left),
            "right": reader({"batch": batch, "k": k, "column": n}, right),
            "epilogue": epilogue,
        },
        sizes={"M": m, "N": n, "K": k},
        loop_iterations=k // 2,
        operations=2 * batch * m * n * k,
    )
