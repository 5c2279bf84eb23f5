"""Merge neighboring maps, the elementwise kernels, into one launch."""

from __future__ import annotations

from typing import TypeGuard

from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, map_kernel
from runtime.plan.ir.program import Step

_MAX_MERGED_BUFFERS = {"cuda": 40, "webgpu": 8}


def is_map(step: Step) -> TypeGuard[Kernel]:
    return isinstance(step, Kernel) and step.is_map


def merge_maps(steps: list[Step], target: Target) -> list[Step]:
    done: list[Step] = []
    for step in steps:
        merged = _merged(done[-1], step, target) if done else None
        if merged is None:
            done.append(step)
        else:
            done[-1] = merged
    return done


def _merged(first: Step, second: Step, target: Target) -> Kernel | None:
    """One map for two of the same size, if the second reads the first's results only at its own element."""
    if not is_map(first) or not is_map(second):
        return None
    count = first.sizes["COUNT"]
    if count != second.sizes["COUNT"]:
        return None
    first_buffers = first.reads() | first.writes()
    if first_buffers & second.writes():
        return None
    all_buffers = first_buffers | second.reads() | second.writes()
    if len(all_buffers) >= min(target.bindings, _MAX_MERGED_BUFFERS[target.backend]):
        return None

    # The second takes each value that the first stores, rounded as memory would round it, instead of loading it.
    first_stores = first.functions["element"].stores
    stored = {}
    for store in first_stores:
        if store.condition is None:
            stored[store.buffer, store.offset] = scalar.cast(store.value, store.buffer.dtype)
    forward = scalar.Substitution({}, lambda buffer, offset: stored.get((buffer, offset)))
    second_stores = tuple(store.rebuilt(forward) for store in second.functions["element"].stores)
    still_loaded = scalar.buffers_of(*(value for store in second_stores for value in store.scalars()))
    if still_loaded & first.writes():
        return None
    return map_kernel(f"{first.label}, {second.label}", count, lambda _: first_stores + second_stores)
