"""Route `hopper_grouped`: sorted tokens on the tensor cores of compute capability 9.0, in tiles of 16 rows and up."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph.expr import Dim
from runtime.ops.hopper import PANEL_ROW_BYTES, RING_SPARE_BYTES
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.options import Options
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.moe import pairs
from runtime.plan.lower.moe.call import ExpertsCall, Matmul

_PANEL = 64  # columns of the weight
_ROW_STEP = 16
_TILE_ROWS = (32, 64, 128, 192)  # few, so that plans share kernels. A thread has a register for each row
_WARPGROUPS = 2
_MAX_STAGES = 8


@dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int  # the most in a tile
    warpgroups: int  # that multiply
    shared_limit: int

    @property
    def heights(self) -> range:
        """The numbers of rows that there is an instruction for."""
        return range(_ROW_STEP, self.rows + 1, _ROW_STEP)

    @property
    def shifts_registers(self) -> bool:
        """Whether the sums need some of the registers of the warpgroup that fetches."""
        return self.warpgroups > 1 and self.rows > 96

    @property
    def stage_bytes(self) -> int:
        return (2 * self.warpgroups * _PANEL + self.rows) * PANEL_ROW_BYTES

    @property
    def stages(self) -> int:
        return min((self.shared_limit - RING_SPARE_BYTES) // self.stage_bytes, _MAX_STAGES)


@dataclass(frozen=True, kw_only=True)
class HopperGroupedOptions(Options):
    template = "cuda/experts_hopper.cu"
    prefetching_functions = ("finish",)

    experts: int
    parts: int
    columns: int
    k: int
    tiling: Tiling


def lower(call: ExpertsCall) -> Tensor:
    program = call.program
    rows = next((rows for rows in _TILE_ROWS if rows >= program.bound(call.all_tokens)), _TILE_ROWS[-1])
    tiling = Tiling(rows=rows, warpgroups=_WARPGROUPS, shared_limit=program.target.shared_bytes)
    pairs.pick_experts(call)
    tiles = pairs.sort_pairs(call, rows)
    for matmul in call.matmuls():
        call.add_for_all_tokens(_kernel(call, matmul, tiling, tiles))
    return pairs.mixed(call)


def _kernel(call: ExpertsCall, matmul: Matmul, tiling: Tiling, tiles: Dim) -> Kernel:
    bank = matmul.bank
    options = HopperGroupedOptions(
        experts=len(bank.experts), parts=len(bank.parts), columns=len(bank.columns), k=bank.k, tiling=tiling
    )
    work = bank.least_work(call.all_pairs)
    return Kernel(
        label=matmul.label,
        options=options,
        groups=call.program.target.multiprocessors,
        threads=128 * (1 + tiling.warpgroups),
        functions={"x_row": matmul.x_row, "finish": bank.finish()},
        arrays={
            "x": Array(matmul.x, width=4),
            "weight": Array(bank.buffer, tile=(bank.k, _PANEL)),
            "tiles": Array(call.regions["tiles"], width=4),
            "out": Array(matmul.out, written=True, width=4),
        },
        sizes={"TILES": tiles},
        shared_bytes=tiling.stages * tiling.stage_bytes + RING_SPARE_BYTES,
        bytes_moved=work.bytes_moved,
        operations=work.operations,
    )
