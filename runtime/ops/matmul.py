"""The contract of a matmul of activations with a weight: MatMul, Gemm and MatMulNBits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.routing import MAX_ELEMENTS, Region, Route, Target

OP_TYPE = "MatMul"
OP_TYPES = (OP_TYPE, "Gemm", "MatMulNBits")
LIBRARY_BYTES = 32 << 20  # cuBLAS's workspace, which all matmuls share
STAGING_BYTES = 16 << 20  # through which weights pass to be transposed or repacked on a CUDA device
_MIN_SLICE = 128  # of `k`, in one split
_MIN_LARGE_SLICE = 384  # the same for large tiles
_PARTIALS_TIME = 64  # a large tile's partial sums take as long as this much of `k`
_LONE_TILE_TIME = 1.25
_MAX_SPLITS = 16
_LARGE_WEIGHT = 1 << 24


@dataclass(frozen=True)
class Geometry:
    """`out[m, n] = x[m, k] @ weight[n, k].T`, for an `m` of up to `rows`."""

    dtype: ir.DataType
    rows: int
    n: int
    k: int
    bits: int = 0  # of a quantized weight
    in_vectors: bool = True  # whether the weight can be read 16 bytes at a time, each with one scale and zero point
    is_repacked: bool = False  # whether it is quantized, and laid out for tensor cores instead

    @property
    def key(self) -> str:
        """What a measured choice of route is remembered under. Users' tuning files hold it, so it must not change."""
        kind = self.dtype.numpy().name
        if self.bits:
            kind += f" int{self.bits}"
        rounded_rows = 1 << (self.rows - 1).bit_length()
        return f"{kind} {rounded_rows} x {self.k} x {self.n}"


