"""The peer for whole models: a minimal float16 decoder with packed projections and a cache written by position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.torch_replay import ReplayedDecoder, attend_to_cache, captured
from models.shapes import DecoderShape


def _norm(x: Any, gain: Any) -> Any:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).half() * gain


def rotate(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class CompiledDecoder(ReplayedDecoder):
    def __init__(self, shape: DecoderShape, context: int, *, packs_mlp: bool) -> None:
        """With `packs_mlp`, the gate and up projections are one matmul. Apart, the compiler may fuse them itself."""
        super().__init__(context)
        self._shape = shape

        def random(*size: int, scale: float = shape.hidden**-0.5) -> Any:
            return torch.randn(size, device="cuda", dtype=torch.float16) * scale

        size, hidden = shape.head_size, shape.hidden
        self._embedding, self._gain = random(shape.vocabulary, hidden), 1 + random(hidden)
        self._head = self._embedding if shape.tied else random(shape.vocabulary, hidden)
        mlp_rows = [2 * shape.intermediate] if packs_mlp else [shape.intermediate] * 2
        self._layers = [
            {
                "attention_gain": 1 + random(hidden),
                "qkv": random((shape.heads + 2 * shape.kv_heads) * size, hidden),
                "keys": random(shape.kv_heads, context, size, scale=1),
                "values": random(shape.kv_heads, context, size, scale=1),
                "out": random(hidden, shape.heads * size),
                "mlp_gain": 1 + random(hidden),
                "gate_up": [random(rows, hidden) for rows in mlp_rows],
                "down": random(hidden, shape.intermediate),
            }
            for _ in range(shape.layers)
        ]
        angles = self._slots[:, None] * shape.rope_theta ** -(torch.arange(0, size, 2, device="cuda") / size).repeat(2)
        self._cos, self._sin = angles.cos().half(), angles.sin().half()
        self._prompt: Any = None

    def _forward(self, tokens: Any, positions: Any, attend: Callable[[Any, Any, Any, Any], Any]) -> None:
        shape, x, count = self._shape, self._embedding[tokens], len(tokens)
        cos, sin = self._cos[positions], self._sin[positions]
        for layer in self._layers:
            heads = functional.linear(_norm(x, layer["attention_gain"]), layer["qkv"]).view(count, -1, shape.head_size)
            q, k, v = heads.transpose(0, 1).split([shape.heads, shape.kv_heads, shape.kv_heads])
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            layer["keys"][:, positions], layer["values"][:, positions] = k, v
            x = x + functional.linear(attend(q, k, v, layer).reshape(count, -1), layer["out"])
            normed = _norm(x, layer["mlp_gain"])
            projected = [functional.linear(normed, weight) for weight in layer["gate_up"]]
            gate, up = projected if len(projected) == 2 else projected[0].chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, layer["down"])
        self._token.copy_(functional.linear(_norm(x[-1:], self._gain), self._head).argmax(-1))

    def _step(self) -> None:
        hidden = self._slots > self._position
        self._forward(
            self._token,
            self._position,
            lambda q, _k, _v, layer: attend_to_cache(q[:, 0], layer["keys"], layer["values"], hidden),
        )
        self._position.add_(1)

    def _fill(self) -> None:
        def attend(q: Any, k: Any, v: Any, _layer: Any) -> Any:
            mixed = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
            return mixed[0].transpose(0, 1)

        self._forward(self._prompt, self._slots[: len(self._prompt)], attend)

    def first_token(self, prompt: list[int]) -> int:
        """Every prompt must be as long as the first."""
        if self._prompt is None:
            self._prompt = torch.tensor(prompt, device="cuda")
            self._prefill = captured(self._fill)
        self._prompt.copy_(torch.from_numpy(np.array(prompt)))
        self._prefill.replay()
        return int(self._token)
