"""Route `tensor_grouped`: sorted tokens on the tensor cores of compute capability 8.0 and up, with any weights."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.options import Options
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.moe import pairs
from runtime.plan.lower.moe.call import ExpertsCall, Matmul

_THREADS = 128  # and as many columns of the weight
_FEW_ROWS = 16
_MANY_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class TensorGroupedOptions(Options):
    template = "cuda/experts_tensor_cores.cu"
    prefetching_functions = ("finish", "scale0", "scale1", "zero_point0", "zero_point1")

    experts: int
    parts: int
    columns: int
    k: int
    rows: int  # the most in a tile
    bits: int
    magic: float  # the least number whose last bit is worth 1. A small integer added to it lies in the low bits

    @property
    def is_quantized(self) -> bool:
        return self.bits < 16


def lower(call: ExpertsCall) -> Tensor:
    rows = _FEW_ROWS if 2 * call.mean_rows <= _FEW_ROWS else _MANY_ROWS
    pairs.pick_experts(call)
    tiles = pairs.sort_pairs(call, rows)
    for matmul in call.matmuls():
        call.add_for_all_tokens(_kernel(call, matmul, rows, tiles))
    return pairs.mixed(call)


def _kernel(call: ExpertsCall, matmul: Matmul, rows: int, tiles: Dim) -> Kernel:
    bank = matmul.bank
    options = TensorGroupedOptions(
        experts=len(bank.experts),
        parts=len(bank.parts),
        columns=len(bank.columns),
        k=bank.k,
        rows=rows,
        bits=call.geometry.bits or 16,
        magic=1024.0 if call.geometry.dtype == ir.DataType.FLOAT16 else 128.0,
    )
    work = bank.least_work(call.all_pairs)
    return Kernel(
        label=matmul.label,
        options=options,
        groups=tiles * -(-options.columns * options.parts // _THREADS),
        threads=_THREADS,
        functions={"x_row": matmul.x_row, "put": matmul.put, "finish": bank.finish(), **bank.quantization()},
        arrays={
            "x": Array(matmul.x, width=4),
            "weight": Array(bank.buffer, width=4),
            "tiles": Array(call.regions["tiles"], width=4),
        },
        bytes_moved=work.bytes_moved,
        operations=work.operations,
    )
