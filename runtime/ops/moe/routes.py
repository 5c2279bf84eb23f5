"""The ways to run MoE and QMoE, and the scratch memory of each.

A pair is a token together with one of its experts. The grouped routes sort the pairs by expert, and cut each expert's
run into tiles.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.moe.geometry import Geometry
from runtime.ops.routing import MAX_WEIGHT_ELEMENTS, Region, Route, Target

MAX_EXPERTS = 1024  # a workgroup holds a few numbers for each
BY_TOKEN = ("picks", "weights", "positions")  # the regions that lie in the order of the tokens; the others are sorted
MIN_TILE_ROWS = 4
TILE_FIELDS = 4  # a tile's expert, and that expert's first pair, number of pairs and first tile
_MAX_MATVEC_PICKS = 16  # a block has a warp for each


@dataclass(frozen=True, kw_only=True)
class ExpertsRoute(Route[Geometry]):
    # The route's scratch memory, given the pairs of a call, and those of all the calls that share its kernels.
    regions: Callable[[Geometry, Dim, Dim], list[Region]]


def _portable_obstacle(geometry: Geometry, _target: Target) -> str | None:
    if geometry.experts > MAX_EXPERTS:
        return f"{geometry.experts} experts are more than {MAX_EXPERTS}"
    return None


def _vector_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return "needs float16 or bfloat16"
    if geometry.bits == 2:
        return "takes levels of 4 or 8 bits"
    chunk_size = 128 // (geometry.bits or 16)
    if any(size % chunk_size for size in (geometry.hidden_size, geometry.width, geometry.block_size)):
        return f"needs a hidden size, an expert width and any blocks that are multiples of {chunk_size}"
    if geometry.experts * geometry.parts * geometry.width * geometry.hidden_size > MAX_WEIGHT_ELEMENTS:
        return "the weights are too many for one launch"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    return _portable_obstacle(geometry, target)


def _tensor_core_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.bits == 8 and geometry.dtype == ir.DataType.BFLOAT16:
        return "takes levels of 8 bits only with float16"
    return _vector_obstacle(geometry, target)


def _matvec_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.top_k > _MAX_MATVEC_PICKS:
        return f"takes at most {_MAX_MATVEC_PICKS} experts for a token"
    if geometry.has_router_weights:
        return "takes no router_weights"
    return _vector_obstacle(geometry, target)


def _hopper_obstacle(geometry: Geometry, target: Target) -> str | None:
    if target.architecture != 90:
        return "needs compute capability 9.0"
    return "takes no quantized weights" if geometry.bits else _vector_obstacle(geometry, target)


def _activations(geometry: Geometry, _pairs: Dim, all_pairs: Dim) -> list[Region]:
    return [Region("activations", geometry.dtype, all_pairs * geometry.width)]


def _pair_regions(geometry: Geometry, pairs: Dim, all_pairs: Dim) -> list[Region]:
    return [
        Region("picks", ir.DataType.INT32, pairs, stage="preparation"),
        Region("weights", ir.DataType.FLOAT, pairs, stage="preparation"),
        *_activations(geometry, pairs, all_pairs),
        Region("results", geometry.dtype, all_pairs * geometry.hidden_size),
    ]


def _grouped_regions(geometry: Geometry, pairs: Dim, all_pairs: Dim) -> list[Region]:
    tiles = all_pairs // MIN_TILE_ROWS + geometry.experts
    return [
        *_pair_regions(geometry, pairs, all_pairs),
        Region("positions", ir.DataType.INT32, pairs, stage="preparation"),  # of each pair in the sorted order
        Region("order", ir.DataType.INT32, all_pairs, stage="preparation"),
        Region("tiles", ir.DataType.INT32, tiles * TILE_FIELDS, stage="preparation"),
    ]


ROUTES: tuple[ExpertsRoute, ...] = (
    ExpertsRoute("matvec", "cuda", _matvec_obstacle, max_rows=1, regions=_activations),
    ExpertsRoute("generic_matvec", "cuda", _portable_obstacle, max_rows=1, regions=_pair_regions),
    ExpertsRoute("hopper_grouped", "cuda", _hopper_obstacle, regions=_grouped_regions),
    ExpertsRoute("tensor_grouped", "cuda", _tensor_core_obstacle, regions=_grouped_regions),
    ExpertsRoute("generic", "cuda", _portable_obstacle, regions=_grouped_regions),
    ExpertsRoute("matvec", "webgpu", _portable_obstacle, max_rows=1, regions=_pair_regions),
    ExpertsRoute("grouped", "webgpu", _portable_obstacle, regions=_grouped_regions),
)


def recipe(
    route: Route[Geometry], geometry: Geometry, *, batch: Dim, sequence: Dim, all_tokens: Dim | None = None
) -> list[Region]:
    """The scratch memory of a call. `all_tokens` counts those of other requests too, if they are sorted together."""
    assert isinstance(route, ExpertsRoute)
    tokens = 1 if route.max_rows == 1 else batch * sequence
    all_tokens = tokens if all_tokens is None else all_tokens
    return route.regions(geometry, tokens * geometry.top_k, all_tokens * geometry.top_k)
