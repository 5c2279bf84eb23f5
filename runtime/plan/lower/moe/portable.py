"""The routes of WebGPU, which are also CUDA's generic ones. They take every type, and weights in several banks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.moe.routes import MIN_TILE_ROWS, TILE_FIELDS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.moe import pairs
from runtime.plan.lower.moe.banks import Bank
from runtime.plan.lower.moe.call import ExpertsCall, Matmul

_MATVEC_THREADS = 256
_MATVEC_LANES = 32
_MAX_MATVEC_UNROLL = 6
_MAX_MATVEC_ROWS = 8
_MATMUL_THREADS = 128
_MATMUL_ROWS = 32
_MATMUL_COLUMNS = 64
_TILE_FUNCTIONS = ("tile_expert", "first_position", "run_length", "first_tile")


@dataclass(frozen=True, kw_only=True)
class BankLayout:
    """How a template reads a bank and `x`. What is not in vectors comes from functions, element by element."""

    parts: int
    first_expert: int
    experts: int
    columns: int
    quads: int  # the vectors of four along `k`
    level_bits: int  # zero unless the template unpacks words of levels itself
    weight_in_vectors: bool
    x_in_vectors: bool

    @property
    def chunk_quads(self) -> int:
        return 8 // (self.level_bits or 8)

    @property
    def chunks(self) -> int:
        return self.quads // self.chunk_quads

    @property
    def level_mask(self) -> int:
        return (1 << self.level_bits) - 1


@dataclass(frozen=True, kw_only=True)
class MatmulOptions(Options):
    template = "portable/experts_matmul.wgsl"

    layout: BankLayout

    @property
    def tile_columns(self) -> int:
        return _MATMUL_COLUMNS // self.layout.parts


@dataclass(frozen=True, kw_only=True)
class MatvecOptions(Options):
    template = "portable/experts_matvec.wgsl"

    layout: BankLayout
    tile_rows: int
    shuffles: bool  # whether four neighboring invocations add up their sums before they store them
    lanes: int = _MATVEC_LANES  # the invocations that share a column

    @property
    def tile_columns(self) -> int:
        return _MATVEC_THREADS // self.lanes * 2 // self.layout.parts

    @property
    def unroll(self) -> int:
        """The chunks of a column that an invocation loads in one iteration."""
        loads = -(-self.layout.chunks // self.lanes)
        iterations = -(-loads // (_MAX_MATVEC_UNROLL if self.tile_rows == 1 else 2))
        return -(-loads // iterations)


@dataclass(frozen=True)
class _Tiles:
    rows: int
    count: Dim
    functions: dict[str, Function]


def lower_one_token(call: ExpertsCall) -> Tensor:
    """Each pair is a tile, so nothing is sorted."""
    pairs.pick_experts(call)
    extent = {"tile": call.geometry.top_k}
    expert = partial(scalar.load, call.regions["picks"])
    fields: list[Callable[[Dim], Scalar]] = [expert, scalar.dim, lambda _: scalar.dim(1), scalar.dim]
    functions = {name: reader(extent, field) for name, field in zip(_TILE_FUNCTIONS, fields, strict=True)}
    return _multiply(call, _Tiles(1, call.geometry.top_k, functions))


def lower_grouped(call: ExpertsCall) -> Tensor:
    pairs.pick_experts(call)
    tile_rows = _tile_rows(call)
    count = pairs.sort_pairs(call, tile_rows)

    def field(slot: int) -> Function:
        return reader({"tile": count}, lambda tile: scalar.load(call.regions["tiles"], tile * TILE_FIELDS + slot))

    return _multiply(call, _Tiles(tile_rows, count, {name: field(slot) for slot, name in enumerate(_TILE_FUNCTIONS)}))


def _tile_rows(call: ExpertsCall) -> int:
    """Few, while an expert's share of the pairs would leave half of even those unused."""
    if call.program.bound(call.all_tokens) <= MIN_TILE_ROWS:
        return MIN_TILE_ROWS
    return _MAX_MATVEC_ROWS if 2 * call.mean_rows <= _MAX_MATVEC_ROWS else _MATMUL_ROWS


def _multiply(call: ExpertsCall, tiles: _Tiles) -> Tensor:
    for matmul in call.matmuls():
        call.add_for_all_tokens(_kernel(call, matmul, tiles))
    return pairs.mixed(call)


def _kernel(call: ExpertsCall, matmul: Matmul, tiles: _Tiles) -> Kernel:
    program = call.program
    bank = matmul.bank
    x = matmul.x
    layout = BankLayout(
        parts=len(bank.parts),
        first_expert=bank.experts.start,
        experts=len(bank.experts),
        columns=len(bank.columns),
        quads=-(-bank.k // 4),
        level_bits=call.geometry.bits if bank.in_vectors else 0,
        weight_in_vectors=bank.in_vectors,
        x_in_vectors=bank.k % 4 == 0 and program.target.pieces(program.max_bytes(x)) == 1,
    )
    functions = {"x_row": matmul.x_row, "put": matmul.put, "finish": bank.finish()}
    functions |= tiles.functions | _weight_readers(bank)
    arrays = {"weight": Array(bank.buffer, width=1 if layout.level_bits else 4)} if bank.in_vectors else {}
    if layout.x_in_vectors:
        arrays["x"] = Array(x, width=4)
    else:
        functions["x"] = _padded({"row": call.all_pairs}, bank.k, lambda row, at: scalar.load(x, row * bank.k + at))

    options: MatmulOptions | MatvecOptions = MatmulOptions(layout=layout)
    threads = _MATMUL_THREADS
    if tiles.rows != _MATMUL_ROWS:
        options = MatvecOptions(layout=layout, tile_rows=tiles.rows, shuffles=program.target.subgroups)
        threads = _MATVEC_THREADS
    work = bank.least_work(call.all_pairs)
    return Kernel(
        label=matmul.label,
        options=options,
        groups=tiles.count * -(-layout.columns // options.tile_columns),
        threads=threads,
        functions=functions,
        arrays=arrays,
        loop_iterations=2 * layout.quads,
        bytes_moved=work.bytes_moved,
        operations=work.operations,
    )


def _weight_readers(bank: Bank) -> dict[str, Function]:
    if bank.in_vectors:
        return bank.quantization()
    extents = {"expert": len(bank.experts), "column": len(bank.columns)}
    return {f"weight{part}": _padded(extents, bank.k, partial(bank.weight, part)) for part in range(len(bank.parts))}


def _padded(extents: Mapping[str, Dim], k: int, element: Callable[..., Scalar]) -> Function:
    """A reader whose last index runs along `k`, and on through zeros to the end of a quad."""

    def padded(*at: Dim) -> Scalar:
        inside = element(*at[:-1], expr.clamp(at[-1], k))
        return scalar.apply("Where", scalar.less(at[-1], k), inside, scalar.constant(0))

    return reader({**extents, "k": -(-k // 4) * 4}, padded)
