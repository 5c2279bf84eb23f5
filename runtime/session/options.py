"""What `InferenceSession` and `Generator` both do with their arguments when they open a model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from runtime.backends.base import Device
from runtime.errors import BackendError, FeedError
from runtime.graph.facts import Unknown
from runtime.io.sizes import parse_size
from runtime.ops.contracts import CONTRACTS, checked_pins
from runtime.ops.metadata import complaints, pin_of
from runtime.ops.routing import Target, sort_routes
from runtime.plan.ir.graph import Graph


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    target: Target | None  # what to plan for: the device's target with the user's pins, or None on `cpu`
    strict: bool  # whether a node that would run on the host is an error
    budget: int | None  # in bytes


def pinned(graph: Graph, target: Target, routes: Mapping[str, str] | None) -> Target:
    """`target` with a user's pins. A pin, the model's own too, is refused if one of its nodes cannot take it."""
    target = replace(target, pins=checked_pins(routes, target.backend))
    for node in graph.nodes:
        if node.op_type not in CONTRACTS:
            continue
        route = target.pins.get(node.op_type) or pin_of(node)
        if not route:
            continue
        contract = CONTRACTS[node.op_type]
        with suppress(Unknown):
            geometry = contract.geometry_of(graph.analysis.op(node))
            _, ruled_out = sort_routes(contract.routes, geometry, target)
            if route in ruled_out:
                raise BackendError(f"route {route} cannot serve node {node.name!r} here: {ruled_out[route]}")
    return target


def resolve_options(
    graph: Graph,
    device: Device | None,
    *,
    strict: bool,
    routes: Mapping[str, str] | None,
    memory_budget: int | str | None,
) -> RunOptions:
    """Check a user's arguments, and warn of unusable metadata.

    Call it straight from the public constructor, so that a warning points at the user's line.
    """
    budget = None if memory_budget is None else parse_size(memory_budget)
    target = None
    if device is not None:
        target = pinned(graph, device.target, routes)
    elif budget or checked_pins(routes):
        raise FeedError(
            "routes and memory_budget need the cuda or the webgpu backend; on cpu, onnxruntime decides both"
        )
    for complaint in complaints(graph.analysis):
        warnings.warn(complaint, stacklevel=3)
    return RunOptions(target=target, strict=strict, budget=budget)
