"""A product of activations with a weight, and the choice of its kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.routing import Target
from runtime.plan import scalar
from runtime.plan.kernel import Array, Function, Gemm, Kernel, PlainNorm, Store, reader, writer
from runtime.plan.scalar import Buffer, Scalar

TILE = 64


@dataclass(eq=False)
class Product:
    """Columns `first .. first + n` of `out[m, stride]` are `x[m, k] @ weight[n, k].T`.

    The weight is a buffer, or a function of `(n, k)` that unpacks it. After fusion, `finish` receives the products at
    columns `column + parts[0]`, `column + parts[1]`, ... for each of `columns` columns, and `norm` is applied to `x`.
    """

    label: str
    route: str
    x: Buffer
    weight: Buffer | Callable[[Dim, Dim], Scalar]
    out: Buffer
    m: Dim
    most_rows: int
    n: int
    k: int
    first: int
    stride: int
    fused: Function | None = None
    parts: tuple[int, ...] = (0,)
    columns: int | None = None
    norm: PlainNorm | None = None

    @property
    def is_matvec(self) -> bool:
        return self.route == "matvec"

    @property
    def is_vectorised(self) -> bool:
        dense = isinstance(self.weight, Buffer) and self.weight.dtype == self.x.dtype
        return self.is_matvec and dense and self.k % 8 == 0

    @property
    def uses_library(self) -> bool:
        return self.route == "cublas"

    def weight_at(self, n: Dim, k: Dim) -> Scalar:
        return scalar.load(self.weight, n * self.k + k) if isinstance(self.weight, Buffer) else self.weight(n, k)

    def finish(self) -> Function:
        plain = {"row": self.m, "column": self.n}
        return self.fused or writer(
            plain, lambda row, column, a: [Store(self.out, row * self.stride + self.first + column, a)]
        )

    def reads(self) -> set[Buffer]:
        return {self.x} | scalar.buffers_of(*self.finish().scalars())

    def writes(self) -> set[Buffer]:
        return {store.buffer for store in self.finish().stores}


def choose_kernel(product: Product, target: Target) -> Kernel | Gemm:
    if product.uses_library:
        assert isinstance(product.weight, Buffer)
        return Gemm(
            f"{product.label} (cublas)", product.x, product.weight, product.out, product.m, product.n, product.k
        )
    columns = product.columns or product.n
    if not product.is_matvec:
        return tiled_kernel(
            product.label,
            (1, product.m, columns, product.k),
            lambda _, row, k: scalar.load(product.x, row * product.k + k),
            lambda _, k, column: product.weight_at(column + product.parts[0], k),
            product.finish(),
        )
    kernel = Kernel("portable/matvec.wgsl", f"{product.label} (matvec)", 0, 256, {"finish": product.finish()})
    kernel.sizes = {"M": product.m}
    kernel.options = {"most_rows": product.most_rows, "columns": columns, "k": product.k, "parts": product.parts}
    kernel.options |= {"epsilon": product.norm.epsilon if product.norm else None, "vector": product.is_vectorised}
    if product.is_vectorised:
        assert isinstance(product.weight, Buffer)
        buffers = {"x": product.x, "weight": product.weight, **({"gain": product.norm.gain} if product.norm else {})}
        kernel.arrays = {name: Array(buffer, width=4) for name, buffer in buffers.items()}
    else:
        kernel.functions["x"] = reader(
            {"row": product.m, "k": product.k}, lambda row, k: scalar.load(product.x, row * product.k + k)
        )
        kernel.functions["weight"] = reader({"column": product.n, "k": product.k}, product.weight_at)
    if product.is_vectorised and target.backend == "cuda":
        kernel.template = "cuda/matvec.cu"
        kernel.threads, lanes, loads, each = cuda_matvec_shape(product, target)
        kernel.options |= {"loads": loads, "each": each}
    else:
        lanes, each = (64 if product.k >= 2048 else 32 if product.k >= 256 else 8), 1
    kernel.options["lanes"], kernel.loop_turns = lanes, product.k // lanes + lanes * product.most_rows
    kernel.groups = expr.ceil_div(columns, kernel.threads // lanes * each)
    return kernel


def cuda_matvec_shape(product: Product, target: Target) -> tuple[int, int, int, int]:
    """Threads of a block, threads of a column, 16-byte loads that each has in flight per column, and its columns."""
    chunks = product.k * product.x.dtype.bitwidth // 128
    # One row is fastest spread as thinly as it goes. Several rows pay for their reductions, so a thread takes more.
    wanted, in_flight = (1, 2) if product.most_rows == 1 else (4, 8)
    lanes = next((lanes for lanes in (32, 64, 128) if lanes * wanted >= chunks), 256)
    loads, threads = min(-(-chunks // lanes), 8 // len(product.parts)), 256
    each = max(min(in_flight // (loads * len(product.parts)), 32 // product.most_rows, 4), 1)
    while each > 1 and (product.columns or product.n) * lanes < each * threads * 2 * target.multiprocessors:
        each //= 2
    return threads, lanes, loads, each


def tiled_kernel(
    label: str,
    extents: tuple[Dim, Dim, Dim, Dim],
    left: Callable[[Dim, Dim, Dim], Scalar],
    right: Callable[[Dim, Dim, Dim], Scalar],
    finish: Function,
) -> Kernel:
    """A batch of products. `finish` takes `(row, column, sum)`, with the rows of all batches counted through."""
    batch, m, n, k = extents
    functions = {
        "left": reader({"batch": batch, "row": m, "k": k}, left),
        "right": reader({"batch": batch, "k": k, "column": n}, right),
        "finish": finish,
    }
    groups = batch * expr.ceil_div(m, TILE) * expr.ceil_div(n, TILE)
    sizes = {"M": m, "N": n, "K": k}
    return Kernel("portable/matmul.wgsl", f"{label} (tiled)", groups, 256, functions, sizes=sizes, loop_turns=k // 2)
