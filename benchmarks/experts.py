"""The router and the experts of one layer: on CUDA against PyTorch's grouped matmul, on WebGPU against the limit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

import runtime
from benchmarks.row import BYTES_PER_US, Measurement
from benchmarks.timing import Arrays, chained, model_of, on_card, peer_replayed, replayed
from runtime.graph.facts import MICROSOFT
from runtime.ops.accuracy import relative_error
from runtime.ops.moe import Geometry, reference

_QWEN = Geometry(
    dtype=ir.DataType.BFLOAT16,
    experts=128,
    top_k=8,
    hidden_size=2048,
    width=768,
    activation="swiglu",
    gating="interleaved",
    normalizes=True,
)
_GPT_OSS = replace(_QWEN, experts=32, top_k=4, hidden_size=2880, width=2880, alpha=1.702, beta=1.0, limit=7.0)
_POOL_SIZE = 4_000_037  # random numbers, which the weights repeat. A prime, so that no two rows are alike
_CHECKED_TOKENS = 3
_MIN_CANDIDATES = 64


@dataclass(frozen=True)
class Work:
    backend: str
    geometry: Geometry
    tokens: int
    calls: int  # in a timed run. Each has a router of its own, so that none finds its experts in the cache
    biases: bool = False


WORK = {
    "cuda-1": Work("cuda", _QWEN, 1, 32),
    "cuda-32": Work("cuda", _QWEN, 32, 4),
    "cuda-2k": Work("cuda", _QWEN, 2048, 2),
    "cuda-oss-2k": Work("cuda", _GPT_OSS, 2048, 2, biases=True),
    "webgpu-1": Work("webgpu", replace(_QWEN, dtype=ir.DataType.FLOAT16), 1, 64),
}


class Layer:
    """Seeded weights and tokens."""

    def __init__(self, work: Work) -> None:
        geometry = work.geometry
        experts, hidden, width = geometry.experts, geometry.hidden_size, geometry.width
        random = np.random.default_rng(0)
        dtype = geometry.dtype.numpy()

        def seeded(depth: int, *shape: int) -> np.ndarray:
            pool = random.standard_normal(min(int(np.prod(shape)), _POOL_SIZE), np.float32)
            return np.resize((pool * depth**-0.5).astype(dtype), shape)

        self.work = work
        self.weights = {"fc1": seeded(hidden, experts, 2 * width, hidden), "fc2": seeded(width, experts, hidden, width)}
        if work.biases:
            self.weights |= {"fc1_bias": seeded(100, experts, 2 * width), "fc2_bias": seeded(100, experts, hidden)}
        self.routers = [seeded(hidden, hidden, experts) for _ in range(work.calls + 2)]
        # Rounding can swap two experts whose scores are close, so the tokens that are checked have none such.
        candidates = random.standard_normal((max(work.tokens, _MIN_CANDIDATES), hidden)).astype(dtype)
        ranked = -np.sort(-self._scores(candidates))
        margins = ranked[:, geometry.top_k - 1] - ranked[:, geometry.top_k]
        self.x = candidates[np.argsort(-margins)[: work.tokens]]

    def _scores(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x.astype(np.float64) @ self.routers[0].astype(np.float64))

    def model(self, calls: int) -> ir.Model:
        """Call n gives `y{n}`. That is added to `x` to make the next call's input."""
        geometry = self.work.geometry
        attributes: dict[str, Any] = {
            "k": geometry.top_k,
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "normalize_routing_weights": 1,
            "activation_alpha": geometry.alpha,
            "activation_beta": geometry.beta,
            "swiglu_limit": geometry.limit,
        }
        names = [name if name in self.weights else "" for name in ("fc1", "fc1_bias", "fc2", "fc2_bias")]
        nodes = list[onnx.NodeProto]()
        x = "x"
        for n in range(calls):
            nodes.append(helper.make_node("MatMul", [x, f"router{n}"], [f"scores{n}"]))
            nodes.append(helper.make_node("MoE", [x, f"scores{n}", *names], [f"y{n}"], domain=MICROSOFT, **attributes))
            x = f"x{n}"
            nodes.append(helper.make_node("Add", ["x", f"y{n}"], [x]))
        routers = {f"router{n}": self.routers[n] for n in range(calls)}
        model = ir.from_proto(onnx.load_from_string(model_of(nodes, routers, ["y0", x], {"x": self.x, **self.weights})))
        while len(model.graph.inputs) > 1:  # the weights, which are too large to go through a protobuf quickly
            value = model.graph.inputs.pop()
            value.const_value = ir.Tensor(self.weights[value.name or ""], name=value.name)
            model.graph.register_initializer(value)
        return model

    def open(self, model: ir.Model) -> runtime.InferenceSession:
        return runtime.InferenceSession(model, self.work.backend, strict=True)

    def exact(self) -> np.ndarray:
        """The first tokens of the first call, in float64."""
        x = self.x[:_CHECKED_TOKENS]
        picks = reference.route(self.work.geometry, self._scores(x))
        layers = {
            name: reference.Layer(self.weights[name], self.weights.get(f"{name}_bias")) for name in ("fc1", "fc2")
        }
        return reference.mix(self.work.geometry, x, picks, **layers)

    def error(self, session: runtime.InferenceSession) -> float:
        return relative_error(session.run(None, {"x": self.x})[0][:_CHECKED_TOKENS], self.exact())

    def least_work(self) -> tuple[int, int]:
        """A call's bytes and operations."""
        geometry = self.work.geometry
        used = len(np.unique(reference.route(geometry, self._scores(self.x)).experts))
        expert = 3 * geometry.hidden_size * geometry.width
        router = geometry.hidden_size * geometry.experts
        return 2 * (used * expert + router + 2 * self.x.size), 2 * len(self.x) * (geometry.top_k * expert + router)


