"""The planner's result: launches, and the place of each buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from runtime.errors import FeedError
from runtime.graph import expr
from runtime.graph.dims import GuardedDims
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.program import RangeCheck, RouteChoice
from runtime.plan.ir.scalar import Buffer

LENGTHS = "lengths"  # the key of the buffer that holds the symbols' values


@dataclass(frozen=True)
class Plan:
    """Serves every run whose symbols are within `limits` and pass `dims.allows`."""

    launches: list[Launch | Gemm]
    limits: Mapping[str, int]
    dims: GuardedDims
    sizes: dict[Buffer, int]
    offsets: dict[Buffer, int]
    arena_bytes: int
    checks: list[RangeCheck]
    choices: dict[str, RouteChoice]
    outputs: tuple[Buffer, ...]  # which may be read after a run

    @cached_property
    def zeroed_bytes(self) -> int:
        return max((size for buffer, size in self.sizes.items() if buffer.kind == "zeroed"), default=0)

    @cached_property
    def uses_library(self) -> bool:
        return any(isinstance(launch, Gemm) for launch in self.launches)

    @cached_property
    def length_checks(self) -> list[tuple[expr.Dim, expr.Dim, str]]:
        """For each index that follows from the lengths alone: its greatest value, its axis's extent, and its node."""
        return [(each.indices, each.extent, each.node) for each in self.checks if not isinstance(each.indices, Buffer)]

    def in_runs(self) -> list[Plan]:
        """Itself, cut after each kernel that changes the lengths. The parts share its memory."""
        ends = [
            end
            for end, each in enumerate(self.launches, 1)
            if isinstance(each, Launch) and each.kernel.options.changes_lengths
        ]
        bounds = sorted({0, *ends, len(self.launches)})
        return [replace(self, launches=self.launches[start:end]) for start, end in pairwise(bounds)]

    def check_lengths(self, sizes: Mapping[str, int]) -> None:
        """Raises `FeedError` if such an index is out of range."""
        for max_index, extent, node in self.length_checks:
            index = expr.evaluate(max_index, sizes)
            count = expr.evaluate(extent, sizes)
            if index >= count:
                raise FeedError(f"node {node!r} would read index {index} of {count}; an input is too short or too long")
