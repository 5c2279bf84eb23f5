"""What a graph and the bodies inside it share: the target, the device's memory, and the record of a run."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import onnx_ir as ir

from runtime.backends.base import Device, Span
from runtime.errors import BackendError, TooLargeError
from runtime.execution.constants import Constants
from runtime.execution.executable import Executable
from runtime.execution.memory import DeviceArray, Pool, store
from runtime.execution.profiling import timed
from runtime.execution.resident_state import ResidentState
from runtime.execution.run_stats import RunStats
from runtime.io.sizes import shown_size
from runtime.ops.routing import ALIGNMENT, Target
from runtime.plan.footprint import Footprint, largest_recipe
from runtime.plan.ir.scalar import Buffer
from runtime.plan.plan import Plan

# What each value of a graph holds: a NumPy array, a `DeviceArray`, or a list of them for a sequence.
Values = dict[ir.Value, Any]


class Workspace:
    def __init__(self, device: Device, target: Target, *, strict: bool, budget: int | None = None) -> None:
        self.device = device
        self._target = target
        self._strict = strict
        self._budget = budget
        self._constants = Constants(device)
        self.pool = Pool(device, self._check_budget)
        self._executables: WeakSet[Executable] = WeakSet()
        self._stats = RunStats()
        self._written_inputs: dict[Buffer, Any] = {}  # the array in each input buffer of a running loop's plans

    @property
    def target(self) -> Target:
        """What plans are made for, and what decides how an array is stored."""
        return self._target

    def enable_int64(self) -> None:
        """Store int64 in 64 bits from now on. Call it between runs, and drop the plans that were made before."""
        self._target = replace(self._target, int64=True)

    @property
    def size(self) -> int:
        """The bytes that are allocated on the device."""
        return self._constants.size + self.pool.size + sum(executable.size for executable in self._executables)

    def footprint(self) -> Footprint:
        weights = self._constants.size - self._constants.library_bytes
        workspace = self._constants.library_bytes
        state = 0
        for executable in self._executables:
            plan = executable.plan
            workspace += min(largest_recipe([plan], "transient"), plan.arena_bytes) + plan.zeroed_bytes
            state += sum(size for buffer, size in plan.sizes.items() if isinstance(buffer.key, ir.Value))
        activations = self.size - weights - workspace - state
        return Footprint(weights=weights, state=state, activations=activations, workspace=workspace)

    def _check_budget(self, extra_bytes: int) -> None:
        if self._budget is None:
            return
        total = self.size + extra_bytes
        if total > self._budget:
            raise TooLargeError(
                f"these inputs need at least {total} bytes ({shown_size(total)}) on the device, and the memory "
                f"budget is {shown_size(self._budget)}; raise it to that, or feed fewer tokens at once"
            )

    def load(self, plan: Plan, state: ResidentState | None = None) -> Executable:
        """Raises `TooLargeError`, before it allocates anything, if the plan does not fit in the budget."""
        plan_bytes = plan.arena_bytes + plan.zeroed_bytes + 4 * len(plan.limits) + ALIGNMENT
        weight_bytes = self._constants.bytes_to_load(plan)
        upload_bytes = largest_recipe([plan], "initialisation") if weight_bytes else 0
        self._check_budget(weight_bytes + max(plan_bytes, upload_bytes))
        executable = Executable(plan, self._constants, state.spans if state else None)
        self._executables.add(executable)
        return executable

    def empty(self, shape: tuple[int, ...], dtype: ir.DataType) -> DeviceArray:
        return self.pool.empty(shape, dtype.numpy(), stored=self._target.storage(dtype).numpy())

    def copy_of(self, source: Span, shape: tuple[int, ...], dtype: ir.DataType) -> DeviceArray:
        """Copy a result out of a plan's arena, which the plan's next launch overwrites."""
        array = self.empty(shape, dtype)
        self.device.copy(array.span, source, array.nbytes)
        return array

    def begin_run(self, stats: RunStats) -> None:
        """One of the main graph, which is recorded in `stats`."""
        self._stats = stats
        self.forget_inputs()  # an interrupt may have kept the last run from doing so
        self.pool.settle()

    def end_run(self) -> None:
        """Pooled memory that it left unused is freed."""
        self.forget_inputs()
        self.pool.trim()

    def write_input(
        self, executable: Executable, buffer: Buffer, array: Any, *, name: str | None, remember: bool
    ) -> None:
        """Fill an input buffer. With `remember`, the same array is not copied to it again until `forget_inputs`."""
        if self._written_inputs.get(buffer) is array:
            return
        store(self.device, executable.spans[buffer], array, stored=buffer.dtype.numpy(), name=name)
        if remember:
            self._written_inputs[buffer] = array

    def forget_inputs(self) -> None:
        self._written_inputs.clear()

    def launch(self, executable: Executable, sizes: dict[str, int]) -> None:
        if executable.plan.launches:
            if self._stats.timings is None:
                executable.launch(sizes)
            else:
                executable.set_lengths(sizes)
                self._stats.add_timings(timed(executable, sizes, partial(executable.set_lengths, sizes)))
        self._stats.add_plan(executable.plan)

    def leave_to_host(self, node: ir.Node, reason: str) -> None:
        """Record that the host computes `node`. Raises if `strict` forbids that."""
        if self._strict:
            raise BackendError(
                f"{node.op_type} node {node.name!r} cannot run on {self._target.backend}: {reason}; "
                "strict forbids the host"
            )
        self._stats.add_host_node(node, reason)