def grouped_in_torch(geometry: Geometry, x: Any, router: Any, weights: dict[str, Any]) -> Any:
    """As transformers' `grouped_mm` does it, with no step that waits for the device."""
    import torch

    scores, picks = torch.topk(x @ router, geometry.top_k)
    experts, order = torch.sort(picks.flatten())
    ends = torch.searchsorted(experts, torch.arange(geometry.experts, device=x.device), right=True, out_int32=True)

    def linear(rows: Any, name: str) -> Any:
        sums = torch._grouped_mm(rows, weights[name].transpose(1, 2), ends)
        return sums + weights[f"{name}_bias"][experts] if f"{name}_bias" in weights else sums

    both = linear(x[order // geometry.top_k], "fc1")
    gate, up = both[:, 0::2], both[:, 1::2]
    if geometry.limit is None:
        activations = torch.nn.functional.silu(gate) * up
    else:
        gate = gate.clamp(max=geometry.limit)
        up = up.clamp(-geometry.limit, geometry.limit) + geometry.beta
        activations = gate * torch.sigmoid(geometry.alpha * gate) * up
    results = linear(activations, "fc2")
    unsorted = torch.empty_like(results).index_copy_(0, order, results).view(len(x), geometry.top_k, -1)
    return torch.bmm(torch.softmax(scores, -1)[:, None], unsorted)[:, 0]


def peer_us(layer: Layer) -> float:
    weights = {name: on_card(array) for name, array in layer.weights.items()}
    routers = list(map(on_card, layer.routers[: layer.work.calls]))
    first = on_card(layer.x)

    def chain() -> None:
        x = first
        for router in routers:
            x = first + grouped_in_torch(layer.work.geometry, x, router, weights)

    return peer_replayed([chain]) / len(routers)


def _on_cuda(layer: Layer) -> Measurement:
    session = layer.open(layer.model(layer.work.calls))
    error = layer.error(session)
    return Measurement(replayed(session, layer.work.calls), peer_us(layer), error, *layer.least_work())


def _on_webgpu(layer: Layer) -> Measurement:
    def chain(length: int) -> tuple[ir.Model, Arrays]:
        return layer.model(length), {"x": layer.x}

    error = layer.error(layer.open(chain(1)[0]))
    moved, operations = layer.least_work()
    return Measurement(chained(layer.open, chain, layer.work.calls), moved / BYTES_PER_US, error, moved, operations)


def measure(work: str, _folder: Path) -> Measurement:
    return (_on_cuda if WORK[work].backend == "cuda" else _on_webgpu)(Layer(WORK[work]))
