"""The bundled demo model: one delta rule layer, one attention layer, and one that attends over selected tokens.

`python -m models.demo_source DIR` exports it again, with seeded weights.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from models.folder import save_model, staged
from models.hybrid import delta_rule
from models.tracing import strip_debug_info

WIDTH, HEADS, KV_HEADS, SIZE, VOCABULARY, SELECTED = 64, 4, 2, 16, 256, 6
_STATE = ("0.recurrent", "1.key", "1.value", "2.key", "2.value", "2.index")


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _by_head(x: Any) -> Any:
    return x.unflatten(-1, (-1, SIZE))


class _Delta(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.gates = _linear(WIDTH, (2 * KV_HEADS + HEADS) * SIZE), _linear(WIDTH, 2 * HEADS)

    def forward(self, x: Any, real: Any, state: Any) -> tuple[Any, ...]:
        query, key, value = _by_head(self.project(x * real[..., None])).split([KV_HEADS, KV_HEADS, HEADS], 2)
        decay, beta = self.gates(x).chunk(2, -1)
        output, state = delta_rule(
            query, key, value, g=-0.2 * decay.sigmoid(), beta=beta.sigmoid(), initial_state=state
        )
        return output.flatten(2), state


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = _linear(WIDTH, (2 * KV_HEADS + HEADS) * SIZE)

    def forward(self, x: Any, angles: Any, seen: Any, keys: Any, values: Any) -> tuple[Any, ...]:
        def turn(y: Any) -> Any:
            first, second = y.chunk(2, -1)
            return y * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        query, key, value = _by_head(self.project(x)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], 1)
        keys, values = torch.cat([keys, turn(key)], 2), torch.cat([values, value], 2)
        scores = turn(query) @ keys.repeat_interleave(HEADS // KV_HEADS, 1).mT * SIZE**-0.5
        weights = scores.masked_fill(~seen[:, None], torch.finfo(x.dtype).min).softmax(-1)
        return (weights @ values.repeat_interleave(HEADS // KV_HEADS, 1)).transpose(1, 2).flatten(2), keys, values


class _Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key = _linear(WIDTH, SIZE), _linear(WIDTH, SIZE)

    def forward(self, x: Any, seen: Any, keys: Any) -> tuple[Any, Any]:
        keys = torch.cat([keys, self.key(x)], 1)
        scores = (self.query(x) @ keys.mT).masked_fill(~seen, -torch.inf)
        picks = scores.topk(torch.sym_min(SELECTED, keys.shape[1])).indices
        return seen & torch.zeros_like(seen).scatter(2, picks, True), keys


class Demo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), _linear(WIDTH, VOCABULARY)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in range(4))
        self.delta, self.dense, self.sparse, self.indexer = _Delta(), _Attention(), _Attention(), _Indexer()

    def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> tuple[Any, ...]:
        tokens, keys = ids.shape[1], torch.arange(mask.shape[1])
        seen = (keys <= keys[-tokens:, None]) & mask.bool()[:, None]
        angles = positions[:, None, :, None] * (1e4 ** -(torch.arange(SIZE) % (SIZE // 2) * 2 / SIZE))
        x = self.embed(ids)
        mixed, state = self.delta(self.norms[0](x), mask[:, -tokens:], past[0])
        x = x + mixed
        mixed, *dense = self.dense(self.norms[1](x), angles, seen, *past[1:3])
        x = x + mixed
        chosen, index = self.indexer(normed := self.norms[2](x), seen, past[5])
        mixed, *sparse = self.sparse(normed, angles, chosen, *past[3:5])
        return self.head(self.norms[3](x + mixed)), state, *dense, *sparse, index


def write(folder: Path) -> None:
    torch.manual_seed(0)
    model, ids, auto = Demo().eval(), torch.zeros(2, 3, dtype=torch.int64), torch.export.Dim.AUTO
    past = [torch.zeros(2, HEADS, SIZE, SIZE), *(torch.zeros(2, KV_HEADS, 9, SIZE) for _ in range(4))]
    rows, caches = {0: auto, 1: auto}, [{0: auto, 2: auto}] * 4
    with torch.no_grad(), staged(folder) as scratch:
        for parameter in model.norms.parameters():
            parameter.normal_(1, 0.1)
        program = torch.onnx.export(
            model,
            (ids, torch.ones(2, 12, dtype=torch.int64), ids.clone(), [*past, torch.zeros(2, 9, SIZE)]),
            input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{name}" for name in _STATE)],
            output_names=["logits", *(f"present.{name}" for name in _STATE)],
            dynamic_shapes=(rows, rows, rows, [{0: auto}, *caches, rows]),
            opset_version=18,
        )
        assert program is not None
        strip_debug_info(program.model)
        save_model(program.model, scratch)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
