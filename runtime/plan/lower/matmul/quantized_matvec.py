"""Route `quantized_matvec`: up to 128 rows times a repacked weight, on the tensor cores of compute capability 8.0."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from runtime.ops.matmul import Geometry
from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.matmul import Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.ir.repacking import STEP, RepackedForm
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, repacked_weight

_MAX_BLOCK_ROWS = 64  # more are cut into two blocks
_WANTED_SHARE = 0.55  # of shared memory, so that a multiprocessor also holds a block of the next kernel
_MAX_NORM_ROWS = 4
_MAX_NORM_ELEMENTS = 16 << 10  # of all rows, which each block normalizes into its shared memory
_ROW_PADDING = 16  # in bytes, against bank conflicts
_STATIC_BYTES = 2 << 10  # of shared memory, for barriers, for a norm's sums, and for the driver


@dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int  # of a block
    teams: int  # which share `k`
    team_warps: int  # which share the block's columns
    tiles: int  # of 16 columns, for each warp
    stages: int  # of each team's ring

    @property
    def columns(self) -> int:
        return 16 * self.tiles * self.team_warps


@dataclass(frozen=True, kw_only=True)
class QuantizedMatvecOptions(EpilogueOptions):
    template = "cuda/quantized_matvec.cu"
    prefetching_functions = ("epilogue",)

    form: RepackedForm
    tiling: Tiling
    row_blocks: int
    has_copy_engine: bool
    has_norm: bool
    epsilon: float  # of the norm
    min_shared_bytes: int = 0

    @property
    def scales_sums(self) -> bool:
        """Whether the scales are applied to sums instead of weights, which takes fewer instructions."""
        return self.tiling.rows == 1

    @property
    def starts_next_kernel(self) -> bool:
        """Only after its wait. Else the waiting blocks of several kernels crowd on a few multiprocessors."""
        return True

    @property
    def blocks(self) -> int:
        return -(-self.columns * self.num_parts // self.tiling.columns) * self.row_blocks

    @property
    def x_pitch(self) -> int:
        """The bytes of a row of `x` in shared memory: all of a normalized one, or else a step."""
        return 2 * STEP * (self.form.steps if self.has_norm else 1) + _ROW_PADDING

    @property
    def stage_bytes(self) -> int:
        slab = self.form.slab_bytes(self.tiling.columns)
        return slab if self.has_norm else slab + self.tiling.rows * self.x_pitch

    @property
    def shared_bytes(self) -> int:
        """At the end the teams' sums take the rings' place."""
        tiling = self.tiling
        normed = tiling.rows * self.x_pitch if self.has_norm else 0
        sums = 4 * tiling.teams * tiling.rows * (tiling.columns + 4)
        return max(tiling.teams * tiling.stages * self.stage_bytes + normed, sums, self.min_shared_bytes)


def _tiling(form: RepackedForm, rows: int, target: Target, *, has_norm: bool) -> Tiling:
    """A multiprocessor should have 16 warps or more, unless the rows of `x` leave no room for them."""
    columns = form.n / target.multiprocessors
    # Where blocks are many, more of them at once hide each one's start and end.
    max_stages = 2 if columns > 64 else 4
    # On an H100 such a row has faster tilings. With a norm, those slow a model's step down.
    is_plain_row = rows == 1 and not has_norm and target.architecture == 90
    if is_plain_row and form.bits == 4 and 192 < columns <= 256:
        # Two blocks on each multiprocessor take all columns, so none starts late.
        tiles = math.ceil(columns / 32)
        team_warps = 1
        teams = 4
        max_stages = 3
    elif rows <= 16:
        tiles = 2 if columns > 24 else 1
        team_warps = 1
        teams = 16 if columns <= 16 * tiles or (is_plain_row and 32 < columns <= 64) else 8
    else:
        tiles = 2 if columns >= 48 else 1
        team_warps = 4 if columns >= 128 else 2
        teams = 2
    teams = min(teams, form.steps)
    stages = min(-(-form.steps // teams), max_stages)
    return Tiling(rows=rows, teams=teams, team_warps=team_warps, tiles=tiles, stages=stages)


def _fitted(options: QuantizedMatvecOptions, target: Target) -> QuantizedMatvecOptions:
    """With fewer stages, and then with fewer teams, if a block would take too much shared memory."""
    room = target.shared_bytes - _STATIC_BYTES
    while options.shared_bytes > _WANTED_SHARE * room and options.tiling.stages > 2:
        options = replace(options, tiling=replace(options.tiling, stages=options.tiling.stages - 1))
    while options.shared_bytes > room:
        options = replace(options, tiling=replace(options.tiling, teams=options.tiling.teams // 2))
    tiling = options.tiling
    if options.blocks <= target.multiprocessors and options.form.steps > tiling.teams * tiling.stages:
        # Two such long blocks on one multiprocessor would take twice the time. So each asks for more than half of it.
        return replace(options, min_shared_bytes=target.shared_bytes // 2 + 512)
    return options


def _options(step: MatmulStep, program: Program) -> QuantizedMatvecOptions:
    target = program.target
    form = repacked_weight(step).form
    rows = max(program.bound(step.m), 1)
    row_blocks = -(-rows // _MAX_BLOCK_ROWS)
    options = QuantizedMatvecOptions(
        columns=step.epilogue.columns,
        part_offsets=step.epilogue.part_offsets,
        form=form,
        tiling=_tiling(form, -(-rows // row_blocks), target, has_norm=step.norm is not None),
        row_blocks=row_blocks,
        has_copy_engine=target.architecture >= 90,
        has_norm=step.norm is not None,
        epsilon=step.norm.epsilon if step.norm else 0.0,
    )
    return _fitted(options, target)


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    options = _options(step, program)
    tiling = options.tiling
    arrays = {"x": Array(step.x, width=4), **repacked_weight(step).arrays}
    if step.norm:
        arrays["gain"] = Array(step.norm.gain, width=4)
    kernel = Kernel(
        label=step.label,
        options=options,
        groups=options.blocks,
        threads=32 * tiling.teams * tiling.team_warps,
        functions={"epilogue": step.epilogue.function},
        arrays=arrays,
        sizes={"M": step.m},
        shared_bytes=options.shared_bytes,
        operations=2 * step.m * options.columns * options.num_parts * step.k,
    )
    return [kernel]


def _has_few_rows(geometry: Geometry) -> bool:
    return geometry.rows <= _MAX_NORM_ROWS and geometry.rows * geometry.k <= _MAX_NORM_ELEMENTS


LOWERING = RouteLowering(
    kernels=_kernels, fusible=Fusible(norm_prologue=True, max_epilogue_parts=2), has_room_for_norm=_has_few_rows
)
