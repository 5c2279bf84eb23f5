"""Routes and recipes: pure functions of integers and a device description, shared by the compiler and the planner."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim

# The keys of a fused node's metadata.
ROUTE_KEY = "fusewright.route"
RECIPE_KEY = "fusewright.recipe"
METADATA_VERSION = 1
ALIGNMENT = 256  # of each region, in bytes
MAX_ELEMENTS = 2**31 - 1  # that a kernel can index in 32 bits
MAX_WEIGHT_ELEMENTS = 4 * MAX_ELEMENTS  # of a weight that it reads in vectors

Geometry = TypeVar("Geometry")
_WIDER_ON_CUDA = {
    ir.DataType.INT4: ir.DataType.INT8,
    ir.DataType.UINT4: ir.DataType.UINT8,
    ir.DataType.INT16: ir.DataType.INT32,
    ir.DataType.UINT16: ir.DataType.INT32,
}


@dataclass(frozen=True)
class Target:
    """What planning needs to know about a device, and how it is to be used. The defaults set no particular limit."""

    backend: str
    architecture: int = 90  # CUDA compute capability, times ten
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10  # the most that one workgroup can have
    float16: bool = True  # whether buffers can hold it
    int64: bool = True  # whether integers have 64 bits, or else 32
    binding_bytes: int = 1 << 62
    buffer_bytes: int = 1 << 62  # of one allocation
    bindings: int = 64
    loop_iterations: int = 1 << 62  # of all loops of one invocation together
    compiles_slowly: bool = False  # so that unrolling is not worth the wait
    subgroups: bool = True  # whether neighboring invocations can swap values
    pins: Mapping[str, str] = field(default_factory=dict)  # routes by op type, which override those of the model
    tuned_routes: Mapping[str, str] = field(default_factory=dict)  # measured routes, by a geometry's `key`
    low_memory: bool = False  # whether to skip the routes that trade memory for speed
    page_tokens: int | None = None  # given if KV caches are kept in pages

    def pieces(self, size: int) -> int:
        """How many bindings a buffer of `size` bytes takes."""
        return max(-(-size // self.binding_bytes), 1)

    def max_elements(self, dtype: ir.DataType) -> int:
        """Of one buffer of weights. A larger array is cut into several."""
        fitting = self.binding_bytes * 8 // self.storage(dtype).bitwidth
        return fitting if self.backend == "cuda" else min(fitting, MAX_ELEMENTS)

    def storage(self, dtype: ir.DataType) -> ir.DataType:
        """The type in which a buffer holds `dtype`."""
        offered = {ir.DataType.FLOAT16: self.float16, ir.DataType.INT64: self.int64}
        if self.backend == "cuda":
            return _WIDER_ON_CUDA.get(dtype, dtype)
        if offered.get(dtype):
            return dtype
        return ir.DataType.FLOAT if dtype.is_floating_point() else ir.DataType.INT32


@dataclass(frozen=True)
class Region:
    """Memory that a route needs besides the op's inputs and outputs.

    A `transient` region serves one call. A `persistent` one lasts as long as the model is loaded, and an
    `initialisation` one only while it loads. A `preparation` region is filled before the route's main kernel runs.
    """

    name: str
    dtype: ir.DataType
    count: Dim
    stage: Literal["preparation", "kernel"] = "kernel"
    lifetime: Literal["transient", "persistent", "initialisation"] = "transient"
    zeroed: bool = False  # it is persistent, and every call finds it and leaves it as zeros, so all calls share it

    def size(self, target: Target) -> Dim:
        return self.count * (target.storage(self.dtype).bitwidth // 8)


def aligned(size: Dim) -> Dim:
    return expr.ceil_div(size, ALIGNMENT) * ALIGNMENT


def recipe_bytes(regions: Sequence[Region], target: Target, limits: Mapping[str, int]) -> dict[str, int]:
    """The maximum bytes of each region under `limits`. Raises `OverflowError` for one that no kernel can index."""
    sizes = {region.name: expr.interval(aligned(region.size(target)), limits)[1] for region in regions}
    assert len(sizes) == len(regions), "regions would overlap"
    assert sum(region.zeroed for region in regions) < 2, "regions would overlap"
    for region in regions:
        count = expr.interval(region.count, limits)[1]
        if count > MAX_ELEMENTS and region.lifetime == "transient":  # the others hold weights
            raise OverflowError(f"region {region.name} would have {count} elements, more than a kernel can index")
    return sizes


@dataclass(frozen=True)
class Route(Generic[Geometry]):
    """One way to run an op. An op lists its routes best first.

    The rows of a call are the new tokens of each request, or the rows of a matmul.
    """

    name: str
    backend: str
    # Names the first static condition that fails, if any does.
    obstacle: Callable[[Geometry, Target], str | None] = lambda _geometry, _target: None
    max_rows: int | None = None  # the route cannot take more
    min_rows: int = 1  # the route is not worth taking for fewer
    needs_much_memory: bool = False  # compared with the routes after it
    # Names any other reason to prefer a later route.
    drawback: Callable[[Geometry, Target], str | None] = lambda _geometry, _target: None

    @property
    def when(self) -> str:
        """The calls that the route is for, as the metadata states it."""
        conditions = []
        if self.min_rows > 1:
            conditions.append(f"rows >= {self.min_rows}")
        if self.max_rows is not None:
            conditions.append(f"rows <= {self.max_rows}")
        return " and ".join(conditions) or "always"


def sort_routes(
    routes: Sequence[Route[Geometry]], geometry: Geometry, target: Target
) -> tuple[list[Route[Geometry]], dict[str, str]]:
    """The routes of the target's backend that can run `geometry`, best first, and why each of the others cannot."""
    unsupported = getattr(geometry, "unsupported", None)
    candidates = []
    reasons = {}
    for route in routes:
        if route.backend != target.backend:
            continue
        reason = f"no kernel takes {unsupported}" if unsupported else route.obstacle(geometry, target)
        if reason:
            reasons[route.name] = reason
        else:
            candidates.append(route)
    return candidates, reasons


