"""The portable tiled matmul kernel. It reads its operands through functions, so any lowering can use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.matmul import Tile, choose_tile
from runtime.plan.ir.kernel import Function, Kernel, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Scalar

BatchedElement = Callable[[Dim, Dim, Dim], Scalar]  # the element at a batch, a row and a column

_SQUARE_DISTANCE = 64  # the rows, or the columns, from one of a thread's squares to the next


@dataclass(frozen=True, kw_only=True)
class UnitLoad:
    """The threads that each load a unit of one operand, 4 rows by 4 of K, in one pass over a tile."""

    operand: str  # "left" or "right"
    pass_index: int
    first_thread: int  # negative if the operand's first units belong to an earlier pass
    end_thread: int
    array: str | None  # the array that holds the operand in vectors along K, if one does
    first_row: int  # the operand's first row in that array

    @property
    def is_left(self) -> bool:
        return self.operand == "left"

    @property
    def thread_to_unit(self) -> int:
        return -self.first_thread


@dataclass(frozen=True)
class Square:
    """Where the operands of a thread's square lie in shared memory, in vectors after those of its first square."""

    index: int
    left_offset: int
    right_offset: int


@dataclass(frozen=True)
class Line:
    """One of the rows, or of the columns, of a thread's results."""

    index: int
    square: int
    component: str  # of the square's vector
    offset: int  # from the thread's first row or column


@dataclass(frozen=True, kw_only=True)
class TiledMatmulOptions(Options):
    template = "portable/matmul.wgsl"

    tile: Tile
    splits: int = 1  # if more than one, each batch is a slice of K
    # The arrays that hold an operand in vectors of four along K. An operand without one is read through its function.
    left_array: str | None = None
    right_array: str | None = None
    right_first_row: int = 0  # the row of `right_array` that holds column 0 of the right operand

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    @property
    def squares_per_side(self) -> int:
        return 2 if self.tile.height == 128 else 1

    @property
    def threads_across(self) -> int:
        return self.right_vectors // self.squares_per_side

    @property
    def depth(self) -> int:
        """How much of K is in shared memory at a time."""
        return 32 // self.squares_per_side

    @property
    def depth_vectors(self) -> int:
        return self.depth // 4

    @property
    def depth_of_all_splits(self) -> int:
        return self.depth * self.splits

    @property
    def left_vectors(self) -> int:
        """For each k, shared memory holds this many vectors of the left operand, and then `right_vectors`."""
        return self.tile.height // 4

    @property
    def right_vectors(self) -> int:
        return self.tile.width // 4

    @property
    def vectors_per_k(self) -> int:
        return self.left_vectors + self.right_vectors

    @property
    def shared_vectors(self) -> int:
        return self.depth * self.vectors_per_k

    @property
    def swizzle_stride(self) -> int:
        return 8 // self.depth_vectors

    @property
    def left_swizzle_period(self) -> int:
        return min(self.left_vectors, 8)

    @property
    def right_swizzle_period(self) -> int:
        return min(self.right_vectors, 8)

    @property
    def passes(self) -> int:
        """The units that a thread loads for each tile, at most."""
        return -(-self.vectors_per_k * self.depth_vectors // self.tile.threads)

    @property
    def loads(self) -> list[UnitLoad]:
        """The left operand's units and then the right's are dealt out to the threads, pass by pass."""
        left_units = self.left_vectors * self.depth_vectors
        all_units = self.vectors_per_k * self.depth_vectors
        operands = (
            ("left", range(left_units), self.left_array, 0),
            ("right", range(left_units, all_units), self.right_array, self.right_first_row),
        )
        loads = []
        for pass_index in range(self.passes):
            first_unit = pass_index * self.tile.threads
            for operand, units, array, first_row in operands:
                load = UnitLoad(
                    operand=operand,
                    pass_index=pass_index,
                    first_thread=units.start - first_unit,
                    end_thread=units.stop - first_unit,
                    array=array,
                    first_row=first_row,
                )
                if load.first_thread < self.tile.threads and load.end_thread > 0:
                    loads.append(load)
        return loads

    @property
    def squares(self) -> list[Square]:
        distance = _SQUARE_DISTANCE // 4
        return [Square(i, i * distance, self.left_vectors + i * distance) for i in range(self.squares_per_side)]

    @property
    def lines(self) -> list[Line]:
        lines = []
        for index in range(4 * self.squares_per_side):
            square, within = divmod(index, 4)
            lines.append(Line(index, square, "xyzw"[within], square * _SQUARE_DISTANCE + within))
        return lines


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
) -> Kernel:
    """`left[batch, m, k] @ right[batch, k, n]`. `epilogue` takes `(row, column, sum)`, for `batch * m` rows."""
    tile = choose_tile(program.bound(m), program.bound(n), program.target)
    return Kernel(
        label=f"{label} (tiled)",
        options=TiledMatmulOptions(tile=tile),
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
