"""Routes `hopper_quantized_matvec` and `hopper_quantized_tiled`: a repacked weight on compute capability 9.0."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runtime.ops.hopper import PANEL_ROW_BYTES
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.matmul import Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.ir.repacking import RepackedForm
from runtime.plan.ir.vectors import LANES
from runtime.plan.lower.matmul.hopper_matvec import PANEL, X_PANEL_ROWS, Tiling, choose_tiling, count_tiles
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, epilogue_in_runs, repacked_weight

_MAX_STAGES = 16  # of a ring
_MIN_STAGES = 3
_SPARE_BYTES = 1536 + 128  # to align the rings, and for their barriers
_MATVEC_BYTES = 110 << 10  # so that a multiprocessor also holds a block of the next kernel
_DEEP = 8192  # a `k` from which blocks of two warpgroups, in more splits, are faster
_INBOX_ROWS = range(17, 65)  # for which an inbox saves more than the room that it takes from the rings costs
_TILED_BYTES = (227 << 10) - _SPARE_BYTES
_TILED_COLUMNS = 2 * PANEL
_TILED_HEIGHTS = (256, 128, 64, 32)
_TILED_PITCH = 2 * _TILED_COLUMNS + 16  # the bytes of a row of rounded sums, padded against bank conflicts


@dataclass(frozen=True, kw_only=True)
class Rings:
    """A stage of `x` is half a step of `rows` rows."""

    rows: int
    x_stages: int
    slab_stages: int

    def size(self, slab_bytes: int) -> int:
        return self.x_stages * self.rows * PANEL_ROW_BYTES + self.slab_stages * slab_bytes


@dataclass(frozen=True, kw_only=True)
class QuantizedMatvecOptions(EpilogueOptions):
    template = "cuda/hopper_quantized_matvec.cu"
    prefetching_functions = ("epilogue",)

    form: RepackedForm
    tiling: Tiling
    rings: Rings

    @property
    def cluster_size(self) -> int:
        return self.tiling.splits


@dataclass(frozen=True, kw_only=True)
class QuantizedMatmulOptions(EpilogueOptions):
    template = "cuda/hopper_quantized_matmul.cu"
    prefetching_functions = ("epilogue",)

    form: RepackedForm
    rings: tuple[Rings, ...]  # for each height of a tile
    x_panel_rows: int = X_PANEL_ROWS
    pitch: int = _TILED_PITCH

    @property
    def batch(self) -> int:
        """The rows for which a thread starts the epilogue's loads together."""
        return 8 // self.num_parts


def _rings(rows: int, slab_bytes: int, room: int) -> Rings:
    """Both rings hold about as many steps."""
    panel_bytes = rows * PANEL_ROW_BYTES
    steps = max(room // (slab_bytes + 2 * panel_bytes), _MIN_STAGES)
    x_stages = min(max((room - steps * slab_bytes) // panel_bytes, _MIN_STAGES), _MAX_STAGES)
    slab_stages = min((room - x_stages * panel_bytes) // slab_bytes, _MAX_STAGES)
    return Rings(rows=rows, x_stages=x_stages, slab_stages=slab_stages)


def _matvec_options(step: MatmulStep, program: Program) -> QuantizedMatvecOptions:
    form = repacked_weight(step).form
    tiling = choose_tiling(step, program, min_warpgroups=2 if form.k >= _DEEP else 1)
    slab_bytes = form.slab_bytes(tiling.warpgroups * PANEL)
    rings = _rings(tiling.rows, slab_bytes, _MATVEC_BYTES)
    with_inbox = replace(tiling, may_have_inbox=True)
    shorter_rings = _rings(tiling.rows, slab_bytes, _MATVEC_BYTES - with_inbox.inbox_bytes)
    if tiling.rows in _INBOX_ROWS and shorter_rings.slab_stages >= _MIN_STAGES:
        tiling = with_inbox
        rings = shorter_rings
    return QuantizedMatvecOptions(
        columns=step.epilogue.columns,
        part_offsets=step.epilogue.part_offsets,
        form=form,
        tiling=tiling,
        rings=rings,
    )


def _kernel(
    step: MatmulStep, options: EpilogueOptions, *, groups: int, threads: int, x_panel_rows: int, shared_bytes: int
) -> Kernel:
    return Kernel(
        label=step.label,
        options=options,
        groups=groups,
        threads=threads,
        functions={"epilogue": epilogue_in_runs(step.epilogue)},
        arrays={"x": Array(step.x, tile=(step.k, x_panel_rows)), **repacked_weight(step).arrays},
        sizes={"M": step.m},
        shared_bytes=shared_bytes + _SPARE_BYTES,
        operations=2 * step.m * options.columns * options.num_parts * step.k,
    )


def _matvec_kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    options = _matvec_options(step, program)
    tiling = options.tiling
    ring_bytes = options.rings.size(options.form.slab_bytes(tiling.warpgroups * PANEL))
    kernel = _kernel(
        step,
        options,
        groups=count_tiles(step, tiling.warpgroups) * tiling.splits,
        threads=128 * tiling.warpgroups + 64,
        x_panel_rows=tiling.x_panel_rows,
        shared_bytes=max(ring_bytes + tiling.inbox_bytes, tiling.sums_bytes),
    )
    return [kernel]


def _tiled_kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    form = repacked_weight(step).form
    slab_bytes = form.slab_bytes(_TILED_COLUMNS)
    options = QuantizedMatmulOptions(
        columns=step.epilogue.columns,
        part_offsets=step.epilogue.part_offsets,
        form=form,
        rings=tuple(_rings(rows, slab_bytes, _TILED_BYTES - rows * _TILED_PITCH) for rows in _TILED_HEIGHTS),
    )
    groups = program.target.multiprocessors
    return [_kernel(step, options, groups=groups, threads=384, x_panel_rows=X_PANEL_ROWS, shared_bytes=_TILED_BYTES)]


_FUSIBLE = Fusible(max_epilogue_parts=2, epilogue_run=LANES)
MATVEC_LOWERING = RouteLowering(kernels=_matvec_kernels, fusible=_FUSIBLE)
TILED_LOWERING = RouteLowering(kernels=_tiled_kernels, fusible=_FUSIBLE)
