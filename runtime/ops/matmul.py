"""The contract of a product of activations with a weight: MatMul, Gemm and MatMulNBits."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.routing import Region, Route, Target

OP_TYPE = "MatMul"
OP_TYPES = (OP_TYPE, "Gemm", "MatMulNBits")
LIBRARY_BYTES = 32 << 20  # cuBLAS's workspace, which all products share
STAGING_BYTES = 16 << 20  # through which weights pass to be transposed on a CUDA device
_LEAST_SLICE, _MOST_SPLITS = 128, 16


@dataclass(frozen=True)
class Geometry:
    """`out[m, n] = x[m, k] @ weight[n, k].T`, for an `m` of up to `rows`."""

    dtype: ir.DataType
    rows: int
    n: int
    k: int
    bits: int = 0  # of a quantised weight
    in_vectors: bool = True  # whether the weight can be read 16 bytes at a time, each with one scale and zero point

    @property
    def key(self) -> str:
        """What a measured choice of route is remembered under."""
        kind = self.dtype.numpy().name + f" int{self.bits}" * bool(self.bits)
        return f"{kind} {1 << (self.rows - 1).bit_length()} x {self.k} x {self.n}"


@dataclass(frozen=True)
class Tile:
    """The results that one workgroup of the tiled kernel owns."""

    height: int
    width: int

    @property
    def threads(self) -> int:
        return min(self.height * self.width // 16, 256)

    def count(self, rows: int, columns: int) -> int:
        """The tiles that cover a result."""
        return -(-rows // self.height) * -(-columns // self.width)


def choose_tile(rows: int, columns: int, target: Target) -> Tile:
    """The largest tile that still leaves one for each multiprocessor."""
    large = Tile(128, 128)
    if rows > 64 and large.count(rows, columns) >= target.multiprocessors:
        return large
    if rows > 32:
        return Tile(64, 64)
    if rows > 16:
        return Tile(32, 64)
    return Tile(16, 64)


def split_count(geometry: Geometry, target: Target) -> int:
    """Enough slices of `k` for about 512 threads on each multiprocessor."""
    tile = choose_tile(geometry.rows, geometry.n, target)
    threads = tile.count(geometry.rows, geometry.n) * tile.threads
    wanted = 512 * target.multiprocessors // threads
    return max(min(wanted, geometry.k // _LEAST_SLICE, _MOST_SPLITS), 1)


def _tensor_cores(geometry: Geometry, target: Target) -> str | None:
    obstacles = {
        "tensor cores need float16 or bfloat16": geometry.dtype.bitwidth != 16,
        "needs compute capability 8.0": target.architecture < 80,
        "the weight cannot be read 16 bytes at a time": not geometry.in_vectors,
        "bfloat16 cannot hold 8-bit levels": geometry.bits == 8 and geometry.dtype == ir.DataType.BFLOAT16,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _hopper(geometry: Geometry, target: Target) -> str | None:
    obstacles = {
        "needs compute capability 9.0": target.architecture != 90,
        "the weight is quantised": geometry.bits,
        "the columns are not a multiple of 8": geometry.n % 8,
    }
    return _tensor_cores(geometry, target) or next((reason for reason, applies in obstacles.items() if applies), None)


def _not_widening(geometry: Geometry, _target: Target) -> str | None:
    """Only a widening product occupies the device at any length, and has an activation whose pass is worth saving."""
    return None if geometry.n >= max(4 * geometry.k, 4096) else "pays only for 4096 columns or more, and 4 times k"


def _too_few_rows(geometry: Geometry, _target: Target) -> str | None:
    return "pays only for 3 rows or more, or a quantised weight" if geometry.rows < 3 and not geometry.bits else None


def _busy_without(geometry: Geometry, target: Target) -> str | None:
    return None if split_count(geometry, target) > 1 else "the tiles occupy the device, or k is too short to split"


def _too_few_columns(geometry: Geometry, target: Target) -> str | None:
    narrow = geometry.rows > 2 and geometry.n <= 512 and geometry.k >= 1024 and split_count(geometry, target) > 1
    return "too few columns to occupy the device" if narrow else None


ROUTES: tuple[Route[Geometry], ...] = (
    Route("tensor_matvec", "cuda", _tensor_cores, max_rows=16, drawback=_too_few_rows),
    Route("matvec", "cuda", max_rows=8),
    Route("hopper_tiled", "cuda", _hopper, drawback=_not_widening),
    Route("cublas", "cuda", needs_much_memory=True),
    Route("split_k", "cuda", drawback=_busy_without, needs_much_memory=True),
    Route("tiled", "cuda"),
    Route("matvec", "webgpu", max_rows=8, drawback=_too_few_columns),
    Route("split_k", "webgpu", drawback=_busy_without, needs_much_memory=True),
    Route("tiled", "webgpu"),
)


def recipe(route: Route[Geometry], geometry: Geometry, *, rows: Dim, splits: Dim) -> list[Region]:
    """A dense weight is held only as `packed_weight`, with `k` innermost. A quantised one is held as it is."""
    g, count, byte = geometry, geometry.n * geometry.k, ir.DataType.UINT8
    regions = [] if g.bits else [Region("packed_weight", g.dtype, count, "preparation", "persistent")]
    if regions and route.backend == "cuda":
        staged = min(count * g.dtype.bitwidth // 8, STAGING_BYTES)
        regions.append(Region("staging", byte, staged, "preparation", "initialisation"))
    if route.name == "cublas":
        regions.append(Region("library", byte, LIBRARY_BYTES, lifetime="persistent"))
        regions += [Region("unpacked", g.dtype, count, "preparation")] * bool(g.bits)
    return regions + [Region("partials", ir.DataType.FLOAT, splits * rows * g.n)] * (route.name == "split_k")
