"""A product of activations with a weight, and the kernels of each of its routes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Array, Function, Gemm, Kernel, Store, calling, reader, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.options import RmsNorm
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.vectors import LANES
from runtime.plan.lower.matmul.quantized import QuantizedWeight
from runtime.plan.lower.tiled_matmul import TiledMatmulOptions, tiled_matmul

_HELD_BYTES = (30 << 10, 2 << 20)  # of a weight, for each multiprocessor
_STAGES = 4  # of the ring in hopper_matmul.cu


@dataclass(eq=False)
class MatmulStep:
    """Columns `first .. first + n` of `out[m, stride]` are `x[m, k] @ weight[n, k].T`.

    After fusion, `finish` receives the products at columns `column + parts[0]`, `column + parts[1]`, ... for each of
    `columns` columns, and `norm` is applied to `x`.
    """

    label: str
    route: str
    x: Buffer
    weight: Buffer | QuantizedWeight
    out: Buffer
    m: Dim
    n: int
    k: int
    first: int
    stride: int
    partials: Buffer | None = None
    splits: int = 1
    fused: Function | None = None
    parts: tuple[int, ...] = (0,)
    columns: int | None = None
    norm: RmsNorm | None = None

    @property
    def vectors(self) -> Buffer | None:
        """The weight's buffer, if a matrix-vector kernel can read it 16 bytes at a time."""
        return (
            self.weight.words if isinstance(self.weight, QuantizedWeight) else self.weight if self.k % 8 == 0 else None
        )

    @property
    def takes_norm(self) -> bool:
        return self.route == "matvec" and self.vectors is not None

    @property
    def max_parts(self) -> int:
        return {"cublas": 0, "tiled": 1}.get(self.route, 2)

    @property
    def run(self) -> int:
        """The neighbouring columns that its kernel finishes together."""
        return LANES if self.route == "hopper_tiled" else 1

    def x_at(self, row: Dim, k: Dim) -> Scalar:
        return scalar.load(self.x, row * self.k + k)

    def weight_at(self, n: Dim, k: Dim) -> Scalar:
        return scalar.load(self.weight, n * self.k + k) if isinstance(self.weight, Buffer) else self.weight(n, k)

    def finish(self) -> Function:
        plain = {"row": self.m, "column": self.n}
        return self.fused or writer(
            plain, lambda row, column, a: [Store(self.out, row * self.stride + self.first + column, a)]
        )

    def reads(self) -> set[Buffer]:
        return {self.x} | scalar.buffers_of(
            self.weight_at(expr.index("n", self.n), expr.index("k", self.k)), *self.finish().scalars()
        )

    def writes(self) -> set[Buffer]:
        return {store.buffer for store in self.finish().stores}


def kernels_of(product: MatmulStep, program: Program) -> list[Kernel | LegacyKernel | Gemm]:
    p = product
    if p.route == "cublas":
        assert isinstance(p.weight, Buffer)
        return [Gemm(f"{p.label} (cublas)", p.x, p.weight, p.out, p.m, p.n, p.k)]
    if p.route == "hopper_tiled":
        return [_hopper(p, program.target)]
    return [_matvec(p, program)] if "matvec" in p.route else [*_tiled(p, program)]


