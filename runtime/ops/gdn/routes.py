"""The ways to run GatedDeltaNet, and the scratch memory of each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.gdn import short_tiling
from runtime.ops.gdn.geometry import Geometry
from runtime.ops.routing import Region, Route, Target

CHUNK = 64  # tokens
_FACTORS = 4 * CHUNK  # of a chunk: three for each token, and its whole decay
_FACTOR_BYTES = 4 * _FACTORS
_ROW_PADDING_BYTES = 16  # in shared memory, against bank conflicts
_MAX_KEY_SIZE = 256  # every kernel keeps rows of the state in registers


@dataclass(frozen=True, kw_only=True)
class DeltaRoute(Route[Geometry]):
    # The route's scratch memory, given the number of requests and their total of tokens.
    regions: Callable[[Geometry, Dim, Dim], list[Region]] = lambda _geometry, _requests, _tokens: []


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _key_tile_bytes(geometry: Geometry) -> int:
    """A chunk's queries or keys in shared memory."""
    return CHUNK * (2 * _round_up(geometry.key_size, 16) + _ROW_PADDING_BYTES)


def solve_shared_bytes(geometry: Geometry) -> int:
    """A chunk's queries and keys."""
    return 2 * _key_tile_bytes(geometry)


def scan_shared_bytes(geometry: Geometry) -> int:
    """Two stages, each with queries, keys, the two triangles and the factors."""
    triangle = CHUNK * (2 * CHUNK + _ROW_PADDING_BYTES)
    stage = 2 * _key_tile_bytes(geometry) + 2 * triangle + _FACTOR_BYTES
    return 2 * stage


def hopper_key_size(geometry: Geometry) -> int:
    """The key size, padded to whole panels of 64 channels."""
    return _round_up(geometry.key_size, 64)


def hopper_shared_bytes(geometry: Geometry) -> int:
    """Three stages, each with queries, keys, the two triangles, values and factors; two results; room to align."""
    key_tile = 2 * CHUNK * hopper_key_size(geometry)
    square_tile = 2 * CHUNK * CHUNK
    stage = 2 * key_tile + 3 * square_tile + _FACTOR_BYTES
    return 3 * stage + 2 * square_tile + 1024


def _recurrent_obstacle(geometry: Geometry, _target: Target) -> str | None:
    if geometry.key_size > _MAX_KEY_SIZE:
        return f"key heads of {geometry.key_size} are larger than {_MAX_KEY_SIZE}"
    return None


def _any_chunks_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.per_key:
        return "a decay for each key channel does not factor over a chunk"
    if geometry.capture_capacity:
        return "state_update is captured token by token"
    return _recurrent_obstacle(geometry, target)


def _chunked_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return "tensor cores need float16 or bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if reason := _any_chunks_obstacle(geometry, target):
        return reason
    if geometry.key_size % 8:
        return f"key heads of {geometry.key_size} are not a multiple of 8"
    if scan_shared_bytes(geometry) > target.shared_bytes:
        return "its tiles do not fit in shared memory"
    return None


def _hopper_obstacle(geometry: Geometry, target: Target) -> str | None:
    if reason := _chunked_obstacle(geometry, target):
        return reason
    if target.architecture != 90:
        return "needs compute capability 9.0"
    if geometry.key_size > 128 or geometry.value_size % 8:
        return "needs key heads of up to 128, and value heads that are a multiple of 8"
    return None


def _chunk_regions(geometry: Geometry, requests: Dim, tokens: Dim) -> list[Region]:
    """What the solve kernel leaves for the scan. Each request may end in a partial chunk."""
    chunks = (tokens // CHUNK + requests) * geometry.heads
    return [
        Region("triangles", geometry.dtype, chunks * 2 * CHUNK * CHUNK, stage="preparation"),
        Region("factors", ir.DataType.FLOAT, chunks * _FACTORS, stage="preparation"),
    ]


def _short_chunk_regions(geometry: Geometry, requests: Dim, tokens: Dim) -> list[Region]:
    chunks = (tokens // short_tiling.chunk_tokens(geometry) + requests) * geometry.heads
    size = short_tiling.factor_layout(geometry).size
    return [Region("factors", ir.DataType.FLOAT, chunks * size, stage="preparation")]


ROUTES: tuple[DeltaRoute, ...] = (
    DeltaRoute("hopper_chunked", "cuda", _hopper_obstacle, min_rows=17, needs_much_memory=True, regions=_chunk_regions),
    DeltaRoute("chunked", "cuda", _chunked_obstacle, min_rows=17, needs_much_memory=True, regions=_chunk_regions),
    DeltaRoute("recurrent", "cuda", _recurrent_obstacle),
    DeltaRoute(
        "chunked", "webgpu", _any_chunks_obstacle, min_rows=17, needs_much_memory=True, regions=_short_chunk_regions
    ),
    DeltaRoute("recurrent", "webgpu", _recurrent_obstacle),
)


def recipe(
    route: Route[Geometry], geometry: Geometry, *, batch: Dim, sequence: Dim, tokens: Dim | None = None
) -> list[Region]:
    """The scratch memory of a call. `tokens` is the total over all requests, where they differ in length."""
    assert isinstance(route, DeltaRoute)
    return route.regions(geometry, batch, batch * sequence if tokens is None else tokens)