@dataclass(frozen=True)
class Tile:
    """The results that one workgroup of the tiled kernel owns."""

    height: int
    width: int

    @property
    def side(self) -> int:
        """An invocation owns this many rows, and as many columns."""
        return 8 if self.height > 64 else 4

    @property
    def threads(self) -> int:
        return self.height * self.width // self.side**2

    def count(self, rows: int, columns: int) -> int:
        """The tiles that cover a result."""
        return -(-rows // self.height) * -(-columns // self.width)


def choose_tile(rows: int, columns: int, target: Target, splits: int = 1) -> Tile:
    """The largest tile that still leaves one for each multiprocessor, if each has `splits` slices of `k`."""
    large = Tile(128, 128)
    if rows > 64 and large.count(rows, columns) * splits >= target.multiprocessors:
        return large
    if rows > 32:
        return Tile(64, 64)
    if rows > 16:
        return Tile(32, 64)
    return Tile(16, 64)


def _useful_splits(geometry: Geometry, target: Target) -> int:
    """The slices of `k` that keep the multiprocessors evenly busy. Small tiles need about 512 threads on each."""
    most = max(min(geometry.k // _MIN_LARGE_SLICE, _MAX_SPLITS), 1)
    tile = choose_tile(geometry.rows, geometry.n, target, most)
    tiles = tile.count(geometry.rows, geometry.n)
    if tile.side > 4 and tiles < target.multiprocessors:

        def time(splits: int) -> float:
            """A multiprocessor runs two large tiles side by side, and a lone one takes longer than half of that."""
            pairs, lone = divmod(-(-tiles * splits // target.multiprocessors), 2)
            return (2 * pairs + _LONE_TILE_TIME * lone) * (geometry.k / splits + _PARTIALS_TIME * (splits > 1))

        return min(range(min(-(-target.multiprocessors // tiles), most), most + 1), key=time)
    wanted = 512 * target.multiprocessors // (tiles * tile.threads)
    return max(min(wanted, geometry.k // _MIN_SLICE, _MAX_SPLITS), 1)


def _two_or_more_splits(geometry: Geometry, target: Target) -> int:
    """A route that is pinned or tuned may be taken where splitting does not pay."""
    return max(_useful_splits(geometry, target), 2)


def _tensor_core_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype.bitwidth != 16:
        return "tensor cores need float16 or bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if geometry.bits and not geometry.is_repacked:
        return "needs 4 or 8 bits, constant scales, integer zero points, and a k that is a multiple of 8"
    if not geometry.bits and not geometry.in_vectors:
        return "the weight cannot be read 16 bytes at a time"
    return None


def _quantized_obstacle(geometry: Geometry, target: Target) -> str | None:
    if not geometry.bits:
        return "the weight is not quantized"
    return _tensor_core_obstacle(geometry, target)


def _warpgroup_obstacle(geometry: Geometry, target: Target) -> str | None:
    if target.architecture != 90:
        return "needs compute capability 9.0"
    if geometry.n % 8:
        return "the columns are not a multiple of 8"
    return None


def _hopper_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.bits:
        return "the weight is quantised"
    return _tensor_core_obstacle(geometry, target) or _warpgroup_obstacle(geometry, target)


def _hopper_quantized_obstacle(geometry: Geometry, target: Target) -> str | None:
    return _quantized_obstacle(geometry, target) or _warpgroup_obstacle(geometry, target)


def _not_an_up_projection(geometry: Geometry, target: Target) -> str | None:
    """Only a widening matmul has an activation, or biases, whose pass is worth saving. It must occupy the device."""
    if geometry.n >= max(4 * geometry.k, 4096):
        return None
    if geometry.n >= 3 * geometry.k and Tile(128, 256).count(geometry.rows, geometry.n) >= 2 * target.multiprocessors:
        return None
    return "pays only for 4096 columns or more and 4 times k, or for many rows and 3 times k"


def _too_few_rows(geometry: Geometry, _target: Target) -> str | None:
    if geometry.rows < 3:
        return "pays only for 3 rows or more"
    return None


def _too_small(geometry: Geometry, target: Target) -> str | None:
    if geometry.rows <= 16 and geometry.n * geometry.k < _LARGE_WEIGHT:
        return f"pays only for more than 16 rows, or a weight of {_LARGE_WEIGHT} elements"
    return _too_few_rows(geometry, target)


def _no_use_splitting(geometry: Geometry, target: Target) -> str | None:
    if _useful_splits(geometry, target) == 1:
        return "the tiles occupy the device, or k is too short to split"
    return None


def _better_in_tiles(geometry: Geometry, target: Target) -> str | None:
    if geometry.rows > 8 and (geometry.bits or not geometry.in_vectors):
        return "above 8 rows it pays only for an unquantized weight that can be read in vectors"
    is_narrow_and_deep = geometry.n <= 512 and geometry.k >= 1024
    if geometry.rows > 2 and is_narrow_and_deep and _useful_splits(geometry, target) > 1:
        return "too few columns to occupy the device"
    return None


def _cublas_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype == ir.DataType.BFLOAT16 and target.architecture < 80:
        return "bfloat16 needs compute capability 8.0"
    if geometry.bits and geometry.n * geometry.k > MAX_ELEMENTS:
        return "the weight is too large to unpack"
    return None


def _cublas_regions(geometry: Geometry, _rows: Dim, _splits: Dim) -> list[Region]:
    """cuBLAS takes no quantized weight, so one is unpacked for each call."""
    regions = [Region("library", ir.DataType.UINT8, LIBRARY_BYTES, lifetime="persistent")]
    if geometry.bits:
        regions.append(Region("unpacked", geometry.dtype, geometry.n * geometry.k, stage="preparation"))
    return regions


def _split_k_regions(geometry: Geometry, rows: Dim, splits: Dim) -> list[Region]:
    return [Region("partials", ir.DataType.FLOAT, splits * rows * geometry.n)]


@dataclass(frozen=True, kw_only=True)
class MatmulRoute(Route[Geometry]):
    # The slices of `k` that it multiplies apart.
    num_splits: Callable[[Geometry, Target], int] = lambda _geometry, _target: 1
    # What it needs besides the weight, for a count of rows and of splits.
    regions: Callable[[Geometry, Dim, Dim], list[Region]] = lambda _geometry, _rows, _splits: []
    needs_all_rows: bool = False  # it cannot be launched with a matrix of its own for each request


def _split_k(backend: str) -> MatmulRoute:
    return MatmulRoute(
        "split_k",
        backend,
        drawback=_no_use_splitting,
        needs_much_memory=True,
        num_splits=_two_or_more_splits,
        regions=_split_k_regions,
    )


ROUTES: tuple[MatmulRoute, ...] = (
    MatmulRoute(
        "hopper_quantized_matvec", "cuda", _hopper_quantized_obstacle, min_rows=9, max_rows=128, needs_all_rows=True
    ),
    MatmulRoute("quantized_matvec", "cuda", _quantized_obstacle, max_rows=128),
    MatmulRoute("hopper_quantized_tiled", "cuda", _hopper_quantized_obstacle, needs_all_rows=True),
    MatmulRoute(
        "hopper_matvec", "cuda", obstacle=_hopper_obstacle, max_rows=128, drawback=_too_small, needs_all_rows=True
    ),
    MatmulRoute("tensor_matvec", "cuda", obstacle=_tensor_core_obstacle, max_rows=16, drawback=_too_few_rows),
    MatmulRoute("matvec", "cuda", max_rows=8),
    MatmulRoute("hopper_tiled", "cuda", obstacle=_hopper_obstacle, drawback=_not_an_up_projection, needs_all_rows=True),
    MatmulRoute(
        "cublas", "cuda", _cublas_obstacle, needs_much_memory=True, regions=_cublas_regions, needs_all_rows=True
    ),
    _split_k("cuda"),
    MatmulRoute("tiled", "cuda"),
    MatmulRoute("matvec", "webgpu", max_rows=16, drawback=_better_in_tiles),
    _split_k("webgpu"),
    MatmulRoute("tiled", "webgpu"),
)


def _weight_regions(geometry: Geometry, backend: str) -> list[Region]:
    """A dense weight is held only as `packed_weight`, with `k` innermost. A quantized one is held once too."""
    count = geometry.n * geometry.k
    size = min(count * (geometry.bits or geometry.dtype.bitwidth) // 8, STAGING_BYTES)
    staging = Region("staging", ir.DataType.UINT8, size, stage="preparation", lifetime="initialisation")
    if geometry.bits:
        return [staging] if geometry.is_repacked else []
    packed = Region("packed_weight", geometry.dtype, count, stage="preparation", lifetime="persistent")
    # CUDA transposes weights on the device as it uploads them, whatever the route.
    return [packed, staging] if backend == "cuda" else [packed]


def recipe(route: MatmulRoute, geometry: Geometry, *, rows: Dim, splits: Dim) -> list[Region]:
    return _weight_regions(geometry, route.backend) + route.regions(geometry, rows, splits)
