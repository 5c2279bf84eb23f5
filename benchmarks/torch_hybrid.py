"""The peer for hybrid models: transformers' Qwen3.5 with a static cache and flash-linear-attention's kernel.

So that the whole step compiles, that kernel is a custom op, and the convolution and attention are plain arithmetic.
"""

from __future__ import annotations

from typing import Any
from unittest.mock import patch

import torch
import transformers
from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks.torch_replay import ReplayedDecoder, attend_to_cache, captured
from models.shapes import DecoderShape, config_of


@torch.library.custom_op("benchmarks::delta_rule", mutates_args=())
def _kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return fused_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, initial_state=state, **options)


@_kernel.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), torch.empty_like(state)


def _delta_rule(q: Any, k: Any, v: Any, *, g: Any, beta: Any, initial_state: Any, **_: Any) -> Any:
    state = g.new_zeros(1, v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
    return _kernel(*(x.contiguous() for x in (q, k, v, g, beta)), state)


def _convolve(inputs: Any, state: Any, weight: Any, *_: Any, **__: Any) -> Any:
    window = torch.cat([state[..., 1:], inputs], -1)
    state.copy_(window)
    return torch.nn.functional.silu((window * weight).sum(-1, keepdim=True))


def _attend(_module: Any, query: Any, keys: Any, values: Any, hidden: Any, **_: Any) -> Any:
    return attend_to_cache(query[0, :, 0], keys[0], values[0], hidden), None


class _PackedMlp(torch.nn.Module):
    """The model's MLP, with its gate and up projections as one matmul."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_up = torch.nn.Parameter(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        self.down = mlp.down_proj

    def forward(self, x: Any) -> Any:
        gate, up = torch.nn.functional.linear(x, self.gate_up).chunk(2, -1)
        return self.down(torch.nn.functional.silu(gate) * up)


class HybridDecoder(ReplayedDecoder):
    def __init__(self, shape: DecoderShape, context: int) -> None:
        super().__init__(context)
        transformers.AttentionInterface.register("reductions", _attend)
        config = config_of(shape, shape.layers)
        with self._token.device:
            self._model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float16, attn_implementation="reductions"
            ).eval()
        for layer in self._model.model.layers:
            layer.mlp = _PackedMlp(layer.mlp)
        self._cache = transformers.StaticCache(config, max_cache_len=context)
        rules = {f"torch_{form}_gated_delta_rule": _delta_rule for form in ("chunk", "recurrent")}
        with patch.dict(vars(modeling_qwen3_5), rules, causal_conv1d_update=_convolve), torch.no_grad():
            self._step()  # which allocates the cache
            self._graph = captured(self._step)

    def _step(self) -> None:
        masks = {"full_attention": self._slots > self._position, "linear_attention": None}
        hidden = self._model.model(self._token[None], masks, self._position[None], self._cache, use_cache=True)[0]
        self._token.copy_(self._model.lm_head(hidden[0]).argmax(-1))
        self._position.add_(1)

    def _rewind(self, position: int) -> None:
        super()._rewind(position)
        for layer in self._cache.layers:
            if isinstance(layer, transformers.StaticLayer):
                layer.cumulative_length.fill_(position)
