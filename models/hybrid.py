"""Gated delta rule layers in a form that exports for any sequence length.

transformers loops over chunks of 64 tokens in Python, so a trace of it holds a fixed number of chunks. While a model is
traced, its delta rule is one scan over tokens instead, and its state is passed along rather than written in place.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._higher_order_ops.scan import scan
from transformers.activations import ACT2FN
from transformers.cache_utils import LinearAttentionLayer

from models.errors import ExportError

LAYER_TYPE = "linear_attention"
FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_NORM_EPSILON = 1e-6


class StateLayer(LinearAttentionLayer):
    """The cache entry of one delta rule layer, after `past` tokens."""

    def __init__(self, conv: Any, recurrent: Any, past: Any) -> None:
        super().__init__()
        self.conv_states[0], self.recurrent_states[0], self.past = conv, recurrent, past
        self.has_previous_state[0] = True  # zeros give the same results as no state

    def get_seq_length(self) -> Any:
        return self.past

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def empty_state(config: Any, batch: int, dtype: Any) -> tuple[Any, Any]:
    """The convolution's earlier inputs, and the recurrent state, which is float32 in every model."""
    heads, key_size, value_size = (
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    channels = 2 * config.linear_num_key_heads * key_size + heads * value_size
    return (
        torch.zeros(batch, channels, config.linear_conv_kernel_dim - 1, dtype=dtype),
        torch.zeros(batch, heads, key_size, value_size, dtype=torch.float32),
    )


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Swap in the functions below if `model` is of a known family. It then needs a cache of `StateLayer`s."""
    with ExitStack() as stack:
        if model.config.model_type in FAMILIES:
            stack.enter_context(torch.no_grad())  # or the scan would be traced with its backward pass
            module = sys.modules[type(model).__module__]
            for name, function in (("torch_chunk_gated_delta_rule", delta_rule), ("causal_conv1d_forward", _convolve)):
                if not hasattr(module, name):
                    raise ExportError(f"exporting {model.config.model_type} needs transformers 5.27")
                stack.enter_context(patch.object(module, name, function))
            if getattr(model.config, "num_experts", 0):
                # The other implementations group tokens by expert, in sizes that depend on the data.
                stack.callback(model.set_experts_implementation, model.config._experts_implementation)
                model.set_experts_implementation("batched_mm")
        yield


def _convolve(conv: Any, inputs: Any, cache: Any, layer_idx: int, activation: str, **_: Any) -> Any:
    states = cache.layers[layer_idx].conv_states
    window = torch.cat([states[0], inputs], dim=2)
    states[0] = window[:, :, inputs.shape[2] :]
    dtype = torch.float32 if inputs.dtype == torch.bfloat16 else inputs.dtype  # Conv has no bfloat16 before opset 22
    bias = None if conv.bias is None else conv.bias.to(dtype)
    mixed = torch.nn.functional.conv1d(window.to(dtype), conv.weight.to(dtype), bias, groups=conv.groups)
    return ACT2FN[activation](mixed.to(inputs.dtype))


def delta_rule(query: Any, key: Any, value: Any, *, g: Any, beta: Any, initial_state: Any, **_: Any) -> tuple[Any, Any]:
    """Tokens lie along axis 1 and heads along axis 2; the state is `[batch, value heads, key size, value size]`."""
    group = int(value.shape[2]) // int(key.shape[2])
    q, k = (_unit_heads(x.float(), group) for x in (query, key))
    by_token = [x.float().transpose(0, 1) for x in (q * int(key.shape[3]) ** -0.5, k, value, g, beta)]
    state, outputs = scan(_one_token, initial_state.clone(), by_token)
    return outputs.transpose(0, 1).to(value.dtype), state


def _unit_heads(x: Any, group: int) -> Any:
    """Each head at unit length, once for every value head that it serves."""
    x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _NORM_EPSILON)
    return x.repeat_interleave(group, dim=2) if group > 1 else x


def _one_token(state: Any, token: list[Any]) -> tuple[Any, Any]:
    query, key, value, log_decay, beta = token
    column = key.unsqueeze(-1)
    faded = state * log_decay.exp().unsqueeze(-1).unsqueeze(-1)
    recalled = (faded * column).sum(-2)
    correction = (value - recalled) * beta.unsqueeze(-1)
    written = faded + column * correction.unsqueeze(-2)
    return written, (written * query.unsqueeze(-1)).sum(-2)
