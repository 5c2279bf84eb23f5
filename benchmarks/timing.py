"""Timing one op: replayed on CUDA, or as the difference between a long chain of it and a short one."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import runtime
from runtime.graph.facts import MICROSOFT
from runtime.session.executor import DeviceExecutor

REPEATS = 15
_WARM_UP_SECONDS = 0.1  # in which the clocks settle
_LOAD_SIZE = 4096  # of a product that keeps an H100 busy for some milliseconds

Arrays = dict[str, np.ndarray]


def model_of(nodes: list[onnx.NodeProto], weights: Arrays, outputs: list[str], inputs: Arrays | None = None) -> bytes:
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for n, a in (inputs or {}).items()
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(
        nodes, "benchmark", declared, list(map(helper.make_empty_tensor_value_info, outputs)), tensors
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def in_turns(*runs: Callable[[], object], repeats: int = REPEATS) -> list[float]:
    """The median microseconds of each run. They alternate, so that all see the same clocks."""
    times, warm = list[np.ndarray](), 0.0
    while len(times) < repeats:
        marks = [time.perf_counter()]
        for run in runs:
            run()
            marks.append(time.perf_counter())
        warm = warm or marks[-1] + _WARM_UP_SECONDS
        if marks[0] > warm:
            times.append(np.diff(marks))
    return [1e6 * float(median) for median in np.median(times, axis=0)]


def _queued(launch: Callable[[], object], wait: Callable[[], object], calls: int) -> float:
    """A call's share of ten launches that are queued together."""
    return in_turns(lambda: ([launch() for _ in range(10)], wait()))[0] / (10 * calls)


def peer_session(model: bytes, **settings: str) -> Any:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    def adapters() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]

    if not adapters():
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(adapters()[:1], settings)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(model, options)


def replayed(session: runtime.InferenceSession, calls: int) -> float:
    """A call's share of a CUDA session's last plan, replayed as a graph."""
    import torch

    assert isinstance(session.executor, DeviceExecutor)
    executable = session.executor.executables[-1]
    readback = executable.device.allocate_readback(4)
    return _queued(lambda: executable.runner.replay(readback), torch.cuda.synchronize, calls)


def peer_replayed(calls: list[Callable[[], object]]) -> float:
    """The same for PyTorch."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        calls[0]()
        with torch.cuda.graph(graph):
            kept = [call() for call in calls]
    return _queued(graph.replay, torch.cuda.synchronize, len(kept))


@cache
def _heavy_load() -> Callable[[], object]:
    square = np.full((_LOAD_SIZE, _LOAD_SIZE), 1 / _LOAD_SIZE, np.float16)
    feeds = {"unit": np.ones(1, np.float16)}
    nodes = [
        helper.make_node("Mul", ["square", "unit"], ["x"]),
        helper.make_node("MatMul", ["x", "square"], ["product"]),
        helper.make_node("Gather", ["product", "first"], ["row"]),
    ]
    return partial(
        on_webgpu(model_of(nodes, {"square": square, "first": np.array(0)}, ["row"], feeds)).run, None, feeds
    )


def chained(open_session: Callable[[Any], Any], chain: Callable[[int], tuple[Any, Arrays]], calls: int) -> float:
    """The difference in wall-clock time between a long chain and a short one, through a session's `run`.

    A card lowers its clocks under a light load, so a heavy one comes before each pair.
    """
    runs = [partial(open_session(model).run, None, feeds) for model, feeds in map(chain, (2, 2 + calls))]
    _, short, long = in_turns(_heavy_load(), *runs, repeats=3 * REPEATS)
    return (long - short) / calls


def on_webgpu(model: bytes) -> runtime.InferenceSession:
    return runtime.InferenceSession(model, "webgpu", strict=True)


def on_card(array: np.ndarray) -> Any:
    """As a PyTorch tensor, which cannot be made from NumPy's bfloat16."""
    import torch

    return torch.from_numpy(array.astype(np.float32)).cuda().to(getattr(torch, array.dtype.name))