def _matvec(p: MatmulStep, program: Program) -> LegacyKernel:
    target, columns, rows, quantized = (
        program.target,
        p.columns or p.n,
        program.bound(p.m),
        isinstance(p.weight, QuantizedWeight),
    )
    kernel = LegacyKernel(
        "portable/matvec.wgsl", f"{p.label} ({p.route})", 0, 256, {"finish": p.finish()}, sizes={"M": p.m}
    )
    kernel.options = {"max_rows": rows, "columns": columns, "k": p.k, "parts": p.parts, "shuffles": target.subgroups}
    kernel.options |= {"epsilon": p.norm.epsilon if p.norm else None, "bits": 0}
    extents, step = {"column": p.n, "k": p.k}, 1
    if p.vectors is None:
        kernel.functions |= {"x": reader({"row": p.m, "k": p.k}, p.x_at), "weight": reader(extents, p.weight_at)}
    else:
        buffers = {"x": p.x, "weight": p.vectors, **({"gain": p.norm.gain} if p.norm else {})}
        kernel.arrays, step = {name: Array(buffer, width=4) for name, buffer in buffers.items()}, 4
        if isinstance(p.weight, QuantizedWeight):
            kernel.functions |= {"scale": reader(extents, p.weight.scale), "zero": reader(extents, p.weight.zero)}
            kernel.options["bits"], step = p.weight.bits, 128 // p.weight.bits
    if p.route == "tensor_matvec":
        _shape_for_tensor_cores(kernel, p, target)
    elif p.vectors is not None and target.backend == "cuda" and not quantized:
        _shape_for_cuda(kernel, p, target)
    else:
        chunks = p.k // step
        lanes, each = _portable_shape(p, chunks, rows, target)
        kernel.options |= {
            "lanes": lanes,
            "each": each,
            "step": step,
            "unroll": 1 if quantized else min(-(-chunks // lanes), 6 if rows == 1 else 4),
        }
        kernel.groups, kernel.loop_iterations = (
            expr.ceil_div(columns, kernel.threads // lanes * each),
            chunks // lanes + 1,
        )
    return kernel


def _portable_shape(p: MatmulStep, chunks: int, rows: int, target: Target) -> tuple[int, int]:
    """The invocations that share a column, and the columns that each owns."""
    quantized = isinstance(p.weight, QuantizedWeight)
    # Columns of an invocation share its loads of x, which outweigh those of a quantised weight.
    owned = 1 if not quantized or rows > 2 else 4 if p.n >= 64 * target.multiprocessors else 2
    each, least_loads = max(owned // len(p.parts), 1), 1 if quantized else 2 if rows == 1 else 4
    lanes = next(lanes for lanes in (128, 64, 32, 16, 8) if lanes <= max(chunks // least_loads, 8))
    while lanes > 32 and (p.columns or p.n) // each * lanes > 4096 * target.multiprocessors:
        lanes //= 2
    return lanes, each


def _shape_for_cuda(kernel: LegacyKernel, p: MatmulStep, target: Target) -> None:
    """Threads of a column, the 16-byte loads that each makes at once for a column, and its columns."""
    chunks, rows, columns = p.k * p.x.dtype.bitwidth // 128, kernel.options["max_rows"], p.columns or p.n
    # The loads of a thread for a column, and in all. A small weight is fastest spread as thinly as it goes, and so is a
    # vast one. Of one in between, registers should hold much before the previous kernel ends.
    if rows > 1:
        wanted, held = 4, 8
    elif _HELD_BYTES[0] <= 16 * chunks * p.n / target.multiprocessors <= _HELD_BYTES[1]:
        wanted, held = 4, 16
    else:
        wanted, held, kernel.threads = 1, 4, 128
    lanes = next((lanes for lanes in (32, 64, 128) if lanes * wanted >= chunks), 256)
    loads, kernel.threads = min(-(-chunks // lanes), 8 // len(p.parts)), max(kernel.threads, lanes)
    each = max(min(held // (loads * len(p.parts)), 32 // rows, 4), 1)
    least = 2 * target.multiprocessors if rows > 1 else target.multiprocessors * 0.9
    while each > 1 and columns * lanes < each * kernel.threads * least:
        each //= 2
    kernel.template, kernel.groups = "cuda/matvec.cu", expr.ceil_div(columns, kernel.threads // lanes * each)
    kernel.options |= {"lanes": lanes, "loads": loads, "each": each, "in_flight": 6}
    kernel.in_two_calls = ("finish",)


def _shape_for_tensor_cores(kernel: LegacyKernel, p: MatmulStep, target: Target) -> None:
    """The fewer the blocks, the more warps share `k` in each."""
    bits, blocks = kernel.options["bits"] or 16, -(-(p.columns or p.n) * len(p.parts) // 16)
    rounds = -(-p.k * bits // 512)  # in which a warp reads 64 bytes of each column
    warps = min(16 if blocks < 2 * target.multiprocessors else 8 if blocks < 8 * target.multiprocessors else 4, rounds)
    kernel.template, kernel.groups, kernel.threads = "cuda/tensor_matvec.cu", blocks, 32 * warps
    kernel.options |= {"bits": bits, "loads": min(-(-rounds // warps), 4 if bits < 16 else 8)}


def _hopper(p: MatmulStep, target: Target) -> LegacyKernel:
    assert isinstance(p.weight, Buffer)
    columns, finish = p.columns or p.n, p.finish()
    run, numbers = expr.index("run", columns // LANES), [scalar.argument(f"a{n}") for n in range(LANES * len(p.parts))]
    lanes = [calling(finish.scalars(), {"column": run * LANES + n}, *numbers[n::LANES]) for n in range(LANES)]
    stores = tuple(store.rebuilt(lane) for store in finish.stores for lane in lanes)
    kernel = LegacyKernel(
        "cuda/hopper_matmul.cu", f"{p.label} ({p.route})", target.multiprocessors // 2 * 2, 384, paired=True
    )
    kernel.functions = {"finish": Function(("row", "run"), tuple(numbers), stores=stores, vectors=True)}
    kernel.arrays = {"x": Array(p.x, tile=(p.k, 128)), "weight": Array(p.weight, tile=(p.k, 128))}
    kernel.sizes, kernel.options = {"M": p.m}, {"columns": columns, "k": p.k, "parts": p.parts, "stages": _STAGES}
    kernel.shared_bytes, kernel.operations = _STAGES * 3 * 128 * 128 + 1280, 2 * p.m * columns * len(p.parts) * p.k
    return kernel


def _tiled(p: MatmulStep, program: Program) -> list[Kernel | LegacyKernel]:
    """With `partials`, slices of `k` are multiplied apart. A second kernel sums them in order, and finishes."""
    columns, shift, finish, partials = p.columns or p.n, p.parts[0], p.finish(), p.partials
    if partials is not None:
        columns, shift = p.n, 0
        finish = writer({"row": p.splits * p.m, "column": p.n}, lambda row, n, x: [Store(partials, row * p.n + n, x)])
    kernel = tiled_matmul(
        program,
        p.label,
        batch=p.splits,
        m=p.m,
        n=columns,
        k=p.k,
        left=lambda _, *at: p.x_at(*at),
        right=lambda _, k, n: p.weight_at(n + shift, k),
        epilogue=finish,
    )
    arrays, functions = {}, dict(kernel.functions)
    for name, buffer in (("left", p.x), ("right", p.weight)):
        if isinstance(buffer, Buffer) and p.k % 4 == 0 and program.bound(buffer.size) <= program.target.binding_bytes:
            arrays[f"{name}_rows"] = Array(buffer, width=4)
            del functions[name]
    assert isinstance(kernel.options, TiledMatmulOptions)
    options = replace(
        kernel.options,
        splits=p.splits,
        right_first_row=shift,
        left_array=None if "left" in functions else "left_rows",
        right_array=None if "right" in functions else "right_rows",
    )
    kernel = replace(
        kernel,
        label=f"{p.label} ({p.route})",
        options=options,
        arrays=arrays,
        functions=functions,
        operations=2 * p.m * columns * p.k,
    )
    if partials is None:
        return [kernel]
    columns = p.columns or p.n
    partial = reader({"row": p.splits * p.m, "column": p.n}, lambda row, n: scalar.load(partials, row * p.n + n))
    total = LegacyKernel(
        "portable/split_sum.wgsl", f"{p.label} (sum of splits)", expr.ceil_div(p.m * columns, MAP_THREADS), MAP_THREADS
    )
    total.functions, total.sizes = {"sliced": partial, "finish": p.finish()}, {"M": p.m}
    total.options = {"columns": columns, "splits": p.splits, "parts": p.parts}
    return [kernel, total]
