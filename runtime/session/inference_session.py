"""`InferenceSession`, after onnxruntime's."""

from __future__ import annotations

import os
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property, wraps
from itertools import takewhile
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device
from runtime.backends.devices import open_device
from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.interrupts import keeps_interrupts
from runtime.graph import fixed_defaults
from runtime.graph.defaults import feedable_weights, with_weights_as_inputs
from runtime.graph.interface import KEY
from runtime.graph.loading import ModelSource, load, model_path, with_initializers
from runtime.plan.ir.graph import Graph
from runtime.session import session_options
from runtime.session.description import ModelMetadata, NodeArg
from runtime.session.executor import Executor, open_executor
from runtime.session.feeds import listed, without_fixed_defaults
from runtime.session.foreign_binding import Echo
from runtime.session.io_binding import IOBinding
from runtime.session.optimizing import optimized_copy
from runtime.session.options import resolve_options
from runtime.session.ort_value import OrtValue, as_ort_value
from runtime.session.providers import BACKENDS, ProviderOptions, Providers, parse_providers, provider_options_of
from runtime.session.session_options import RunOptions, SessionOptions

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])
_ONNXRUNTIME_POSITIONS = ("sess_options", "providers", "provider_options")
_ONNXRUNTIME_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_PLAIN_TYPES = frozenset({np.ndarray})
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _takes_onnxruntime_calls(constructor: _Constructor) -> _Constructor:
    """Name the arguments of a call in onnxruntime's order, which has options or None where ours has a backend."""

    @wraps(constructor)
    def call(self: object, *args: Any, **kwargs: Any) -> None:
        if not args and "path_or_bytes" in kwargs:
            args = (kwargs.pop("path_or_bytes"),)
        if 1 < len(args) <= 1 + len(_ONNXRUNTIME_POSITIONS) and not isinstance(args[1], str):
            constructor(self, args[0], **dict(zip(_ONNXRUNTIME_POSITIONS, args[1:], strict=False)), **kwargs)
        else:
            constructor(self, *args, **kwargs)

    return cast(_Constructor, call)


