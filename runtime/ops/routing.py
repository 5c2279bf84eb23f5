"""Routes and recipes: pure functions of integers and a device description, shared by the compiler and the planner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim

ROUTE_KEY, RECIPE_KEY = "fusewright.route", "fusewright.recipe"
METADATA_VERSION = 1
ALIGNMENT = 256
DECODE = "sequence == 1"

Geometry = TypeVar("Geometry")


@dataclass(frozen=True)
class Target:
    """What planning needs to know about a device. The defaults describe no particular limit."""

    backend: str
    architecture: int = 90  # CUDA compute capability, times ten
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10  # the most that one workgroup can have
    float16: bool = True  # whether buffers can hold it
    binding_bytes: int = 1 << 62
    bindings: int = 64
    loop_turns: int = 1 << 62  # of all loops of one invocation together
    subgroups: bool = True  # whether neighbouring invocations can swap values

    def pieces(self, size: int) -> int:
        """The bindings that a buffer of `size` bytes takes."""
        return max(-(-size // self.binding_bytes), 1)

    def storage(self, dtype: ir.DataType) -> ir.DataType:
        """The type in which a buffer holds `dtype`."""
        if self.backend == "cuda" or (dtype == ir.DataType.FLOAT16 and self.float16):
            return dtype
        return ir.DataType.FLOAT if dtype.is_floating_point() else ir.DataType.INT32


@dataclass(frozen=True)
class Region:
    """Scratch memory of one call. A `persistent` region starts as zeros and is left as zeros."""

    name: str
    dtype: ir.DataType
    count: Dim
    persistent: bool = False

    def size(self, target: Target) -> Dim:
        return self.count * (target.storage(self.dtype).bitwidth // 8)


def aligned(size: Dim) -> Dim:
    return expr.ceil_div(size, ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Route(Generic[Geometry]):
    """One way to run an op. `obstacle` names the first static condition that fails, if any does."""

    name: str
    backend: str
    when: str = "always"
    obstacle: Callable[[Geometry, Target], str | None] = lambda _geometry, _target: None


def sort_routes(
    routes: Sequence[Route[Geometry]], geometry: Geometry, target: Target
) -> tuple[list[Route[Geometry]], dict[str, str]]:
    """A backend's candidates, best first, and the others with the reason."""
    unsupported = getattr(geometry, "unsupported", None)
    own = [route for route in routes if route.backend == target.backend]
    reasons = {r.name: f"no kernel takes {unsupported}" if unsupported else r.obstacle(geometry, target) for r in own}
    return [r for r in own if not reasons[r.name]], {name: reason for name, reason in reasons.items() if reason}
