"""A minimal BERT under torch.compile, replayed as one CUDA graph together with its copies from and to the host.

Queries, keys and values are one product. It takes no padding mask, so that SDPA may choose its fastest kernel.
The layers share one compiled function, which loses nothing: each ends in a norm that the next one's product reads.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
_EPSILON = 1e-12
_compiled = partial(torch.compile, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})

Weights = dict[str, Any]


def _linear(x: Any, weights: Weights, name: str) -> Any:
    return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def _norm(x: Any, weights: Weights, name: str) -> Any:
    return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], _EPSILON)


def _embed(given: Any, weights: Weights) -> Any:
    ids, segments = given
    x = weights["word_embeddings.weight"][ids] + weights["token_type_embeddings.weight"][segments]
    return _norm(x + weights["position_embeddings.weight"][: ids.shape[1]], weights, "LayerNorm")


def _layer(x: Any, weights: Weights, heads: int) -> Any:
    by_head = _linear(x, weights, "qkv").view(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
    x = _norm(x + _linear(mixed, weights, "attention.output.dense"), weights, "attention.output.LayerNorm")
    wide = functional.gelu(_linear(x, weights, "intermediate.dense"))
    return _norm(x + _linear(wide, weights, "output.dense"), weights, "output.LayerNorm")


def _copied(module: Any) -> Weights:
    return {name: tensor.half().cuda() for name, tensor in module.state_dict().items()}


class CompiledEncoder:
    """It has copies of the weights of a `transformers.BertModel`, and serves one shape of input."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        self._heads = model.config.num_attention_heads
        self._embeddings = _copied(model.embeddings)
        self._layers = [_copied(layer) for layer in model.encoder.layer]
        for weights in self._layers:
            for kind in ("weight", "bias"):
                parts = [weights.pop(f"attention.self.{part}.{kind}") for part in ("query", "key", "value")]
                weights[f"qkv.{kind}"] = torch.cat(parts)
        self._given = torch.zeros(2, batch, tokens, dtype=torch.long).pin_memory()
        self._result = torch.zeros(batch, tokens, model.config.hidden_size, dtype=torch.half).pin_memory()
        self._graph = self._captured()

    def run(self, feeds: dict[str, np.ndarray]) -> np.ndarray:
        """The result is overwritten by the next call."""
        self._given.numpy()[:] = feeds["input_ids"], feeds["token_type_ids"]
        self._graph.replay()
        torch.cuda.synchronize()
        return self._result.numpy()

    def _captured(self) -> Any:
        embed = _compiled(_embed)
        layer = _compiled(_layer)

        def forward() -> None:
            x = embed(self._given.cuda(non_blocking=True), self._embeddings)
            for weights in self._layers:
                x = layer(x, weights, self._heads)
            self._result.copy_(x, non_blocking=True)

        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), sdpa_kernel(_KERNELS, set_priority=True):
            for _ in range(3):
                forward()
            with torch.cuda.graph(graph):
                forward()
        return graph
