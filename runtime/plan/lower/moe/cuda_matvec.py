"""Route `matvec` on CUDA: one token in two launches, which pick the experts themselves."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph.expr import Dim
from runtime.ops.moe import SCORES, Geometry
from runtime.plan.ir.kernel import Array, Function, Kernel, Store, writer
from runtime.plan.ir.options import HeadOptions
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.moe.banks import Bank
from runtime.plan.lower.moe.call import ExpertsCall

# The loads of 16 bytes that a thread's registers hold, in the first matmul and in the second.
_UP_LOADS = 16
_DOWN_LOADS = 12
_QUANTIZED_UP_LOADS = 8
_QUANTIZED_DOWN_LOADS = 4
_MAX_BLOCK_COLUMNS = 8


@dataclass(frozen=True, kw_only=True)
class CudaMatvecOptions(HeadOptions):
    template = "cuda/experts_matvec.cu"
    prefetching_functions = ("finish", "put")

    geometry: Geometry
    mixes: bool  # whether it is the second matmul, which adds up the experts' results
    parts: int
    columns: int
    k: int
    chunk_size: int  # the weights in a load
    block_columns: int
    loads: int  # which a thread makes at once for each column of each part

    @property
    def starts_next_kernel(self) -> bool:
        return not self.mixes


def lower(call: ExpertsCall) -> Tensor:
    geometry = call.geometry
    scores = call.program.materialize(call.ctx.input(SCORES))
    activations = call.regions["activations"]
    output, buffer = call.program.result(call.ctx.shape, geometry.dtype)

    def put_activation(slot: Dim, column: Dim, value: Scalar) -> list[Store]:
        return [Store(activations, slot * geometry.width + column, value)]

    put_up = writer({"slot": geometry.top_k, "column": geometry.width}, put_activation)
    put_down = writer({"column": geometry.hidden_size}, lambda column, value: [Store(buffer, column, value)])
    call.program.steps += [
        _kernel(call, call.up[0], scores=scores, x=call.x, put=put_up, mixes=False),
        _kernel(call, call.down[0], scores=scores, x=activations, put=put_down, mixes=True),
    ]
    return output


def _thread_loads(geometry: Geometry, mixes: bool) -> int:
    if geometry.bits:
        return _QUANTIZED_DOWN_LOADS if mixes else _QUANTIZED_UP_LOADS
    return _DOWN_LOADS if mixes else _UP_LOADS


def _kernel(call: ExpertsCall, bank: Bank, *, scores: Buffer, x: Buffer, put: Function, mixes: bool) -> Kernel:
    chunk_size = 128 // (call.geometry.bits or 16)
    budget = _thread_loads(call.geometry, mixes) // len(bank.parts)
    column_loads = -(-bank.k // (chunk_size * 32))
    iterations = -(-column_loads // budget)
    loads = -(-column_loads // iterations)
    options = CudaMatvecOptions(
        geometry=call.geometry,
        mixes=mixes,
        parts=len(bank.parts),
        columns=len(bank.columns),
        k=bank.k,
        chunk_size=chunk_size,
        block_columns=min(budget // loads, _MAX_BLOCK_COLUMNS),
        loads=loads,
        accepts_epilogue=mixes,
    )
    work = bank.least_work(call.geometry.top_k)
    return Kernel(
        label=f"{call.label} {'down' if mixes else 'up'}",
        options=options,
        groups=-(-options.columns // options.block_columns),
        threads=32 * call.geometry.top_k,
        functions={"finish": bank.finish(), "put": put, **bank.quantization()},
        arrays={"scores": Array(scores), "x": Array(x, width=4), "weight": Array(bank.buffer, width=4)},
        bytes_moved=work.bytes_moved,
        operations=work.operations,
    )
