"""The peer for a step of many requests: the minimal decoder with cuDNN's attention, replayed but not compiled."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.torch_decoder import rotate
from models.shapes import DecoderShape


class BatchDecoder:
    """Every step writes the last row of caches of `context` tokens, so that no mask is needed."""

    def __init__(self, shape: DecoderShape, requests: int, context: int, device: str = "cuda") -> None:
        def random(*size: int, scale: float = shape.hidden**-0.5) -> Any:
            return torch.randn(size, device=device, dtype=torch.float16) * scale

        torch.manual_seed(0)
        size = shape.head_size
        self._shape = shape
        self._embedding = random(shape.vocabulary, shape.hidden)
        self._head = self._embedding if shape.tied else random(shape.vocabulary, shape.hidden)
        self._gain = 1 + random(shape.hidden)
        self._layers = [
            {
                "qkv": random((shape.heads + 2 * shape.kv_heads) * size, shape.hidden),
                "keys": random(requests, shape.kv_heads, context, size, scale=1),
                "values": random(requests, shape.kv_heads, context, size, scale=1),
                "out": random(shape.hidden, shape.heads * size),
                "gate_up": random(2 * shape.intermediate, shape.hidden),
                "down": random(shape.hidden, shape.intermediate),
            }
            for _ in range(shape.layers)
        ]
        angles = random(size // 2, scale=1).repeat(2)
        self._cos = angles.cos()
        self._sin = angles.sin()
        self.tokens = torch.zeros(requests, dtype=torch.long, device=device)
        self._graph: Any = None

    def _norm(self, x: Any) -> Any:
        return functional.rms_norm(x, self._gain.shape, self._gain, 1e-5)

    def step(self) -> None:
        shape = self._shape
        x = self._embedding[self.tokens]
        for layer in self._layers:
            heads = functional.linear(self._norm(x), layer["qkv"]).view(len(x), -1, 1, shape.head_size)
            rotated = rotate(heads[:, : shape.heads + shape.kv_heads], self._cos, self._sin)
            layer["keys"][:, :, -1:] = rotated[:, shape.heads :]
            layer["values"][:, :, -1:] = heads[:, -shape.kv_heads :]
            queries = rotated[:, : shape.heads]
            mixed = functional.scaled_dot_product_attention(queries, layer["keys"], layer["values"], enable_gqa=True)
            x = x + functional.linear(mixed.reshape(len(x), -1), layer["out"])
            gate, up = functional.linear(self._norm(x), layer["gate_up"]).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, layer["down"])
        self.tokens.copy_(functional.linear(self._norm(x), self._head).argmax(-1))

    def _captured(self) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            self.step()
            with torch.cuda.graph(graph):
                self.step()
        return graph

    def generate(self, count: int) -> Iterator[None]:
        """Yields as each step ends. All are queued at once, and no token is read back."""
        self._graph = self._graph or self._captured()
        events = [torch.cuda.Event() for _ in range(count)]
        for event in events:
            self._graph.replay()
            event.record()
        for event in events:
            event.synchronize()
            yield None
