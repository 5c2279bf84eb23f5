"""The peer for whole models: a minimal float16 decoder under torch.compile and a CUDA graph.

It has packed projections, a static cache written by position, coordinate descent tuning, and sampling on the device.
Like `Generator`, it queues the next step before it reads a token.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from models.shapes import DecoderShape


def _norm(x: Any, gain: Any) -> Any:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).half() * gain


def _rotate(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class CompiledDecoder:
    def __init__(self, shape: DecoderShape, context: int) -> None:
        self._shape = shape
        torch.manual_seed(0)

        def random(*size: int, scale: float = shape.hidden**-0.5) -> Any:
            return torch.randn(size, device="cuda", dtype=torch.float16) * scale

        size, hidden = shape.head_size, shape.hidden
        self._embedding, self._gain = random(shape.vocabulary, hidden), 1 + random(hidden)
        self._head = self._embedding if shape.tied else random(shape.vocabulary, hidden)
        self._layers = [
            {
                "attention_gain": 1 + random(hidden),
                "qkv": random((shape.heads + 2 * shape.kv_heads) * size, hidden),
                "keys": random(shape.kv_heads, context, size, scale=1),
                "values": random(shape.kv_heads, context, size, scale=1),
                "out": random(hidden, shape.heads * size),
                "mlp_gain": 1 + random(hidden),
                "gate": random(shape.intermediate, hidden),
                "up": random(shape.intermediate, hidden),
                "down": random(hidden, shape.intermediate),
            }
            for _ in range(shape.layers)
        ]
        self._slots = torch.arange(context, device="cuda")
        angles = self._slots[:, None] * shape.rope_theta ** -(torch.arange(0, size, 2, device="cuda") / size).repeat(2)
        self._cos, self._sin = angles.cos().half(), angles.sin().half()
        self._token, self._position = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))
        self._mailbox = torch.zeros(2, 1, dtype=torch.long).pin_memory()
        step = torch.compile(self._step, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
        self._graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            for _ in range(3):
                step()
            with torch.cuda.graph(self._graph):
                step()

    def _step(self) -> None:
        shape, position = self._shape, self._position
        x, cos, sin, hidden = (
            self._embedding[self._token],
            self._cos[position],
            self._sin[position],
            self._slots > position,
        )
        for layer in self._layers:
            heads = functional.linear(_norm(x, layer["attention_gain"]), layer["qkv"]).view(-1, shape.head_size)
            q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
            layer["keys"][:, position] = _rotate(k, cos, sin)[:, None]
            layer["values"][:, position] = v[:, None]
            q = _rotate(q, cos, sin).view(shape.kv_heads, -1, 1, shape.head_size)
            scores = (q.float() * layer["keys"][:, None]).sum(-1) * shape.head_size**-0.5
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            attended = (weights[..., None] * layer["values"][:, None]).sum(-2).half()
            x = x + functional.linear(attended.view(1, -1), layer["out"])
            normed = _norm(x, layer["mlp_gain"])
            gated = functional.silu(functional.linear(normed, layer["gate"])) * functional.linear(normed, layer["up"])
            x = x + functional.linear(gated, layer["down"])
        self._token.copy_(functional.linear(_norm(x, self._gain), self._head).argmax(-1))
        position.add_(1)

    def _queue(self, step: int) -> Any:
        self._graph.replay()
        self._mailbox[step % 2].copy_(self._token, non_blocking=True)
        done = torch.cuda.Event()
        done.record()
        return done

    def generate(self, past: int, count: int) -> Iterator[int]:
        """Decode after `past` tokens, whose keys and values are random."""
        self._position.fill_(past - 1)
        pending = self._queue(0)
        for step in range(count):
            queued = self._queue(step + 1) if step + 1 < count else None
            pending.synchronize()
            yield int(self._mailbox[step % 2])
            pending = queued