class InferenceSession:
    """Runs an ONNX model, optimized or not. Any thread may call it; on a GPU, calls take turns.

    It may also be called as onnxruntime's: `InferenceSession(model, sess_options, providers, provider_options)`.

    Args:
        model: A file, a folder that holds one, or the file's bytes.
        backend: `cuda`, `webgpu`, `webgpu:ADAPTER`, `cpu`, or `auto` for the best that is present.
        strict: Raise where a GPU backend would compute a node on the host.
        sess_options: A `SessionOptions`. What cannot apply is ignored, with one warning.
        providers: In place of `backend`, onnxruntime's names for backends. The first that is present is taken.
        provider_options: A dict for each provider, such as `{"device_id": 1}` for CUDA.
        optimize: Whether to fuse a model that was never optimized. The result is kept in the cache folder.
            By default, only if `sess_options` asks for it.
        adapter_limits: Lowers a WebGPU adapter's `bindings`, `binding_bytes`, `buffer_bytes`, `shared_bytes`,
            `float16`, `int64` or `subgroups`.
        routes: Routes to pin, such as `{"gqa": "generic"}`. They override the model's own pins.
        memory_budget: The most device memory to allocate, in bytes or like `"8GiB"`.
    """

    @_takes_onnxruntime_calls
    @keeps_interrupts
    def __init__(
        self,
        model: ModelSource,
        backend: str | SessionOptions | None = "auto",
        strict: bool | Providers | None = False,
        provider_options: ProviderOptions | None = None,
        *,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        optimize: bool | None = None,
        adapter_limits: Mapping[str, int] | None = None,
        routes: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
        **unused: Any,
    ) -> None:
        if unknown := [name for name in unused if name not in _ONNXRUNTIME_KEYWORDS]:
            raise TypeError(f"InferenceSession got an unexpected keyword argument {unknown[0]!r}")
        if providers and backend != "auto":
            raise FeedError("give a backend or providers, not both")
        options = SessionOptions() if sess_options is None else sess_options
        session_options.check_kind(options, SessionOptions, "sess_options")
        self._sess_options = options
        self._threads = session_options.threads_of(options)
        self._strict = bool(strict) or session_options.forbids_host(options)
        self._adapter_limits = adapter_limits
        self._routes = routes
        self._memory_budget = memory_budget
        ignored = [name for name, value in unused.items() if value and name != "enable_fallback"]
        device = self._open_device(str(backend), providers, provider_options, ignored)
        ignored += session_options.ignored_options(options, SessionOptions, on_cpu=device is None)

        path = model_path(model)
        self._model_path = None if path is None else str(path)  # as in onnxruntime, where optimum reads it
        if initializers := getattr(options, "initializers", None):
            model = with_initializers(model, {name: np.asarray(value) for name, value in initializers.items()})
        self._model = load(model, may_be_empty=True)
        self._metadata = ModelMetadata.of(self._model)
        self._outputs = list(map(NodeArg.of, self._model.graph.outputs))
        should_optimize = session_options.asks_for_fusion(options) if optimize is None else optimize
        if should_optimize and KEY not in self._model.metadata_props:
            try:
                self._model = optimized_copy(model, self._model)
            except (ModelError, OSError) as error:
                ignored.append(f"the request to optimize the model ({error})")

        self._unfed_weights = [value.name or "" for value in feedable_weights(self._model)]
        inputs = {*self._unfed_weights, *(value.name for value in self._model.graph.inputs)}
        self._fixed = {name: each for name, each in fixed_defaults.read(self._model).items() if name not in inputs}
        self._accepted = inputs | self._fixed.keys()
        self._weights_lock = threading.Lock()
        self._ignored_run_options: set[str] = set()
        self._background = ThreadPoolExecutor(1, "fusewright-session")  # its thread starts at the first `run_async`
        # These two are for the project's own tools; they are not a stable interface.
        self.device = device
        self.executor = self._open_model(self._model, device)
        _warn_of(ignored)

    def _open_device(
        self, backend: str, providers: Providers | None, options: ProviderOptions | None, ignored: list[str]
    ) -> Device | None:
        """Adds what cannot apply to `ignored`. As in onnxruntime, the CPU comes after the last provider."""
        preferred = parse_providers(providers, options)
        if not preferred:
            return open_device(backend, self._adapter_limits)
        for provider in preferred:
            if provider.name not in BACKENDS:
                ignored.append(f"{provider.name} (there is no such backend)")
                continue
            try:
                device = open_device(BACKENDS[provider.name], self._adapter_limits, provider.cuda_index)
            except BackendError as error:
                ignored.append(f"{provider.name} ({error})")
                continue
            ignored += provider.ignored_options
            return device
        if self._strict:
            raise BackendError(f"no provider is usable, and strict forbids the CPU: {'; '.join(ignored)}")
        return None

    def _open_model(self, model: ir.Model, device: Device | None) -> Executor:
        graph = Graph.to_run(model, on_device=device is not None)
        options = resolve_options(
            graph, device, strict=self._strict, routes=self._routes, memory_budget=self._memory_budget
        )
        return open_executor(graph, device, options, self._threads)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return [NodeArg.of(value) for value in self._model.graph.inputs if value.const_value is None]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        values = (*self._model.graph.inputs, *feedable_weights(self._model))
        return [NodeArg.of(value) for value in values if value.const_value is not None]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def accepts(self, name: str) -> bool:
        """Whether a feed may have this name."""
        return name in self._accepted

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The backend in use, and then the CPU, which takes the nodes that have no kernel."""
        return list(provider_options_of(self.device))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return provider_options_of(self.device)

    @keeps_interrupts
    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Move to another backend. No run may be in progress."""
        ignored: list[str] = []
        device = self._open_device("auto", providers, provider_options, ignored)
        self.executor = self._open_model(self._model, device)
        self.device = device
        _warn_of(ignored)

    def disable_fallback(self) -> None:
        """Nothing to do: a run that fails is never tried again on another backend."""

    def enable_fallback(self) -> None:
        _warn_of(["enable_fallback"])

    def end_profiling(self) -> str:
        """No file is written. `python -m runtime run --profile` times the kernels."""
        return ""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them. On CUDA, if a feed is a DLPack array on the card, they are cupy arrays."""
        self._check(run_options)
        return self._run(output_names, self._unwrapped(input_feed))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread runs such calls in order, and then `callback(outputs, user_data, error)`.

        `error` is empty unless the run failed. The arrays must stay as they are until the callback.
        """
        feeds = dict(input_feed)
        if missing := [each.name for each in self.get_inputs() if each.name not in feeds]:
            raise FeedError(f"these inputs are not fed: {listed(missing)}")

        def work() -> None:
            try:
                outputs = self.run(output_names, feeds, run_options)
            except Exception as error:
                callback([], user_data, str(error) or type(error).__name__)
            else:
                callback(outputs, user_data, "")

        # Should the callback raise, `result` has the error logged.
        self._background.submit(work).add_done_callback(Future.result)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`. The outputs are on the host."""
        feeds = {name: as_ort_value(value) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feeds, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """It may return while the device still works on outputs that only their `OrtValue`s lead to. Those wait."""
        self._check(run_options)
        if isinstance(iobinding, IOBinding) and iobinding.session is self:
            iobinding.run_by(self._run)
        elif self._echo.serves(iobinding):
            self._echo.run(iobinding, self._run)
        else:
            raise FeedError("a binding serves only the session whose io_binding() made it")

    @cached_property
    def _echo(self) -> Echo:
        return Echo([*self._model.graph.inputs, *feedable_weights(self._model)], self._model.graph.outputs)

    @property
    def _sess(self) -> Any:
        """What `onnxruntime.IOBinding(session)` asks for."""
        return self._echo.native

    def report(self) -> dict[str, Any]:
        """How the last run went. `host_nodes` lists what a GPU backend left to the host, each with the reason."""
        return self.executor.report()

    def _check(self, run_options: RunOptions | None) -> None:
        if run_options is None:
            return
        session_options.check_kind(run_options, RunOptions, "run_options")
        if run_options.terminate:
            raise FeedError("the run did not start, since terminate is set in its run_options")
        ignored = session_options.ignored_options(run_options, RunOptions, on_cpu=False)
        _warn_of([each for each in ignored if each not in self._ignored_run_options])
        self._ignored_run_options.update(ignored)

    def _unwrapped(self, input_feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """The feeds, with its contents in place of each `OrtValue`."""
        if type(input_feed) is dict and _PLAIN_TYPES.issuperset(map(type, input_feed.values())):
            return input_feed
        if not isinstance(input_feed, Mapping):
            return input_feed
        values = {name: feed for name, feed in input_feed.items() if isinstance(feed, OrtValue)}
        if not values:
            return input_feed
        if self.device and any(value.is_exposed for value in values.values()):
            self.device.synchronize()
        return {**input_feed, **{name: value.as_feed(self.device) for name, value in values.items()}}

    @keeps_interrupts
    def _run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        on_device: Collection[str] | None = None,
        donated: Collection[str] = (),
    ) -> list[Any]:
        # A new executor shares its device with the one that it replaces, which may still be running.
        with self.device.lock if self.device else nullcontext():
            if self._fixed and isinstance(input_feed, Mapping):
                input_feed = without_fixed_defaults(self._fixed, input_feed, self.device)
            if self._unfed_weights and isinstance(input_feed, Mapping):
                self._accept_weights(input_feed)
            return self.executor.run(output_names, input_feed, on_device=on_device, donated=donated)

    def _accept_weights(self, input_feed: Mapping[str, Any]) -> None:
        """A weight is planned as a constant until it is first fed. From then on it is an input with a default."""
        with self._weights_lock:
            fed = [name for name in self._unfed_weights if name in input_feed]
            if fed:
                model = with_weights_as_inputs(self._model, fed)
                unfed = [name for name in self._unfed_weights if name not in input_feed]
                self.executor = self._open_model(model, self.device)
                self._model = model
                self._unfed_weights = unfed


def _warn_of(ignored: Sequence[str]) -> None:
    """Once, at the user's line."""
    if not ignored:
        return
    files = [frame.filename for frame in reversed(traceback.extract_stack())]
    own_frames = len(list(takewhile(lambda file: file.startswith(_PACKAGE), files)))
    warnings.warn(f"Fusewright ignores what cannot apply here: {'; '.join(ignored)}", stacklevel=own_frames + 1)
