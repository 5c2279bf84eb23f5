"""`InferenceSession`, after onnxruntime's."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import onnx_ir as ir

from runtime.backends.devices import open_device
from runtime.execution.interrupts import keeps_interrupts
from runtime.graph import fixed_defaults
from runtime.graph.defaults import feedable_weights, with_weights_as_inputs
from runtime.graph.loading import ModelSource, load
from runtime.plan.ir.graph import Graph
from runtime.session.executor import Executor, open_executor
from runtime.session.feeds import NodeArg, without_fixed_defaults
from runtime.session.options import resolve_options


class InferenceSession:
    """Runs an ONNX model, optimized or not. Any thread may call it; on a GPU, calls take turns.

    Args:
        model: A file, a folder that holds one, or the file's bytes.
        backend: `cuda`, `webgpu`, `webgpu:ADAPTER`, `cpu`, or `auto` for the best that is present.
        strict: Raise where a GPU backend would compute a node on the host.
        adapter_limits: Lowers a WebGPU adapter's `bindings`, `binding_bytes`, `buffer_bytes`, `float16`, `int64` or
            `subgroups`.
        routes: Routes to pin, such as `{"gqa": "generic"}`. They override the model's own pins.
        memory_budget: The most device memory to allocate, in bytes or like `"8GiB"`.
    """

    @keeps_interrupts
    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        strict: bool = False,
        *,
        adapter_limits: Mapping[str, int] | None = None,
        routes: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
    ) -> None:
        device = open_device(backend, adapter_limits)

        def open_model(loaded: ir.Model) -> Executor:
            graph = Graph.to_run(loaded, on_device=device is not None)
            options = resolve_options(graph, device, strict=strict, routes=routes, memory_budget=memory_budget)
            return open_executor(graph, device, options)

        self._open_model = open_model
        self._model = load(model, may_be_empty=True)
        self._unfed_weights = [value.name or "" for value in feedable_weights(self._model)]
        inputs = {*self._unfed_weights, *(value.name for value in self._model.graph.inputs)}
        self._fixed = {name: each for name, each in fixed_defaults.read(self._model).items() if name not in inputs}
        self._weights_lock = threading.Lock()
        # A new executor shares its device with the one that it replaces, which may still be running.
        self._device_lock = threading.Lock() if device else nullcontext()
        self.executor = open_model(self._model)  # for the project's own tools; not a stable interface

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return [NodeArg.of(value) for value in self._model.graph.inputs if value.const_value is None]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        values = (*self._model.graph.inputs, *feedable_weights(self._model))
        return [NodeArg.of(value) for value in values if value.const_value is not None]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self.executor.onnx_graph.outputs]

    @keeps_interrupts
    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them. On CUDA, if a feed is a DLPack array on the card, they are cupy arrays."""
        if self._fixed and isinstance(input_feed, Mapping):
            input_feed = without_fixed_defaults(self._fixed, input_feed)
        with self._device_lock:
            if self._unfed_weights and isinstance(input_feed, Mapping):
                self._accept_weights(input_feed)
            return self.executor.run(output_names, input_feed)

    def report(self) -> dict[str, Any]:
        """How the last run went. `host_nodes` lists what a GPU backend left to the host, each with the reason."""
        return self.executor.report()

    def _accept_weights(self, input_feed: Mapping[str, Any]) -> None:
        """A weight is planned as a constant until it is first fed. From then on it is an input with a default."""
        with self._weights_lock:
            fed = [name for name in self._unfed_weights if name in input_feed]
            if fed:
                model = with_weights_as_inputs(self._model, fed)
                unfed = [name for name in self._unfed_weights if name not in input_feed]
                self.executor = self._open_model(model)
                self._model = model
                self._unfed_weights = unfed
