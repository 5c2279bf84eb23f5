"""The record of one run, from which `report()` is made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from runtime.backends.base import Device
from runtime.execution.profiling import Timing
from runtime.plan.ir.program import RouteChoice
from runtime.plan.plan import Plan


@dataclass
class RunStats:
    launches: int = 0
    host_nodes: list[dict[str, str]] = field(default_factory=list)
    choices: dict[str, RouteChoice] = field(default_factory=dict)  # by the name of the node
    timings: list[Timing] | None = None  # launches are timed only if this is a list

    def add_plan(self, plan: Plan) -> None:
        self.launches += len(plan.launches)
        self.choices |= plan.choices

    def add_timings(self, timings: Iterable[Timing]) -> None:
        assert self.timings is not None
        self.timings.extend(timings)

    def add_host_node(self, node: ir.Node, reason: str) -> None:
        """A node is listed once, however often it runs."""
        entry = {"node": node.name or "", "op": node.op_type, "reason": reason}
        if entry not in self.host_nodes:
            self.host_nodes.append(entry)

    def report(self, device: Device | None) -> dict[str, Any]:
        return {
            "backend": device.target.backend if device else "cpu",
            "device": device.name if device else "onnxruntime",
            "launches": self.launches,
            "host_nodes": list(self.host_nodes),
            "routes": {node: choice.route for node, choice in self.choices.items()},
            "ruled_out": {node: dict(choice.ruled_out) for node, choice in self.choices.items()},
            "recipes": {node: _recipe_report(choice) for node, choice in self.choices.items()},
        }


def _recipe_report(choice: RouteChoice) -> dict[str, dict[str, object]]:
    return {name: {"bytes": size, "lifetime": lifetime} for name, (size, lifetime) in choice.regions.items()}
