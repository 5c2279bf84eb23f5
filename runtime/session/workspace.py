"""What a graph and the bodies inside it share: the device's memory, and the record of a run."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import onnx_ir as ir

from runtime.backends.base import Device
from runtime.errors import BackendError, TooLargeError
from runtime.execution.executable import Constants, Executable
from runtime.execution.memory import Pool
from runtime.execution.profiling import timed
from runtime.execution.run_stats import RunStats
from runtime.io.sizes import shown_size
from runtime.ops.routing import ALIGNMENT
from runtime.plan.footprint import Footprint, largest_recipe
from runtime.plan.ir.scalar import Buffer
from runtime.plan.plan import Plan

Values = dict[ir.Value, Any]


class Workspace:
    def __init__(self, device: Device, *, strict: bool, budget: int | None = None) -> None:
        self.device, self._strict, self._budget = device, strict, budget
        self.constants, self.pool = Constants(device), Pool(device, self._admit)
        self._executables: WeakSet[Executable] = WeakSet()
        self.stats = RunStats()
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
            if self.stats.timings is None:
                executable.runner.run(sizes)
            else:
                self.stats.timings += timed(executable, sizes)
        self.stats.launches += len(executable.plan.launches)
        self.stats.choices |= executable.plan.choices

    def leave_to_host(self, node: ir.Node, reason: str) -> None:
        """Record, once however often it runs, that the host computes `node`. Raises if that is forbidden."""
        if self._strict:
            raise BackendError(
                f"{node.op_type} node {node.name!r} cannot run on {self.device.target.backend}: {reason}; "
                "strict forbids the host"
            )
        entry = {"node": node.name or "", "op": node.op_type, "reason": reason}
        if entry not in self.stats.host_nodes:
            self.stats.host_nodes.append(entry)
