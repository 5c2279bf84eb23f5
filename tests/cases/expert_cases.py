"""Seeded MoE and QMoE nodes, with what float64 gives for them."""

from dataclasses import dataclass, fields

import numpy as np
import onnx_ir as ir
from onnx import helper, numpy_helper

from runtime.graph.facts import MICROSOFT
from runtime.ops.moe import Geometry, reference
from tests.support import BFLOAT16, Graph

F16, F32 = np.float16, np.float32
GPT_OSS = {"alpha": 1.702, "beta": 1.0, "limit": 1.5, "biases": True}


def model_of(nodes, inputs, weights, outputs):
    """`inputs` maps each name to a type and a shape."""
    graph = Graph(opset=21)
    graph.nodes += nodes
    graph.weights += [numpy_helper.from_array(array, name) for name, array in weights.items()]
    for name, (dtype, shape) in inputs.items():
        graph.input(name, dtype, shape)
    return graph.model(*outputs).SerializeToString()


@dataclass(frozen=True)
class ExpertsCase:
    dtype: type = F32
    tokens: int = 1
    experts: int = 6
    k: int = 2
    hidden: int = 48
    width: int = 32
    activation: str = "swiglu"
    gating: str | None = "interleaved"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    biases: bool = False
    normalizes: bool = True
    scores: str = "random"  # or "ties", "crowded" or "masked"
    bits: int = 0
    block: int = 0
    zero_points: bool = False
    router_weights: bool = False

    def __str__(self):
        changed = [each.name for each in fields(self)[2:] if getattr(self, each.name) != each.default]
        return "-".join([np.dtype(self.dtype).name, str(self.tokens), *(f"{n}={getattr(self, n)}" for n in changed)])

    @property
    def runs_on_onnxruntime(self):
        """And does so without rounding its activations to int8."""
        rounds = self.bits == 8 and self.block
        return self.dtype is not BFLOAT16 and self.gating in (None, "interleaved") and not rounds

    @property
    def geometry(self):
        return Geometry(
            dtype=ir.DataType.from_numpy(np.dtype(self.dtype)),
            experts=self.experts,
            top_k=self.k,
            hidden_size=self.hidden,
            width=self.width,
            activation=self.activation,
            gating=self.gating,
            alpha=self.alpha,
            beta=self.beta,
            limit=self.limit,
            normalizes=self.normalizes or bool(self.bits and not self.router_weights),
        )

    def _scores(self, random):
        shape = (self.tokens, self.experts)
        if self.scores == "ties":
            return random.choice([-1.0, -0.0, 0.0], shape)
        scores = random.standard_normal(shape)
        if self.scores == "crowded":  # every token picks the same experts, and the others have none
            scores[:, 1 : 1 + self.k] += 12
        if self.scores == "masked":  # as log-weights are
            scores[scores < np.sort(scores)[:, [-self.k]]] = -np.inf
        return scores

    def _layer(self, random, name, rows, depth):
        """A layer's initializers, and their meaning."""
        shape = (self.experts, rows)
        given = {f"{name}_bias": random.standard_normal(shape).astype(self.dtype)} if self.biases else {}
        if not self.bits:
            given[name] = (random.standard_normal((*shape, depth), F32) * depth**-0.5).astype(self.dtype)
            return given, reference.Layer(given[name], given.get(f"{name}_bias"))
        scales_shape = (*shape, depth // self.block) if self.block else shape
        given[name] = random.integers(0, 256, (*shape, depth * self.bits // 8), np.uint8)
        scales = random.uniform(1, 4, scales_shape) * depth**-0.5 / 2**self.bits
        given[f"{name}_scales"] = scales.astype(self.dtype)
        if self.zero_points:
            packed_shape = (*scales_shape[:-1], -(-scales_shape[-1] * self.bits // 8))
            given[f"{name}_zeros"] = random.integers(0, 256, packed_shape, np.uint8)
        weight = reference.dequantize(self.bits, given[name], given[f"{name}_scales"], given.get(f"{name}_zeros"))
        return given, reference.Layer(weight, given.get(f"{name}_bias"))

    def layers(self, random):
        """The initializers of all layers, and the keyword arguments of `reference.mix`."""
        fc1_rows = self.width * (2 if self.gating in ("interleaved", "halves") else 1)
        sizes = {"fc1": (fc1_rows, self.hidden), "fc2": (self.hidden, self.width)}
        if self.gating == "separate":
            sizes["fc3"] = (self.width, self.hidden)
        weights = {}
        layers = {}
        for name, size in sizes.items():
            given, layers[name] = self._layer(random, name, *size)
            weights |= given
        return weights, layers

    def node(self, weights, x="x", scores="scores", output="y", **changes):
        suffixes = ("", "_scales", "_bias") if self.bits else ("", "_bias")
        names = [f"fc{layer}{suffix}" for layer in (1, 2, 3) for suffix in suffixes]
        attributes = {
            "k": self.k,
            "activation_type": self.activation,
            "normalize_routing_weights": int(self.normalizes),
            "swiglu_fusion": {"interleaved": 1, "halves": 2}.get(self.gating, 0),
            "activation_alpha": self.alpha,
            "activation_beta": self.beta,
            "swiglu_limit": self.limit,
        }
        if self.bits:
            names += [f"fc{layer}_zeros" for layer in (1, 2, 3)]
            attributes |= {"expert_weight_bits": self.bits, "block_size": self.block or None, "weights_prepacked": 0}
        inputs = [x, scores, *(name if name in weights else "" for name in names)]
        if self.router_weights:
            inputs.append("router_weights")
        op_type = "QMoE" if self.bits else "MoE"
        return helper.make_node(op_type, inputs, [output], output, domain=MICROSOFT, **attributes | changes)

    def build(self, **changes):
        """The model, its feeds, and the exact output. `changes` are to the node's attributes."""
        random = np.random.default_rng(0)
        weights, layers = self.layers(random)
        feeds = {"x": random.standard_normal((self.tokens, self.hidden)), "scores": self._scores(random)}
        if self.router_weights:
            feeds["router_weights"] = random.uniform(0.1, 1, (self.tokens, self.experts))
        feeds = {name: array.astype(self.dtype) for name, array in feeds.items()}
        picks = reference.route(self.geometry, feeds["scores"], feeds.get("router_weights"))
        inputs = {name: (self.dtype, ["tokens", array.shape[1]]) for name, array in feeds.items()}
        model = model_of([self.node(weights, **changes)], inputs, weights, ["y"])
        return model, feeds, reference.mix(self.geometry, feeds["x"], picks, **layers)


def group_router(bias):
    """It picks 5 experts from 2 of 4 groups, by the logits `z`."""
    node = helper.make_node("MoEGroupRouter", ["z", "b"], ["y"], domain=MICROSOFT, top_k=5, n_group=4, topk_group=2)
    return model_of([node], {"z": (F32, ["batch", "tokens", len(bias)])}, {"b": bias}, ["y"])


# One token, a batch, and a prompt: each has kernels of its own.
EXPERTS = [
    ExpertsCase(F16, 1, experts=40, k=5, scores="ties", normalizes=False),
    ExpertsCase(F16, 3, scores="ties"),
    ExpertsCase(F16, 450, k=1, scores="crowded", width=136),
    ExpertsCase(F16, 1, experts=4, hidden=2880, width=40, **GPT_OSS),
    ExpertsCase(F16, 37, experts=3, hidden=40, width=2880, **GPT_OSS),
    ExpertsCase(F32, 12, bits=4, block=16, zero_points=True, biases=True),
    ExpertsCase(F16, 1, experts=4, hidden=40, width=2880, **GPT_OSS),
    ExpertsCase(F16, 37, experts=3, hidden=2880, width=40, **GPT_OSS),
    ExpertsCase(F16, 12, experts=16, scores="crowded"),
    ExpertsCase(F16, 300, experts=300, k=8, hidden=16, width=8, scores="ties"),
    ExpertsCase(F32, 1, scores="masked", alpha=2.0**40),
    ExpertsCase(F16, 70, k=6, normalizes=False),
    ExpertsCase(BFLOAT16, 1, k=3, scores="masked", gating="halves", biases=True),
    ExpertsCase(BFLOAT16, 150, k=3, hidden=200, width=72, gating="halves", biases=True),
    ExpertsCase(F16, 1, activation="silu", gating="separate", biases=True),
    ExpertsCase(F16, 40, activation="silu", gating="separate", biases=True),
    ExpertsCase(F16, 1, activation="relu", gating=None, biases=True),
    ExpertsCase(F16, 40, activation="gelu", gating=None, width=264, biases=True),
    ExpertsCase(F32, 4, activation="identity", gating=None),
    ExpertsCase(F32, 1, hidden=13, width=7, biases=True),
    ExpertsCase(F16, 40, hidden=13, width=7),
    ExpertsCase(F16, 1, bits=4, normalizes=False),
    ExpertsCase(F16, 40, bits=4, block=32, experts=2, k=1, hidden=2880, width=64, **GPT_OSS),
    ExpertsCase(F32, 40, bits=4, zero_points=True, router_weights=True, normalizes=False),
    ExpertsCase(F32, 1, bits=8, router_weights=True),
    ExpertsCase(BFLOAT16, 40, bits=8, block=16, zero_points=True, gating="halves"),
    ExpertsCase(F16, 3, bits=4, block=16, activation="silu", gating="separate", zero_points=True),
    ExpertsCase(F16, 150, bits=8, block=16, hidden=176, width=80, zero_points=True, biases=True),
    ExpertsCase(BFLOAT16, 9, bits=4, hidden=160, width=160, activation="relu", gating=None),
    ExpertsCase(F32, 40, bits=2, block=16),
    ExpertsCase(F32, 3, bits=4, hidden=18, width=10),
    ExpertsCase(F16, 1, bits=4, block=32, hidden=4640, width=96, zero_points=True, **GPT_OSS),
    ExpertsCase(BFLOAT16, 1, bits=8, block=16, k=3, hidden=80, width=2320, gating="halves", zero_points=True),
    ExpertsCase(BFLOAT16, 1, bits=4, hidden=160, width=1056, activation="relu", gating=None),
    ExpertsCase(F16, 1, bits=4, hidden=64, router_weights=True, normalizes=False),
]
