"""Route `hopper_tiled`: persistent pairs of blocks on compute capability 9.0, which also run the epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.ops.hopper import PANEL_ROW_BYTES, RING_SPARE_BYTES
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.matmul import DenseWeight, Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.ir.vectors import LANES
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, epilogue_in_runs

_THREADS = 3 * 128  # one warpgroup fetches, and two multiply
_STAGES = 4  # of the ring in shared memory
_STEP = 64  # elements of `k`
_RUNS_PER_THREAD = 16  # of a tile
_PANEL_ROWS = 128  # of `x` or of the weight, which the copy engine fetches at once
_STAGE_BYTES = 3 * _PANEL_ROWS * PANEL_ROW_BYTES  # a panel of `x` and two of the weight


@dataclass(frozen=True, kw_only=True)
class HopperMatmulOptions(EpilogueOptions):
    template = "cuda/hopper_matmul.cu"
    prefetching_functions = ("epilogue",)

    k: int
    stages: int

    @property
    def cluster_size(self) -> int:
        return 2

    @property
    def first_panel_offset(self) -> int:
        """The column of the weight at which the first block of a pair fetches, from the tile's first."""
        return self.part_offsets[0]

    @property
    def second_panel_offset(self) -> int:
        """The second block fetches the second part, or else the second half of the only one."""
        if self.num_parts > 1:
            return self.part_offsets[1]
        return self.part_offsets[0] + _PANEL_ROWS

    @property
    def pieces_by_step(self) -> list[list[int]]:
        """The runs of the previous tile that a thread finishes in each step. Spread evenly, they delay no product."""
        count = _RUNS_PER_THREAD // self.num_parts
        steps = min(-(-self.k // _STEP), count)
        return [[piece for piece in range(count) if piece * steps // count == step] for step in range(steps)]

    @property
    def epilogue_sums(self) -> int:
        return LANES * self.num_parts


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    assert isinstance(step.weight, DenseWeight)
    epilogue = step.epilogue
    options = HopperMatmulOptions(
        columns=epilogue.columns, part_offsets=epilogue.part_offsets, k=step.k, stages=_STAGES
    )
    tile = (step.k, _PANEL_ROWS)
    kernel = Kernel(
        label=step.label,
        options=options,
        groups=program.target.multiprocessors // 2 * 2,
        threads=_THREADS,
        functions={"epilogue": epilogue_in_runs(epilogue)},
        arrays={"x": Array(step.x, tile=tile), "weight": Array(step.weight.buffer, tile=tile)},
        sizes={"M": step.m},
        shared_bytes=_STAGES * _STAGE_BYTES + RING_SPARE_BYTES,
        operations=2 * step.m * epilogue.columns * epilogue.num_parts * step.k,
    )
    return [kernel]


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible(max_epilogue_parts=2, epilogue_run=LANES))
