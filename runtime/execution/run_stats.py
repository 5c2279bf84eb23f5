"""The record of one run, from which `report()` is made."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from runtime.backends.base import Device
from runtime.execution.profiling import Timing
from runtime.plan.ir.program import RouteChoice


@dataclass
class RunStats:
    launches: int = 0
    host_nodes: list[dict[str, str]] = field(default_factory=list)
    choices: dict[str, RouteChoice] = field(default_factory=dict)
    timings: list[Timing] | None = None  # collected only if it is a list

    def report(self, device: Device | None) -> dict[str, Any]:
        return {
            "backend": device.target.backend if device else "cpu",
            "device": device.name if device else "onnxruntime",
            "launches": self.launches,
            "host_nodes": list(self.host_nodes),
            "routes": {node: choice.route for node, choice in self.choices.items()},
            "ruled_out": {node: dict(choice.ruled_out) for node, choice in self.choices.items()},
            "recipes": {
                node: {name: {"bytes": size, "lifetime": lifetime} for name, (size, lifetime) in choice.regions.items()}
                for node, choice in self.choices.items()
            },
        }
