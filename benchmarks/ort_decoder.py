"""The peer for whole models on WebGPU: a decoder that is fused as onnxruntime-genai's builder fuses it.

Its projections are packed, its cache is one buffer on the device, and the plugin captures and replays the step.
For each token the host writes the token and its position, copies all logits back, and takes their argmax.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from benchmarks.timing import Arrays, model_of, peer_session
from compiler.quantization.blocks import Format, round_to_nearest
from models.shapes import DecoderShape
from runtime.graph.facts import MICROSOFT


def _graph(shape: DecoderShape, context: int, quantized: bool, tokens: int) -> tuple[bytes, Arrays]:
    """The model, and its inputs: the tokens, the last position, and two caches for each layer."""
    random, nodes, weights = np.random.default_rng(0), list[onnx.NodeProto](), dict[str, np.ndarray]()
    noise = random.standard_normal(1_000_003, np.float32)

    def seeded(*size: int, scale: float = 1.0) -> np.ndarray:
        return np.resize((np.roll(noise, 7919 * len(weights)) * scale).astype(np.float16), size)

    def op(op_type: str, *inputs: str | np.ndarray, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        names = [each if isinstance(each, str) else f"weight{len(nodes)}_{slot}" for slot, each in enumerate(inputs)]
        weights.update({name: each for name, each in zip(names, inputs, strict=True) if not isinstance(each, str)})
        nodes.append(helper.make_node(op_type, names, [f"t{len(nodes)}", *outputs], **attributes))
        return nodes[-1].output[0]

    def linear(x: str, k: int, n: int) -> str:
        weight = seeded(k, n, scale=k**-0.5)
        if not quantized:
            return op("MatMul", x, weight)
        packed = round_to_nearest(weight.T, Format(bits=4, block=32), weight.dtype)
        return op("MatMulNBits", x, packed.levels, packed.scales, domain=MICROSOFT, K=k, N=n, bits=4, block_size=32)

    def add_and_norm(x: str, added: str) -> tuple[str, str]:
        total = f"sum{len(nodes)}"
        options: dict[str, Any] = {"outputs": ("", "", total), "domain": MICROSOFT, "epsilon": 1e-5}
        return total, op("SkipSimplifiedLayerNormalization", x, added, gain, **options)

    hidden, size, gain = shape.hidden, shape.head_size, 1 + seeded(shape.hidden, scale=0.1)
    angles = np.arange(context)[:, None] * shape.rope_theta ** -(np.arange(0, size, 2) / size)
    weights |= {"cos": np.cos(angles).astype(np.float16), "sin": np.sin(angles).astype(np.float16)}
    weights["total"] = np.array(context, np.int32)
    inputs: Arrays = {"token": np.zeros((1, tokens), np.int32), "last": np.zeros(1, np.int32)}
    x = op("Gather", seeded(shape.vocabulary, hidden), "token")
    normed = op("SimplifiedLayerNormalization", x, gain, epsilon=1e-5)
    for layer in range(shape.layers):
        caches = (f"keys{layer}", f"values{layer}")
        inputs |= {name: seeded(1, shape.kv_heads, context, size) for name in caches}
        packed = linear(normed, hidden, (shape.heads + 2 * shape.kv_heads) * size)
        mixed = op(
            "GroupQueryAttention",
            *(packed, "", "", *caches, "last", "total", "cos", "sin"),
            outputs=tuple(f"new {name}" for name in caches),
            domain=MICROSOFT,
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
        )
        x, normed = add_and_norm(x, linear(mixed, shape.heads * size, hidden))
        up = f"up{layer}"
        gate = op("Split", linear(normed, hidden, 2 * shape.intermediate), outputs=(up,), axis=-1, num_outputs=2)
        gated = op("Mul", op("QuickGelu", gate, domain=MICROSOFT, alpha=1.0), up)
        x, normed = add_and_norm(x, linear(gated, shape.intermediate, hidden))
    if tokens > 1:
        normed = op("Slice", normed, np.array([-1]), np.array([tokens]), np.array([1]))
    logits = op("Cast", linear(normed, hidden, shape.vocabulary), to=onnx.TensorProto.FLOAT)
    return model_of(nodes, weights, [logits, *(f"new {name}" for name in list(inputs)[2:])], inputs), inputs


class FusedDecoder:
    def __init__(self, shape: DecoderShape, context: int, *, quantized: bool, tokens: int = 1) -> None:
        """Each call has `tokens` new tokens, and gives the logits of the last."""
        model, inputs = _graph(shape, context, quantized, tokens)
        self._session = peer_session(model, enableGraphCapture="1")
        self._binding, self._held = self._session.io_binding(), {}
        self._logits = np.zeros((1, 1, shape.vocabulary), np.float32)
        logits, *caches = (output.name for output in self._session.get_outputs())
        for name, array in (inputs | {"logits": self._logits}).items():
            self._held[name] = self._session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, "webgpu")
            self._write(name, array)
        for name in inputs:
            self._binding.bind_ortvalue_input(name, self._held[name])
        for output, name in ((logits, "logits"), *((each, each.removeprefix("new ")) for each in caches)):
            self._binding.bind_ortvalue_output(output, self._held[name])
        self._read = onnxruntime.OrtValue.ortvalue_from_numpy(self._logits)

    def _write(self, name: str, array: np.ndarray) -> None:
        onnxruntime.copy_tensors([onnxruntime.OrtValue.ortvalue_from_numpy(array)], [self._held[name]])

    def _call(self, tokens: list[int], last_position: int) -> int:
        self._write("token", np.array([tokens], np.int32))
        self._write("last", np.array([last_position], np.int32))
        self._session.run_with_iobinding(self._binding)
        onnxruntime.copy_tensors([self._held["logits"]], [self._read])
        return int(self._logits.argmax())

    def first_token(self, prompt: list[int]) -> int:
        return self._call(prompt, len(prompt) - 1)

    def generate(self, past: int, count: int) -> Iterator[int]:
        """Decode after `past` tokens, whose keys and values are random."""
        token = 0
        for position in range(past - 1, past - 1 + count):
            yield (token := self._call([token], position))
