"""What a graph and the bodies inside it share: the device's memory, and the record of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from runtime.backends.base import Device
from runtime.backends.executable import Constants, Executable
from runtime.backends.memory import Pool
from runtime.errors import BackendError
from runtime.plan.scalar import Buffer

Values = dict[ir.Value, Any]


@dataclass
class Tally:
    launches: int = 0
    host_nodes: list[dict[str, str]] = field(default_factory=list)
    routes: dict[str, str] = field(default_factory=dict)


class Workspace:
    def __init__(self, device: Device, *, strict: bool) -> None:
        self.device, self._strict = device, strict
        self.constants, self.pool = Constants(device), Pool(device)
        self.tally = Tally()
        self.held: dict[Buffer, Any] = {}  # the array in each input buffer of a running loop's plans
        self.joiners: dict[tuple[ir.DataType, int, int], tuple[Executable, Buffer, Buffer]] = {}

    @property
    def size(self) -> int:
        return self.constants.size + self.pool.size + sum(executable.size for executable, _, _ in self.joiners.values())

    def launch(self, executable: Executable, sizes: dict[str, int]) -> None:
        if executable.plan.launches:
            executable.set_lengths(sizes)
            executable.runner.run(sizes)
        self.tally.launches += len(executable.plan.launches)
        self.tally.routes |= executable.plan.routes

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
