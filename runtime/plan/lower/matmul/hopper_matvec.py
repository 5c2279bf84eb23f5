"""Route `hopper_matvec`: a batch of up to 128 rows on compute capability 9.0, at the speed of reading the weight."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.ops.hopper import PANEL_ROW_BYTES, RING_SPARE_BYTES
from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.matmul import DenseWeight, Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.ir.vectors import LANES
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, epilogue_in_runs

_PANEL = 64  # the columns of a warpgroup, and the elements of `k` in a step
_X_PANEL_ROWS = 32  # that the copy engine fetches at once
_MAX_SPLITS = 6  # the blocks of a cluster. Larger ones leave multiprocessors unused
_RING_BYTES = 110 << 10  # so that a multiprocessor also holds a block of the next kernel
_SMALL_WEIGHT = 1 << 22  # elements. Waiting takes longer than reading fewer, so more blocks share the rows


@dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int  # that are multiplied, whatever their number in a call
    warpgroups: int
    splits: int
    stages: int  # of the ring in shared memory
    row_tiles: int = 1  # the most that a call has, each of `rows` rows

    @property
    def x_panel_rows(self) -> int:
        return min(self.rows, _X_PANEL_ROWS)

    @property
    def shared_bytes(self) -> int:
        """At the end the block's sums take the ring's place, with a share of the rows from each split."""
        received = self.splits * -(-self.rows // self.splits) if self.splits > 1 else 0
        sums = 4 * (self.rows + received) * (self.warpgroups * _PANEL + 4)
        return max(self.stages * _stage_bytes(self.rows, self.warpgroups), sums) + RING_SPARE_BYTES


@dataclass(frozen=True, kw_only=True)
class HopperMatvecOptions(EpilogueOptions):
    template = "cuda/hopper_matvec.cu"
    prefetching_functions = ("epilogue",)

    k: int
    tiling: Tiling

    @property
    def cluster_size(self) -> int:
        return self.tiling.splits


def _stage_bytes(rows: int, warpgroups: int) -> int:
    return (warpgroups * _PANEL + rows) * PANEL_ROW_BYTES


def _padded_rows(rows: int) -> int:
    """Tensor cores take a multiple of 8, and the ring whole panels."""
    multiple = 8 if rows <= _X_PANEL_ROWS else _X_PANEL_ROWS
    return -(-max(rows, 1) // multiple) * multiple


def _tiles(step: MatmulStep, warpgroups: int) -> int:
    return -(-step.epilogue.columns * step.epilogue.num_parts // (warpgroups * _PANEL))


def _tiling(step: MatmulStep, rows: int, target: Target) -> Tiling:
    steps = -(-step.k // _PANEL)
    # Few columns are cut into more blocks than there are multiprocessors, since clusters do not spread evenly.
    is_wide = _tiles(step, 1) > target.multiprocessors
    warpgroups = 2 if is_wide else step.epilogue.num_parts
    blocks = target.multiprocessors if is_wide else target.multiprocessors * 3 // 2
    splits = max(min(blocks // _tiles(step, warpgroups), steps // 2, _MAX_SPLITS), 1)
    stages = min(_RING_BYTES // _stage_bytes(rows, warpgroups), -(-steps // splits))
    return Tiling(rows=rows, warpgroups=warpgroups, splits=splits, stages=stages)


def _with_row_tiles(step: MatmulStep, tiling: Tiling, target: Target) -> Tiling:
    """For a small weight, as an encoder's. A block then has fewer rows to wait for, and fewer sums to exchange."""
    steps = -(-step.k // _PANEL)
    blocks_per_tile = target.multiprocessors * 3 // 2 // _tiles(step, tiling.warpgroups)
    for rows in (_X_PANEL_ROWS, 2 * _X_PANEL_ROWS):
        row_tiles = -(-tiling.rows // rows)
        if step.n * step.k < _SMALL_WEIGHT and 1 < row_tiles <= blocks_per_tile // 2:
            splits = max(min(blocks_per_tile // row_tiles, steps // 6, _MAX_SPLITS), 1)
            stages = min(_RING_BYTES // _stage_bytes(rows, tiling.warpgroups), -(-steps // splits))
            return replace(tiling, rows=rows, row_tiles=row_tiles, splits=splits, stages=stages)
    return tiling


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    assert isinstance(step.weight, DenseWeight)
    epilogue = step.epilogue
    tiling = _tiling(step, _padded_rows(program.bound(step.m)), program.target)
    if program.stacking is None:
        tiling = _with_row_tiles(step, tiling, program.target)
    row_tiles = expr.ceil_div(step.m, tiling.rows) if tiling.row_tiles > 1 else 1
    kernel = Kernel(
        label=step.label,
        options=HopperMatvecOptions(
            columns=epilogue.columns, part_offsets=epilogue.part_offsets, k=step.k, tiling=tiling
        ),
        groups=row_tiles * _tiles(step, tiling.warpgroups) * tiling.splits,
        threads=128 * tiling.warpgroups + 32,
        functions={"epilogue": epilogue_in_runs(epilogue)},
        arrays={
            "x": Array(step.x, tile=(step.k, tiling.x_panel_rows)),
            "weight": Array(step.weight.buffer, tile=(step.k, _PANEL)),
        },
        sizes={"ALL_ROWS": step.m},
        shared_bytes=tiling.shared_bytes,
        operations=2 * step.m * epilogue.columns * epilogue.num_parts * step.k,
    )
    return [kernel]


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible(max_epilogue_parts=2, epilogue_run=LANES))
