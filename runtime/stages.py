"""Run a graph on a device as a series of stages.

Nearly always there is one. A stage ends early at a node that has no kernel, which then runs on the host, or at one
whose shapes depend on data, which the next stage is planned for.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device
from runtime.backends.executable import Constants, Executable
from runtime.errors import BackendError, FeedError
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, tidy
from runtime.graph.host import HostError, HostRegion
from runtime.graph.walk import operands
from runtime.plan.codegen import STORABLE
from runtime.plan.graph import Graph
from runtime.plan.planner import Planner
from runtime.plan.scalar import Buffer, Unsupported
from runtime.plan.tensor import from_buffer

_KEPT_STAGES = 12
_PINNED_ELEMENTS = 64

Values = dict[ir.Value, Any]


@dataclass
class Tally:
    launches: int = 0
    host_nodes: list[dict[str, str]] = field(default_factory=list)
    routes: dict[str, str] = field(default_factory=dict)


@dataclass
class _Stage:
    """Runs the nodes up to `end`. If `refusal` is set, the one node at `end` then runs on the host."""

    executable: Executable
    end: int
    refusal: str | None
    inputs: dict[ir.Value, Buffer]
    outputs: dict[ir.Value, tuple[Fact, Buffer | None]]
    pinned: Values


def _bucket(size: int) -> int:
    """A limit a little above `size`, so that a growing input is seldom planned again."""
    step = 1 << max(size.bit_length() - (1 if size <= 128 else 2), 0)
    return -(-size // step) * step


class StagedRun:
    def __init__(self, graph: Graph, device: Device, *, strict: bool) -> None:
        self._graph, self._device, self._strict = graph, device, strict
        self._constants = Constants(device)
        self._stages: list[tuple[Hashable, _Stage]] = []
        self._host: dict[ir.Node, HostRegion] = {}
        self._last_use = {value: index for index, node in enumerate(graph.nodes) for value in operands(node)}
        self._last_use |= dict.fromkeys(graph.model.graph.outputs, len(graph.nodes))

    @property
    def device_bytes(self) -> int:
        return self._constants.size + sum(stage.executable.size for _, stage in self._stages)

    def run(self, feeds: Values, wanted: list[ir.Value], tally: Tally) -> list[Any]:
        values, start = dict(feeds), 0
        keep_on_device = any(hasattr(feed, "__cuda_array_interface__") for feed in feeds.values())
        while start < len(self._graph.nodes):
            values = {value: array for value, array in values.items() if self._last_use.get(value, -1) >= start}
            stage, sizes = self._stage(start, values)
            self._execute(stage, sizes, values, wanted, keep_on_device)
            tally.launches += len(stage.executable.plan.launches)
            tally.routes |= stage.executable.plan.routes
            start = stage.end
            if stage.refusal is not None:
                self._run_on_host(self._graph.nodes[start], stage.refusal, values, tally)
                start += 1
        return [values[value] if value in values else np.array(self._graph.array(value)) for value in wanted]

    def _describe(self, values: Values) -> tuple[dict[ir.Value, Fact], dict[str, int]]:
        """Facts in which each dimension that can vary is a symbol, unless it is 0 or 1."""
        symbols: dict[tuple[Dim | None, int], Dim] = {}
        sizes: dict[str, int] = {}

        def generalised(known: Dim | None, size: int) -> Dim:
            if isinstance(known, int) or size < 2:
                return size
            if (known, size) not in symbols:
                sizes[name := f"n{len(sizes)}"] = size
                symbols[known, size] = expr.symbol(name, 2)
            return symbols[known, size]

        facts = {}
        for value, array in values.items():
            known = self._graph.analysis.facts[value]
            if not hasattr(array, "shape") or array.dtype.kind in "OU":
                facts[value] = Fact(None, None)
                continue
            dims = known.shape if known.shape is not None and len(known.shape) == array.ndim else (None,) * array.ndim
            dtype, contents = ir.DataType.from_numpy(array.dtype), known.contents
            if contents is not None and contents.dtype == object:
                items = list(map(generalised, contents.flat, array.reshape(-1).tolist()))
                contents = tidy(np.array(items, object).reshape(array.shape), dtype)
            facts[value] = Fact(dtype, tuple(map(generalised, dims, array.shape)), contents)
        return facts, sizes

    def _stage(self, start: int, values: Values) -> tuple[_Stage, dict[str, int]]:
        facts, sizes = self._describe(values)
        key = (start, tuple((value, fact.dtype, fact.shape, repr(fact.contents)) for value, fact in facts.items()))
        for index, (known, stage) in enumerate(self._stages):
            plan = stage.executable.plan
            if (
                known == key
                and all(size <= plan.limits[name] for name, size in sizes.items())
                and plan.dims.allows(sizes)
            ):
                same = (np.array_equal(_on_host(values[value]), array) for value, array in stage.pinned.items())
                if all(same):
                    self._stages.append(self._stages.pop(index))
                    return stage, sizes
        del self._stages[: -_KEPT_STAGES - 2 * len(self._host)]
        try:
            stage = self._plan(start, values, facts, {name: _bucket(size) for name, size in sizes.items()}, sizes)
        except BackendError:  # the room to grow may be what does not fit
            self._stages.clear()
            stage = self._plan(start, values, facts, sizes, sizes)
        self._stages.append((key, stage))
        return stage, sizes

    def _plan(
        self, start: int, values: Values, facts: dict[ir.Value, Fact], limits: dict[str, int], sizes: dict[str, int]
    ) -> _Stage:
        nodes, end, refusal = self._graph.nodes, len(self._graph.nodes), None
        pinned: Values = {}
        small = {v: _on_host(values[v]) for v in operands(nodes[start]) if v in values and _is_pinnable(values[v])}
        while True:
            planner = Planner(self._graph, self._device.target, limits, sizes)
            inputs = dict(self._bind(planner, facts | {v: Fact(facts[v].dtype, a.shape, a) for v, a in pinned.items()}))
            reached = start
            try:
                for node in nodes[start:end]:
                    planner.lower(node)
                    reached += 1
                outputs = dict(self._outputs(planner, start, end))
                plan = planner.finish(inputs.values(), [buffer for _, buffer in outputs.values() if buffer])
                return _Stage(Executable(plan, self._constants), end, refusal, inputs, outputs, pinned)
            except Unsupported as reason:
                # Where the failure shows only after lowering, halve the stage until its node stands first.
                end = reached if reached < end else (start + end) // 2
                if end == start and small and not pinned:
                    pinned, end = small, len(nodes)
                elif end == start:
                    pinned, refusal = {}, str(reason)

    def _bind(self, planner: Planner, facts: Mapping[ir.Value, Fact]) -> Iterator[tuple[ir.Value, Buffer]]:
        planner.facts.update(facts)
        for value, fact in facts.items():
            if fact.dtype is not None and fact.dtype in STORABLE and fact.shape is not None and fact.contents is None:
                buffer = planner.program.scratch(fact.dtype, expr.product(fact.shape))
                planner.bind(value, from_buffer(buffer, fact.shape, fact.dtype))
                yield value, buffer

    def _outputs(self, planner: Planner, start: int, end: int) -> Iterator[tuple[ir.Value, tuple[Fact, Buffer | None]]]:
        for value in (value for node in self._graph.nodes[start:end] for value in node.outputs):
            if self._last_use.get(value, -1) >= end:
                fact = planner.facts[value]
                known = fact.contents is not None or 0 in (fact.shape or ())
                yield value, (fact, None if known else planner.program.dense(planner.tensor(value)))

    def _execute(
        self, stage: _Stage, sizes: dict[str, int], values: Values, wanted: list[ir.Value], on_device: bool
    ) -> None:
        executable, device = stage.executable, self._device
        executable.check_lengths(sizes)
        fed = {buffer: value for value, buffer in stage.inputs.items() if buffer in executable.spans}
        for check in executable.plan.checks:
            if isinstance(check.indices, Buffer) and check.indices in fed:
                value, extent = fed[check.indices], expr.evaluate(check.extent, sizes)
                _check_range(value, values[value], -extent, extent, f"node {check.node!r} takes 0 to {extent - 1}")
        for buffer, value in fed.items():
            array = values[value]
            if array.dtype == np.int64 and buffer.dtype == ir.DataType.INT32:
                _check_range(
                    value, array, -(2**31), 2**31, "WebGPU's integers have 32 bits; use the cuda or cpu backend"
                )
            device.write(
                executable.spans[buffer],
                np.ascontiguousarray(array, buffer.dtype.numpy()) if isinstance(array, np.ndarray) else array,
            )
        executable.set_lengths(sizes)
        executable.runner.run(sizes)
        for value, (fact, source) in stage.outputs.items():
            assert fact.shape is not None and fact.dtype is not None
            last = stage.end == len(self._graph.nodes)
            if last and value not in wanted:
                continue
            shape, dtype = tuple(int(expr.evaluate(dim, sizes)) for dim in fact.shape), fact.dtype.numpy()
            if source is not None:
                array = device.read(executable.spans[source], source.dtype.numpy(), shape, to_host=not on_device)
                values[value] = array.astype(dtype, copy=False)
            else:
                items = [] if fact.contents is None else [expr.evaluate(item, sizes) for item in fact.contents.flat]
                values[value] = np.array(items, dtype).reshape(shape)

    def _run_on_host(self, node: ir.Node, reason: str, values: Values, tally: Tally) -> None:
        backend, outputs = self._device.target.backend, [value for value in node.outputs if value.name]
        if self._strict:
            raise BackendError(
                f"{node.op_type} node {node.name!r} cannot run on {backend}: {reason}; strict forbids the host"
            )
        feeds = {value: _on_host(values[value]) for value in operands(node) if value in values}
        try:
            if node not in self._host:
                types = {
                    v: ir.DataType.from_numpy(a.dtype) if isinstance(a, np.ndarray) else None for v, a in feeds.items()
                }
                self._host[node] = HostRegion(self._graph.model, types, outputs)
            values.update(zip(outputs, self._host[node].run(feeds), strict=True))
        except HostError as error:
            raise FeedError(f"{node.op_type} node {node.name!r} fails on the host: {error}") from error
        tally.host_nodes.append({"node": node.name or "", "op": node.op_type, "reason": reason})


def _is_pinnable(array: Any) -> bool:
    return hasattr(array, "size") and array.size <= _PINNED_ELEMENTS and array.ndim < 2 and array.dtype.kind in "if"


def _on_host(array: Any) -> Any:
    return array.get() if hasattr(array, "__cuda_array_interface__") else array.copy() if _is_pinnable(array) else array


def _check_range(value: ir.Value, array: Any, low: int, end: int, rule: str) -> None:
    for number in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= number < end:
            raise FeedError(f"{value.name!r} holds {number}, which is out of range: {rule}")