def decide(
    routes: Sequence[Route[Geometry]], geometry: Geometry, target: Target, *, rows: int, pinned: str | None
) -> tuple[Route[Geometry] | None, dict[str, str]]:
    """The route for calls of up to `rows` rows, and why each other route is not taken.

    Among the routes that can run the call, a pinned one wins, then one that was measured to be fastest, and then the
    first that has nothing against it. The last is taken whatever speaks against it.
    """
    candidates, reasons = sort_routes(routes, geometry, target)
    possible = []
    for route in candidates:
        if route.max_rows and rows > route.max_rows:
            reasons[route.name] = f"needs rows <= {route.max_rows}"
        else:
            possible.append(route)
    if not possible:
        return None, reasons

    for route in possible:
        if route.name == pinned:
            return route, reasons | _losers(possible, route, f"{pinned} is pinned")

    tuned = target.tuned_routes.get(getattr(geometry, "key", ""))
    for route in possible:
        if route.name == tuned and _fits_memory(route, target):
            return route, reasons | _losers(possible, route, f"{tuned} was measured to be faster")

    for index, route in enumerate(possible[:-1]):
        objection = _objection(route, geometry, target, rows)
        if not objection:
            return route, reasons | _losers(possible[index:], route, f"{route.name} is faster")
        reasons[route.name] = objection
    return possible[-1], reasons


def _losers(routes: Sequence[Route[Geometry]], winner: Route[Geometry], reason: str) -> dict[str, str]:
    return {route.name: reason for route in routes if route is not winner}


def _fits_memory(route: Route[Geometry], target: Target) -> bool:
    return not (route.needs_much_memory and target.low_memory)


def _objection(route: Route[Geometry], geometry: Geometry, target: Target, rows: int) -> str | None:
    """Why a later route is better than this one, although this one could run the call."""
    if rows < route.min_rows:
        return f"pays only for rows >= {route.min_rows}"
    if not _fits_memory(route, target):
        return "does not fit the memory budget"
    return route.drawback(geometry, target)
