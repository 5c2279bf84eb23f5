"""A stage: consecutive nodes of a graph that run as one plan, and how values enter and leave it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.execution.executable import Executable
from runtime.execution.memory import DeviceArray, check_range, on_host
from runtime.graph import expr
from runtime.graph.facts import Fact
from runtime.plan.ir.scalar import Buffer
from runtime.session.workspace import Values, Workspace


@dataclass(frozen=True)
class StageOutput:
    fact: Fact
    buffer: Buffer | None  # None if the output is empty, or if the host can compute it from `fact`


@dataclass(frozen=True, kw_only=True)
class Stage:
    executable: Executable
    end: int  # the index of the first node after the stage
    host_reason: str | None  # if set, why the node at `end` has no kernel; the host runs it after the stage
    inputs: dict[ir.Value, Buffer]
    outputs: dict[ir.Value, StageOutput]
    specialized_on: Values  # small inputs that the plan takes as constants

    def serves(self, sizes: Mapping[str, int], values: Values) -> bool:
        """Whether the plan holds for these sizes of its symbols, and for these inputs."""
        plan = self.executable.plan
        if any(size > plan.limits[name] for name, size in sizes.items()) or not plan.dims.allows(sizes):
            return False
        return all(np.array_equal(on_host(values[value]), array) for value, array in self.specialized_on.items())

    def write_inputs(self, workspace: Workspace, sizes: Mapping[str, int], values: Values, *, remember: bool) -> None:
        """Check the inputs and copy them to the device. `remember` is that of `Workspace.write_input`."""
        self.executable.plan.check_lengths(sizes)
        used_inputs = {buffer: value for value, buffer in self.inputs.items() if buffer in self.executable.spans}
        self._check_indices(used_inputs, sizes, values)
        for buffer, value in used_inputs.items():
            workspace.write_input(self.executable, buffer, values[value], name=value.name, remember=remember)

    def _check_indices(self, inputs: Mapping[Buffer, ir.Value], sizes: Mapping[str, int], values: Values) -> None:
        """Refuse indices and offsets that are out of range, unless an earlier stage left them on the device."""
        for check in self.executable.plan.checks:
            value = inputs.get(check.indices) if isinstance(check.indices, Buffer) else None
            if value is None or isinstance(values[value], DeviceArray):
                continue
            extent = expr.evaluate(check.extent, sizes)
            if check.offsets:
                _check_offsets(value, values[value].tolist(), num_tokens=extent - 1)
            rule = f"node {check.node!r} takes 0 to {extent - 1}"
            check_range(value.name, values[value], start=-extent, stop=extent, rule=rule)

    def read_output(
        self, workspace: Workspace, value: ir.Value, sizes: Mapping[str, int], *, pooled: bool, to_host: bool
    ) -> Any:
        """One output of the launch that was queued last.

        What a kernel computed comes as a `DeviceArray` with `pooled`, and else as a NumPy array or, without
        `to_host`, a cupy array.
        """
        fact = self.outputs[value].fact
        buffer = self.outputs[value].buffer
        assert fact.shape is not None and fact.dtype is not None
        shape = tuple(int(expr.evaluate(dim, sizes)) for dim in fact.shape)
        dtype = fact.dtype.numpy()
        if fact.constant is not None:
            return np.array(fact.constant, dtype).reshape(shape)
        if buffer is None or (pooled and 0 in shape):
            items = [] if fact.contents is None else [expr.evaluate(item, sizes) for item in fact.contents.flat]
            return np.array(items, dtype).reshape(shape)
        span = self.executable.spans[buffer]
        if pooled:
            return workspace.copy_of(span, shape, fact.dtype)
        array = workspace.device.read(span, buffer.dtype.numpy(), shape, to_host=to_host)
        return array.astype(dtype, copy=False)


def _check_offsets(value: ir.Value, offsets: list[int], *, num_tokens: int) -> None:
    if offsets[0] != 0 or offsets[-1] != num_tokens or offsets != sorted(offsets):
        raise FeedError(f"the offsets in {value.name!r} must rise from 0 to the {num_tokens} tokens, not {offsets[:9]}")
