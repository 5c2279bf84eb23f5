"""A stage: consecutive nodes of a graph that run as one plan, and how values enter and leave it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import ref

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Span
from runtime.errors import FeedError
from runtime.execution.executable import Executable
from runtime.execution.inbox import Inbox
from runtime.execution.memory import DeviceArray, check_range, on_host
from runtime.execution.resident_state import ResidentState
from runtime.graph import expr
from runtime.graph.compiled import compiled
from runtime.graph.facts import Fact
from runtime.plan.ir.program import RangeCheck
from runtime.plan.ir.scalar import Buffer
from runtime.session.feeds import INDEX_TYPES
from runtime.session.workspace import Values, Workspace


@dataclass(frozen=True)
class StageOutput:
    fact: Fact
    buffer: Buffer | None  # None if the output is empty or state, or if the host can compute it from `fact`


@dataclass(frozen=True, kw_only=True)
class Stage:
    executable: Executable
    end: int  # the index of the first node after the stage
    host_reason: str | None  # if set, why the node at `end` has no kernel; the host runs it after the stage
    inputs: dict[ir.Value, Buffer]
    outputs: dict[ir.Value, StageOutput]
    specialized_on: Values  # small inputs that the plan takes as constants
    state: ResidentState | None = None  # the inputs that it updates in place
    # What the other inputs of such a stage still hold from the last run, such as an encoder's keys and values.
    _kept_inputs: dict[Buffer, ref[DeviceArray]] = field(default_factory=dict, init=False)

    def serves(self, sizes: Mapping[str, int], values: Values) -> bool:
        """Whether the plan holds for these sizes of its symbols, and for these inputs."""
        plan = self.executable.plan
        if any(size > plan.limits[name] for name, size in sizes.items()) or not plan.dims.allows(sizes):
            return False
        return all(np.array_equal(on_host(values[value]), array) for value, array in self.specialized_on.items())

    @cached_property
    def _used_inputs(self) -> dict[Buffer, ir.Value]:
        return {buffer: value for value, buffer in self.inputs.items() if buffer in self.executable.spans}

    @cached_property
    def _inbox(self) -> Inbox:
        """For token ids, masks and positions, which are on the host since they are checked there."""
        spans = self.executable.spans
        inputs: dict[Hashable, tuple[Span, np.dtype]] = {}
        for buffer, value in self._used_inputs.items():
            if value.dtype in INDEX_TYPES and buffer.dtype == value.dtype:
                inputs[value] = (spans[buffer], buffer.dtype.numpy())
        return Inbox(self.executable.device, inputs)

    @cached_property
    def _other_inputs(self) -> dict[Buffer, ir.Value]:
        return {buffer: value for buffer, value in self._used_inputs.items() if value not in self._inbox.keys}

    @cached_property
    def _index_checks(self) -> list[tuple[RangeCheck, ir.Value]]:
        inputs = self._used_inputs
        checks = [check for check in self.executable.plan.checks if isinstance(check.indices, Buffer)]
        return [(check, inputs[check.indices]) for check in checks if check.indices in inputs]  # type: ignore[index]

    @cached_property
    def _output_shapes(self) -> Callable[[Mapping[str, int]], tuple[tuple[int, ...], ...]]:
        return compiled([output.fact.shape or () for output in self.outputs.values()])

    @cached_property
    def _may_check_late(self) -> bool:
        """Kernels clamp the indices that they read, so a wrong one spoils only results, unless there is state."""
        return self.state is None and not any(check.offsets for check, _ in self._index_checks)

    def start(
        self,
        workspace: Workspace,
        sizes: dict[str, int],
        values: Values,
        *,
        donated: Collection[ir.Value],
        is_awaited: bool,
    ) -> Callable[[], object]:
        """Check and write the inputs, and launch as early as that allows. Returns a wait until they have been read.

        If the run `is_awaited` anyway, that wait may last until its end.
        """
        self.executable.plan.check_lengths(sizes)
        if not self._may_check_late:
            self._check_indices(sizes, values)
        is_reading = self.write_inputs(workspace, values, remember=False, donated=donated)
        wait = workspace.device.fence() if is_reading and not is_awaited else _at_once
        workspace.launch(self.executable, sizes)
        if is_reading and is_awaited:
            wait = workspace.device.fence()
        if self._may_check_late:
            self._check_indices(sizes, values)
        return wait

    def check_inputs(self, sizes: Mapping[str, int], values: Values) -> None:
        self.executable.plan.check_lengths(sizes)
        self._check_indices(sizes, values)

    def write_inputs(
        self, workspace: Workspace, values: Values, *, remember: bool, donated: Collection[ir.Value] = ()
    ) -> bool:
        """Copy the inputs to the device. Returns whether a queued copy may still read one.

        `remember` is that of `Workspace.write_input`, and `donated` that of `ResidentState.receive`.
        """
        is_sent = not remember and self._inbox.send(values)
        is_reading = False
        for buffer, value in (self._other_inputs if is_sent else self._used_inputs).items():
            array = values[value]
            may_keep = self.state is not None and isinstance(array, DeviceArray) and not array.is_shared
            kept = self._kept_inputs.pop(buffer, None)
            if not (may_keep and kept and kept() is array):
                workspace.write_input(self.executable, buffer, array, name=value.name, remember=remember)
                is_reading = True
            if may_keep:
                self._kept_inputs[buffer] = ref(array)
        if self.state:
            is_reading |= self.state.receive(values, donated)
        return is_reading

    def _check_indices(self, sizes: Mapping[str, int], values: Values) -> None:
        """Refuse indices and offsets that are out of range, unless an earlier stage left them on the device."""
        for check, value in self._index_checks:
            if isinstance(values[value], DeviceArray):
                continue
            extent = expr.evaluate(check.extent, sizes)
            if check.offsets:
                _check_offsets(value, values[value].tolist(), num_tokens=extent - 1)
            rule = f"node {check.node!r} takes 0 to {extent - 1}"
            check_range(value.name, values[value], start=-extent, stop=extent, rule=rule)

    def read_outputs(
        self,
        workspace: Workspace,
        sizes: Mapping[str, int],
        *,
        pooled: Collection[ir.Value],
        copied: Collection[ir.Value],
    ) -> Values:
        """Outputs of the launch that was queued last.

        What a kernel computed comes as a `DeviceArray` if it is `pooled` or state, and as a NumPy array if `copied`.
        """
        shapes = dict(zip(self.outputs, self._output_shapes(sizes), strict=True))
        results: Values = self.state.views(shapes) if self.state else {}
        for value, output in self.outputs.items():
            if value in results or (value not in pooled and value not in copied):
                continue
            results[value] = self._read_output(workspace, output, shapes[value], sizes, pooled=value in pooled)
        return results

    def _read_output(
        self,
        workspace: Workspace,
        output: StageOutput,
        shape: tuple[int, ...],
        sizes: Mapping[str, int],
        *,
        pooled: bool,
    ) -> Any:
        fact = output.fact
        assert fact.dtype is not None
        dtype = fact.dtype.numpy()
        if fact.constant is not None:
            return np.array(fact.constant, dtype).reshape(shape)
        if output.buffer is None or (pooled and 0 in shape):
            items = [] if fact.contents is None else [expr.evaluate(item, sizes) for item in fact.contents.flat]
            return np.array(items, dtype).reshape(shape)
        span = self.executable.spans[output.buffer]
        if pooled:
            return workspace.copy_of(span, shape, fact.dtype)
        return workspace.device.read(span, output.buffer.dtype.numpy(), shape).astype(dtype, copy=False)


def _at_once() -> None:
    """A wait for nothing."""


def _check_offsets(value: ir.Value, offsets: list[int], *, num_tokens: int) -> None:
    if offsets[0] != 0 or offsets[-1] != num_tokens or offsets != sorted(offsets):
        raise FeedError(f"the offsets in {value.name!r} must rise from 0 to the {num_tokens} tokens, not {offsets[:9]}")
