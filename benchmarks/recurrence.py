"""GatedDeltaNet alone: on CUDA against flash-linear-attention, and on WebGPU against onnxruntime's LinearAttention."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

import runtime
from benchmarks.row import Measurement
from runtime.accuracy import relative_error
from runtime.graph.facts import MICROSOFT
from runtime.ops.gdn.reference import recur
from runtime.stages import StagedRun

HEADS, SIZE, REPEATS = 32, 128, 15
# The backend, the batch, the tokens, and the calls in one timed run: enough that their data does not stay in the cache.
WORK = {
    "cuda-2k": ("cuda", 1, 2048, 4),
    "cuda-8k": ("cuda", 1, 8192, 2),
    "cuda-decode": ("cuda", 1, 1, 64),
    "cuda-decode-b64": ("cuda", 64, 1, 2),
    "webgpu-2k": ("webgpu", 1, 2048, 16),
    "webgpu-decode": ("webgpu", 1, 1, 200),
}

Arrays = dict[str, np.ndarray]


def _operands(seed: int, batch: int, tokens: int, key_heads: int, dtype: Any) -> Arrays:
    random = np.random.default_rng(seed)
    query, key = random.standard_normal((2, batch, tokens, key_heads, SIZE), np.float32)
    return {
        "query": (query / np.linalg.norm(query, axis=-1, keepdims=True)).astype(dtype),
        "key": (key / np.linalg.norm(key, axis=-1, keepdims=True)).astype(dtype),
        "value": random.standard_normal((batch, tokens, HEADS, SIZE), np.float32).astype(dtype),
        "decay": -random.exponential(0.05, (batch, tokens, HEADS)).astype(np.float32),
        "beta": random.uniform(0, 1, (batch, tokens, HEADS)).astype(np.float32),
        "state": random.standard_normal((batch, HEADS, SIZE, SIZE), np.float32),
    }


def _error(given: Arrays, output: np.ndarray) -> float:
    """Of the first request's first key head, against float64."""
    group = HEADS // given["key"].shape[2]
    own = {name: given[name][0, :, : 1 if name in ("query", "key") else group] for name in given if name != "state"}
    return relative_error(output[0, :, :group], recur(**own, state=given["state"][0, :group], scale=SIZE**-0.5)[0])


def _model(nodes: list[onnx.NodeProto], weights: Arrays, outputs: list[str], inputs: Arrays | None = None) -> bytes:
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


def _node(names: dict[str, str], outputs: list[str]) -> onnx.NodeProto:
    inputs = [names.get(role, "") for role in ("query", "key", "value", "", "decay", "beta", "state")]
    return helper.make_node("GatedDeltaNet", inputs, outputs, domain=MICROSOFT)


def _microseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS + 2):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return 1e6 * float(np.median(times[2:]))


def _queued(launch: Callable[[], object], wait: Callable[[], object], calls: int) -> float:
    """A call's share of ten launches that are queued together."""
    return _microseconds(lambda: ([launch() for _ in range(10)], wait())) / (10 * calls)


def _on_cuda(batch: int, tokens: int, calls: int) -> Measurement:
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    sets = [_operands(seed, batch, tokens, HEADS // 2, ml_dtypes.bfloat16) for seed in range(calls)]
    nodes = [_node({role: f"{role}{n}" for role in sets[0]}, [f"output{n}", f"present{n}"]) for n in range(calls)]
    weights = {f"{role}{n}": array for n, each in enumerate(sets) for role, array in each.items()}
    session = runtime.InferenceSession(
        _model(nodes, weights, [name for node in nodes for name in node.output]), "cuda", True
    )
    error = _error(sets[0], session.run(["output0"], {})[0])
    assert isinstance(session._engine, StagedRun)
    executable = session._engine._stages[-1][1].executable
    mailbox = executable.device.allocate_mailbox(4)
    ours = _queued(lambda: executable.runner.replay(mailbox), torch.cuda.synchronize, calls)

    def on_card(array: np.ndarray) -> Any:
        return (
            torch.from_numpy(array.astype(np.float32))
            .cuda()
            .to(torch.float32 if array.dtype == np.float32 else torch.bfloat16)
        )

    rule = chunk_gated_delta_rule if tokens > 1 else fused_recurrent_gated_delta_rule
    names = ("q", "k", "v", "g", "beta", "initial_state")
    arguments = [dict(zip(names, map(on_card, each.values()), strict=True)) for each in sets]
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        rule(**arguments[0], output_final_state=True)
        with torch.cuda.graph(graph):
            kept = [rule(**each, output_final_state=True) for each in arguments]
    peer = _queued(graph.replay, torch.cuda.synchronize, len(kept))
    return Measurement(ours, peer, error)


def _chain(
    node: Callable[[dict[str, str], list[str]], onnx.NodeProto], given: Arrays, length: int
) -> tuple[bytes, Arrays]:
    """Each call's output and state feed the next. Only a gate is fed, and a sliver of the result is read."""
    nodes, names = [], {role: role for role in given}
    for n in range(length):
        nodes.append(node(names, [f"output{n}", f"present{n}"]))
        names |= {"value": f"output{n}", "state": f"present{n}"}
    nodes.append(helper.make_node("Slice", [names["value"], "zero", "one", "one"], ["sliver"]))
    weights = {role: array for role, array in given.items() if role != "beta"} | {
        "zero": np.array([0]),
        "one": np.array([1]),
    }
    return _model(nodes, weights, ["sliver"], {"beta": given["beta"]}), {"beta": given["beta"]}


def _peer_session(model: bytes) -> Any:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    def adapters() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]

    if not adapters():
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(adapters()[:1], {})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(model, options)


def _on_webgpu(batch: int, tokens: int, calls: int) -> Measurement:
    """The difference in wall-clock time between a long chain and a short one, through each side's `run`."""
    given = _operands(0, batch, tokens, HEADS, np.float16)
    single = _model([_node({role: role for role in given}, ["output"])], {}, ["output"], given)
    error = _error(given, runtime.InferenceSession(single, "webgpu", True).run(None, given)[0])
    packed = {
        role: (a if role == "state" else a.reshape(batch, tokens, -1)).astype(np.float16) for role, a in given.items()
    }

    def linear_attention(names: dict[str, str], outputs: list[str]) -> onnx.NodeProto:
        inputs = [names[role] for role in ("query", "key", "value", "state", "decay", "beta")]
        return helper.make_node(
            "LinearAttention", inputs, outputs, domain=MICROSOFT, q_num_heads=HEADS, kv_num_heads=HEADS
        )

    def per_call(open_session: Callable[[bytes], Any], node: Any, arrays: Arrays) -> float:
        def timed(length: int) -> float:
            model, feeds = _chain(node, arrays, length)
            session = open_session(model)
            return _microseconds(lambda: session.run(None, feeds))

        return (timed(2 + calls) - timed(2)) / calls

    ours = per_call(lambda model: runtime.InferenceSession(model, "webgpu", True), _node, given)
    return Measurement(ours, per_call(_peer_session, linear_attention, packed), error)


def measure(work: str, _folder: Path) -> Measurement:
    backend, batch, tokens, calls = WORK[work]
    return (_on_cuda if backend == "cuda" else _on_webgpu)(batch, tokens, calls)
