"""The ways to compute index scores, and their scratch memory. An indexer's route is listed under its TopK."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.indexer.scoring import Geometry
from runtime.ops.routing import Region, Route, Target

OP_TYPE = "TopK"
UNFUSED = "unfused"  # stands for the route of an indexer whose scores are computed node by node
_ROW_ALIGNMENT = 32  # in scores
_MAX_HOPPER_HEADS = 128
_MAX_HOPPER_HEAD_SIZE = 128
_MAX_HEADS = 256  # one for each thread
_MAX_HEAD_SIZE = 256  # of which a warp can keep 32 keys in registers


def padded_heads(geometry: Geometry) -> int:
    """For mma.sync, which takes 8 at a time."""
    return -(-geometry.heads // 8) * 8


def query_pitch(geometry: Geometry) -> int:
    """The channels from one head to the next in shared memory: an odd number of 32, against bank conflicts."""
    return 32 * (-(-geometry.head_size // 32) | 1)


def query_bytes(geometry: Geometry) -> int:
    """Of one query's heads and their weights in shared memory."""
    return padded_heads(geometry) * (2 * query_pitch(geometry) + 4)


def _tensor_core_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.query_dtype.bitwidth != 16 or geometry.key_dtype != geometry.query_dtype:
        return "tensor cores need queries and keys that are both float16 or both bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if geometry.head_size % 8 or geometry.head_size > _MAX_HEAD_SIZE:
        return f"head size {geometry.head_size} is not a multiple of 8 up to {_MAX_HEAD_SIZE}"
    if geometry.heads > _MAX_HEADS:
        return f"takes up to {_MAX_HEADS} heads"
    if query_bytes(geometry) > target.shared_bytes:
        return "a query does not fit in shared memory"
    return None


def _hopper_obstacle(geometry: Geometry, target: Target) -> str | None:
    if target.architecture != 90:
        return "needs compute capability 9.0"
    if geometry.heads > _MAX_HOPPER_HEADS or geometry.head_size > _MAX_HOPPER_HEAD_SIZE:
        return f"takes up to {_MAX_HOPPER_HEADS} heads of up to {_MAX_HOPPER_HEAD_SIZE} channels"
    return _tensor_core_obstacle(geometry, target)


ROUTES: tuple[Route[Geometry], ...] = (
    Route("hopper_indexer", "cuda", _hopper_obstacle, min_rows=5),
    Route("tensor_indexer", "cuda", _tensor_core_obstacle),
    Route("generic_indexer", "cuda"),
    Route("generic_indexer", "webgpu"),
)


def score_pitch(max_keys: int) -> int:
    """The scores from one query's row to the next."""
    return max(-(-max_keys // _ROW_ALIGNMENT), 1) * _ROW_ALIGNMENT


def recipe(*, queries: Dim, max_keys: int) -> list[Region]:
    return [Region("scores", ir.DataType.FLOAT, queries * score_pitch(max_keys))]
