"""The device memory that plans need, known before any of it is allocated."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass

from runtime.ops.matmul import LIBRARY_BYTES
from runtime.plan.ir.scalar import Buffer
from runtime.plan.plan import Plan


@dataclass(frozen=True)
class Footprint:
    """In bytes. `workspace` is what the routes' recipes need, and `activations` all other tensors of a step."""

    weights: int
    state: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return self.weights + self.state + self.activations + self.workspace

    def as_dict(self) -> dict[str, int]:
        return asdict(self) | {"total": self.total}


def keyed(plans: Iterable[Plan], kind: str) -> dict[Hashable, tuple[Buffer, int]]:
    """The constant or the external buffers of some plans, which share them by key, with their sizes."""
    return {b.key: (b, size) for plan in plans for b, size in plan.sizes.items() if b.kind == kind}


def largest_recipe(plans: Iterable[Plan], lifetime: str) -> int:
    """The most bytes that any one node's regions of this lifetime take."""
    totals = [
        sum(region.size for region in choice.regions.values() if region.lifetime == lifetime)
        for plan in plans
        for choice in plan.choices.values()
    ]
    return max(totals, default=0)


def shared_arena_footprint(plans: Sequence[Plan], *, state: int = 0, other: int = 0) -> Footprint:
    """The memory of plans that share one arena. `state` and `other` are the bytes of their external buffers."""
    arena = max(plan.arena_bytes for plan in plans)
    transient = min(largest_recipe(plans, "transient"), arena)
    lasting = max(plan.zeroed_bytes for plan in plans)
    if any(plan.uses_library for plan in plans):
        lasting += LIBRARY_BYTES
    # Weights are loaded first, so what that takes for a moment counts only as far as it exceeds all the rest.
    loading = max(largest_recipe(plans, "initialisation") - state - other - arena - lasting, 0)
    weights = sum(size for _, size in keyed(plans, "constant").values())
    return Footprint(weights, state, activations=arena - transient + other, workspace=transient + lasting + loading)
