"""What `InferenceSession` and `Generator` both do with their arguments when they open a model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from runtime.backends.base import Device
from runtime.errors import BackendError, FeedError
from runtime.graph.facts import Unknown
from runtime.io.sizes import parse_size
from runtime.ops.contracts import CONTRACTS, checked_pins
from runtime.ops.metadata import complaints, pin_of
from runtime.ops.routing import Target, sort_routes
from runtime.plan.ir.graph import Graph


def pinned(graph: Graph, target: Target, routes: Mapping[str, str] | None) -> Target:
    """`target` with a user's pins. A pin, the model's own too, is refused if one of its nodes cannot take it."""
    target = replace(target, pins=checked_pins(routes, target.backend))
    for node in (node for node in graph.nodes if node.op_type in CONTRACTS):
        contract = CONTRACTS[node.op_type]
        if route := target.pins.get(node.op_type) or pin_of(node):
            with suppress(Unknown):
                ruled_out = sort_routes(contract.routes, contract.geometry_of(graph.analysis.op(node)), target)[1]
                if route in ruled_out:
                    raise BackendError(f"route {route} cannot serve node {node.name!r} here: {ruled_out[route]}")
    return target


def apply_options(
    graph: Graph, device: Device | None, routes: Mapping[str, str] | None, memory_budget: int | str | None
) -> int | None:
    """Pin the device's routes and warn of unusable metadata. Gives the budget in bytes."""
    budget = None if memory_budget is None else parse_size(memory_budget)
    if device is not None:
        device.target = pinned(graph, device.target, routes)
    elif budget or checked_pins(routes):
        raise FeedError(
            "routes and memory_budget need the cuda or the webgpu backend; on cpu, onnxruntime decides both"
        )
    for complaint in complaints(graph.analysis):
        warnings.warn(complaint, stacklevel=3)
    return budget
