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

PANEL = 64  # the columns of a warpgroup, and the elements of `k` in a step
X_PANEL_ROWS = 32  # that the copy engine fetches at once
_MAX_SPLITS = 6  # the blocks of a cluster. Larger ones leave multiprocessors unused
_RING_BYTES = 110 << 10  # so that a multiprocessor also holds a block of the next kernel
_SHORT_ROWS = 64
_LONG_SLICE = 1536  # elements of `k`
_INBOX_WARP_BYTES = 144  # a warp's sums for a pair of rows, padded
_SMALL_WEIGHT = 1 << 22  # elements. Waiting takes longer than reading fewer, so more blocks share the rows


@dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int  # that are multiplied, whatever their number in a call
    warpgroups: int
    splits: int
    row_tiles: int = 1  # the most that a call has, each of `rows` rows
    may_have_inbox: bool = False

    @property
    def x_panel_rows(self) -> int:
        return min(self.rows, X_PANEL_ROWS)

    @property
    def stage_bytes(self) -> int:
        """Of a ring that holds a dense weight."""
        return (self.warpgroups * PANEL + self.rows) * PANEL_ROW_BYTES

    @property
    def inbox_bytes(self) -> int:
        """Beside the ring, for the sums that the blocks of a cluster send each other."""
        if self.splits == 1 or not self.may_have_inbox:
            return 0
        pairs = self.splits * -(-self.rows // (2 * self.splits))
        return pairs * 4 * self.warpgroups * _INBOX_WARP_BYTES

    @property
    def sums_bytes(self) -> int:
        """At the end the block's sums take the ring's place, with a share of the rows from each split."""
        if self.inbox_bytes:
            return 0
        received = self.splits * -(-self.rows // self.splits) if self.splits > 1 else 0
        return 4 * (self.rows + received) * (self.warpgroups * PANEL + 4)


@dataclass(frozen=True, kw_only=True)
class HopperMatvecOptions(EpilogueOptions):
    template = "cuda/hopper_matvec.cu"
    prefetching_functions = ("epilogue",)

    k: int
    tiling: Tiling

    @property
    def short_tiling(self) -> Tiling | None:
        """For calls with far fewer rows than the plan allows, such as a chat's new turn."""
        if self.tiling.rows <= _SHORT_ROWS or self.tiling.row_tiles > 1:
            return None
        return replace(self.tiling, rows=_SHORT_ROWS)

    @property
    def stages(self) -> dict[int, int]:
        """Of the ring in shared memory, by the rows of a form."""
        steps = -(-self.k // PANEL)
        own_steps = -(-steps // self.tiling.splits)
        return {form.rows: min((_RING_BYTES - form.inbox_bytes) // form.stage_bytes, own_steps) for form in self._forms}

    @property
    def shared_bytes(self) -> int:
        ring_bytes = max(self.stages[form.rows] * form.stage_bytes + form.inbox_bytes for form in self._forms)
        return max(ring_bytes, self.tiling.sums_bytes) + RING_SPARE_BYTES

    @property
    def _forms(self) -> list[Tiling]:
        return [form for form in (self.tiling, self.short_tiling) if form]

    @property
    def cluster_size(self) -> int:
        return self.tiling.splits


def _padded_rows(rows: int) -> int:
    """Tensor cores take a multiple of 8, and the ring whole panels."""
    multiple = 8 if rows <= X_PANEL_ROWS else X_PANEL_ROWS
    return -(-max(rows, 1) // multiple) * multiple


def count_tiles(step: MatmulStep, warpgroups: int) -> int:
    return -(-step.epilogue.columns * step.epilogue.num_parts // (warpgroups * PANEL))


def choose_tiling(step: MatmulStep, program: Program, *, min_warpgroups: int) -> Tiling:
    target = program.target
    steps = -(-step.k // PANEL)
    # Few columns are cut into more blocks than there are multiprocessors, since clusters do not spread evenly.
    is_wide = count_tiles(step, 1) > target.multiprocessors
    warpgroups = 2 if is_wide else min_warpgroups
    blocks = target.multiprocessors if is_wide else target.multiprocessors * 3 // 2
    splits = max(min(blocks // count_tiles(step, warpgroups), steps // 2, _MAX_SPLITS), 1)
    return Tiling(rows=_padded_rows(program.bound(step.m)), warpgroups=warpgroups, splits=splits)


def _with_row_tiles(step: MatmulStep, tiling: Tiling, target: Target) -> Tiling:
    """For a small weight, as an encoder's. A block then has fewer rows to wait for, and fewer sums to exchange."""
    steps = -(-step.k // PANEL)
    blocks_per_tile = target.multiprocessors * 3 // 2 // count_tiles(step, tiling.warpgroups)
    for rows in (X_PANEL_ROWS, 2 * X_PANEL_ROWS):
        row_tiles = -(-tiling.rows // rows)
        if step.n * step.k < _SMALL_WEIGHT and 1 < row_tiles <= blocks_per_tile // 2:
            splits = max(min(blocks_per_tile // row_tiles, steps // 6, _MAX_SPLITS), 1)
            return replace(tiling, rows=rows, row_tiles=row_tiles, splits=splits)
    return tiling


def _with_inbox(step: MatmulStep, tiling: Tiling) -> Tiling:
    """Unless the ring would become too short. A long slice of `k` needs more stages to read at full speed."""
    with_inbox = replace(tiling, may_have_inbox=True)
    min_stages = 5 if step.k > _LONG_SLICE * tiling.splits else 3
    return with_inbox if with_inbox.inbox_bytes + min_stages * tiling.stage_bytes <= _RING_BYTES else tiling


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    assert isinstance(step.weight, DenseWeight)
    epilogue = step.epilogue
    tiling = choose_tiling(step, program, min_warpgroups=epilogue.num_parts)
    if program.stacking is None:
        tiling = _with_row_tiles(step, tiling, program.target)
    tiling = _with_inbox(step, tiling)
    row_tiles = expr.ceil_div(step.m, tiling.rows) if tiling.row_tiles > 1 else 1
    options = HopperMatvecOptions(columns=epilogue.columns, part_offsets=epilogue.part_offsets, k=step.k, tiling=tiling)
    kernel = Kernel(
        label=step.label,
        options=options,
        groups=row_tiles * count_tiles(step, tiling.warpgroups) * tiling.splits,
        threads=128 * tiling.warpgroups + 32,
        functions={"epilogue": epilogue_in_runs(epilogue)},
        arrays={
            "x": Array(step.x, tile=(step.k, tiling.x_panel_rows)),
            "weight": Array(step.weight.buffer, tile=(step.k, PANEL)),
        },
        sizes={"ALL_ROWS": step.m},
        shared_bytes=options.shared_bytes,
        operations=2 * step.m * epilogue.columns * epilogue.num_parts * step.k,
    )
    return [kernel]


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible(max_epilogue_parts=2, epilogue_run=LANES))
