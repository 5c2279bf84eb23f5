"""The ways to run GatedDeltaNet, and the scratch memory of each."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.gdn.geometry import Geometry
from runtime.ops.routing import Region, Route, Target

CHUNK = 64
FACTORS = 4 * CHUNK  # of a chunk: three for each token, and its whole decay


def chunk_tile_bytes(geometry: Geometry) -> int:
    """A chunk's queries or keys in shared memory. A row is padded by 16 bytes against bank conflicts."""
    return CHUNK * (2 * (-(-geometry.key_size // 16) * 16) + 16)


def scan_shared_bytes(geometry: Geometry) -> int:
    """Two stages, each with queries, keys, the two triangles and the factors."""
    return 2 * (2 * chunk_tile_bytes(geometry) + 2 * CHUNK * (2 * CHUNK + 16) + 4 * FACTORS)


def _in_registers(geometry: Geometry, _target: Target) -> str | None:
    return None if geometry.key_size <= 256 else f"key heads of {geometry.key_size} are larger than 256"


def _chunked(geometry: Geometry, target: Target) -> str | None:
    obstacles = {
        "tensor cores need float16 or bfloat16": geometry.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16),
        "needs compute capability 8.0": target.architecture < 80,
        "a decay for each key channel does not factor over a chunk": geometry.per_key,
        "state_update is captured token by token": geometry.capture > 0,
        f"key heads of {geometry.key_size} are not a multiple of 8": geometry.key_size % 8 != 0,
        "its tiles do not fit in shared memory": scan_shared_bytes(geometry) > target.shared_bytes,
    }
    return next((reason for reason, applies in obstacles.items() if applies), _in_registers(geometry, target))


def hopper_shared_bytes(geometry: Geometry) -> int:
    """Three stages, each with queries, keys, the two triangles, values and factors; two results; room to align."""
    return 3 * (256 * (-(-geometry.key_size // 64) * 64) + 3 * 8192 + 1024) + 2 * 8192 + 1024


def _hopper(geometry: Geometry, target: Target) -> str | None:
    if reason := _chunked(geometry, target):
        return reason
    if target.architecture != 90:
        return "needs compute capability 9.0"
    fits = geometry.key_size <= 128 and geometry.value_size % 8 == 0
    return None if fits else "needs key heads of up to 128, and value heads that are a multiple of 8"


ROUTES: tuple[Route[Geometry], ...] = (
    Route("hopper_chunked", "cuda", _hopper, min_rows=17, needs_much_memory=True),
    Route("chunked", "cuda", _chunked, min_rows=17, needs_much_memory=True),
    Route("recurrent", "cuda", obstacle=_in_registers),
    Route("recurrent", "webgpu", obstacle=_in_registers),
)


def recipe(
    route: Route[Geometry], geometry: Geometry, *, batch: Dim, sequence: Dim, tokens: Dim | None = None
) -> list[Region]:
    """`tokens` is their total, where requests differ in length."""
    if route.name == "recurrent":
        return []
    chunks = ((batch * sequence if tokens is None else tokens) // CHUNK + batch) * geometry.heads
    return [
        Region("triangles", geometry.dtype, chunks * 2 * CHUNK * CHUNK, "preparation"),
        Region("factors", ir.DataType.FLOAT, chunks * FACTORS, "preparation"),
    ]
