"""Routes and recipes: pure functions of integers and a device description, shared by the compiler and the planner."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim

ROUTE_KEY, RECIPE_KEY = "fusewright.route", "fusewright.recipe"
METADATA_VERSION = 1
ALIGNMENT = 256
MAX_ELEMENTS = 2**31 - 1  # that a kernel can index

Geometry = TypeVar("Geometry")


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
    bindings: int = 64
    loop_iterations: int = 1 << 62  # of all loops of one invocation together
    subgroups: bool = True  # whether neighbouring invocations can swap values
    pins: Mapping[str, str] = field(default_factory=dict)  # routes by op type, which override those of the model
    tuned_routes: Mapping[str, str] = field(default_factory=dict)  # measured routes, by a geometry's `key`
    low_memory: bool = False  # whether to pass over the routes that buy speed with memory

    def pieces(self, size: int) -> int:
        """The bindings that a buffer of `size` bytes takes."""
        return max(-(-size // self.binding_bytes), 1)

    def storage(self, dtype: ir.DataType) -> ir.DataType:
        """The type in which a buffer holds `dtype`."""
        offered = {ir.DataType.FLOAT16: self.float16, ir.DataType.INT64: self.int64}
        if self.backend == "cuda" or offered.get(dtype):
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
    """The most bytes of each region under `limits`. Raises `OverflowError` for one that no kernel can index."""
    sizes = {region.name: expr.interval(aligned(region.size(target)), limits)[1] for region in regions}
    assert len(sizes) == len(regions) and sum(region.zeroed for region in regions) < 2, "regions would overlap"
    for region in regions:
        if (count := expr.interval(region.count, limits)[1]) > MAX_ELEMENTS:
            raise OverflowError(f"region {region.name} would have {count} elements, more than a kernel can index")
    return sizes


@dataclass(frozen=True)
class Route(Generic[Geometry]):
    """One way to run an op. `obstacle` names the first static condition that fails, if any does.

    A call has rows: new tokens for each request, or those of a product. A route cannot take more than `max_rows`, and
    is not worth taking for fewer than `min_rows`. A `needs_much_memory` one needs much more memory than those after it.
    `drawback` names any other reason to prefer a later route.
    """

    name: str
    backend: str
    obstacle: Callable[[Geometry, Target], str | None] = lambda _geometry, _target: None
    max_rows: int | None = None
    min_rows: int = 1
    needs_much_memory: bool = False
    drawback: Callable[[Geometry, Target], str | None] = lambda _geometry, _target: None

    @property
    def when(self) -> str:
        bounds = [f"rows >= {self.min_rows}"] * (self.min_rows > 1)
        return " and ".join(bounds + [f"rows <= {self.max_rows}"] * (self.max_rows is not None)) or "always"


def sort_routes(
    routes: Sequence[Route[Geometry]], geometry: Geometry, target: Target
) -> tuple[list[Route[Geometry]], dict[str, str]]:
    """A backend's candidates, best first, and the others with the reason."""
    unsupported = getattr(geometry, "unsupported", None)
    own = [route for route in routes if route.backend == target.backend]
    reasons = {r.name: f"no kernel takes {unsupported}" if unsupported else r.obstacle(geometry, target) for r in own}
    return [r for r in own if not reasons[r.name]], {name: reason for name, reason in reasons.items() if reason}


def decide(
    routes: Sequence[Route[Geometry]], geometry: Geometry, target: Target, *, rows: int, pinned: str | None
) -> tuple[Route[Geometry] | None, dict[str, str]]:
    """The route for calls of up to `rows` rows, and why each other route is not taken."""
    candidates, reasons = sort_routes(routes, geometry, target)
    reasons |= {r.name: f"needs rows <= {r.max_rows}" for r in candidates if r.max_rows and rows > r.max_rows}
    possible = [route for route in candidates if route.name not in reasons]
    if chosen := next((route for route in possible if route.name == pinned), None):
        return chosen, reasons | {r.name: f"{pinned} is pinned" for r in possible if r is not chosen}
    winner = target.tuned_routes.get(getattr(geometry, "key", ""))
    if chosen := next(
        (r for r in possible if r.name == winner and not (r.needs_much_memory and target.low_memory)), None
    ):
        return chosen, reasons | {r.name: f"{winner} was measured to be faster" for r in possible if r is not chosen}
    for route in possible:
        if chosen:
            reasons[route.name] = f"{chosen.name} is faster"
        elif route is not possible[-1] and rows < route.min_rows:
            reasons[route.name] = f"pays only for rows >= {route.min_rows}"
        elif route is not possible[-1] and route.needs_much_memory and target.low_memory:
            reasons[route.name] = "does not fit the memory budget"
        elif route is not possible[-1] and (drawback := route.drawback(geometry, target)):
            reasons[route.name] = drawback
        else:
            chosen = route
    return chosen, reasons
