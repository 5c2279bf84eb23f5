"""What a graph and the bodies inside it share: the device's memory, and the record of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import onnx_ir as ir

from runtime.backends.base import Device
from runtime.backends.executable import Constants, Executable
from runtime.backends.memory import Pool
from runtime.errors import BackendError, TooLargeError
from runtime.ops.routing import ALIGNMENT
from runtime.plan.footprint import Footprint, largest_recipe
from runtime.plan.planner import Plan
from runtime.plan.scalar import Buffer
from runtime.plan.tensor import Choice
from runtime.profiling import Timing, timed
from runtime.sizes import shown_size

Values = dict[ir.Value, Any]


@dataclass
class Tally:
    launches: int = 0
    host_nodes: list[dict[str, str]] = field(default_factory=list)
    choices: dict[str, Choice] = field(default_factory=dict)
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


class Workspace:
    def __init__(self, device: Device, *, strict: bool, budget: int | None = None) -> None:
        self.device, self._strict, self._budget = device, strict, budget
        self.constants, self.pool = Constants(device), Pool(device, self._admit)
        self._executables: WeakSet[Executable] = WeakSet()
        self.tally = Tally()
        self.held: dict[Buffer, Any] = {}  # the array in each input buffer of a running loop's plans
        self.joiners: dict[tuple[ir.DataType, int, int], tuple[Executable, Buffer, Buffer]] = {}

    @property
    def size(self) -> int:
        return self.constants.size + self.pool.size + sum(executable.size for executable in self._executables)

    def footprint(self) -> Footprint:
        weights, plans = self.constants.size - self.constants.library_bytes, [e.plan for e in self._executables]
        recipes = sum(min(largest_recipe([plan], "transient"), plan.arena_bytes) + plan.zeroed_bytes for plan in plans)
        workspace = recipes + self.constants.library_bytes
        return Footprint(weights, 0, self.size - weights - workspace, workspace)

    def _admit(self, size: int) -> None:
        if self._budget is not None and (total := self.size + size) > self._budget:
            raise TooLargeError(
                f"these inputs need at least {total} bytes ({shown_size(total)}) on the device, and the memory "
                f"budget is {shown_size(self._budget)}; raise it to that, or feed fewer tokens at once"
            )

    def load(self, plan: Plan) -> Executable:
        """Raises `TooLargeError`, before it allocates anything, if the plan does not fit in the budget."""
        own = plan.arena_bytes + plan.zeroed_bytes + 4 * len(plan.limits) + ALIGNMENT
        weights = self.constants.growth(plan)
        self._admit(weights + max(own, largest_recipe([plan], "initialisation") if weights else 0))
        self._executables.add(executable := Executable(plan, self.constants))
        return executable

    def launch(self, executable: Executable, sizes: dict[str, int]) -> None:
        if executable.plan.launches:
            executable.set_lengths(sizes)
            if self.tally.timings is None:
                executable.runner.run(sizes)
            else:
                self.tally.timings += timed(executable, sizes)
        self.tally.launches += len(executable.plan.launches)
        self.tally.choices |= executable.plan.choices

    def leave_to_host(self, node: ir.Node, reason: str) -> None:
        """Record, once however often it runs, that the host computes `node`. Raises if that is forbidden."""
        if self._strict:
            raise BackendError(
                f"{node.op_type} node {node.name!r} cannot run on {self.device.target.backend}: {reason}; "
                "strict forbids the host"
            )
        entry = {"node": node.name or "", "op": node.op_type, "reason": reason}
        if entry not in self.tally.host_nodes:
            self.tally.host_nodes.append(entry)
