"""Convolutions and recurrences in a form that exports for any sequence length.

transformers loops over chunks of tokens in Python, so a trace of it holds a fixed number of chunks. While a model is
traced, each recurrence is one scan over tokens instead, and its state is passed along rather than written in place.
Families share the names of these functions, so any model that calls one of them is served.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._higher_order_ops.scan import scan
from transformers.activations import ACT2FN

from models.patching import replaced, sources

_NORM_EPSILON = 1e-6


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Swap in the functions below. The model then needs a cache from `models.cache`."""
    with replaced(sources(model), _RECURRENCES | {"causal_conv1d_forward": convolve}):
        yield


def has_known_recurrence(model: Any) -> bool:
    return any(hasattr(source, name) for source in sources(model) for name in _RECURRENCES)


def convolve(
    conv: Any, inputs: Any, cache: Any, layer_idx: int, activation: str | None = None, state_idx: int = 0, **_: Any
) -> Any:
    """Tokens lie along axis 2. The state is the inputs that precede them."""
    states = cache.layers[layer_idx].conv_states
    if states[state_idx] is None:
        states[state_idx] = inputs.new_zeros(*inputs.shape[:2], (conv.kernel_size[0] - 1) * conv.dilation[0])
    window = torch.cat([states[state_idx], inputs], dim=2)
    states[state_idx] = window[:, :, inputs.shape[2] :]
    dtype = conv.weight.dtype
    if dtype == torch.bfloat16:  # Conv has no bfloat16 before opset 22
        dtype = torch.float32
    bias = None if conv.bias is None else conv.bias.to(dtype)
    weight = conv.weight.to(dtype)
    mixed = torch.nn.functional.conv1d(window.to(dtype), weight, bias, dilation=conv.dilation, groups=conv.groups)
    mixed = mixed.to(inputs.dtype)
    return mixed if activation is None else ACT2FN[activation](mixed)


def delta_rule(query: Any, key: Any, value: Any, *, g: Any, beta: Any, initial_state: Any, **_: Any) -> tuple[Any, Any]:
    """Tokens lie along axis 1 and heads along axis 2; the state is `[batch, value heads, key size, value size]`."""
    group = int(value.shape[2]) // int(key.shape[2])
    q, k = (_unit_heads(x.float(), group) for x in (query, key))
    if initial_state is None:
        initial_state = k.new_zeros(k.shape[0], *k.shape[2:], value.shape[3])
    by_token = [x.float().transpose(0, 1) for x in (q * int(key.shape[3]) ** -0.5, k, value, g, beta)]
    state, outputs = scan(_delta_step, initial_state.clone(), by_token)
    return outputs.transpose(0, 1).to(value.dtype), state


def _unit_heads(x: Any, group: int) -> Any:
    """Each head at unit length, once for every value head that it serves."""
    x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _NORM_EPSILON)
    return _repeat_heads(x, group)


def _repeat_heads(x: Any, group: int) -> Any:
    return x.repeat_interleave(group, dim=2) if group > 1 else x


def _delta_step(state: Any, token: list[Any]) -> tuple[Any, Any]:
    query, key, value, log_decay, beta = token
    column = key.unsqueeze(-1)
    decay = log_decay.exp()
    if decay.ndim < key.ndim:  # one for the head, not one for each row of the state
        decay = decay.unsqueeze(-1)
    faded = state * decay.unsqueeze(-1)
    recalled = (faded * column).sum(-2)
    correction = (value - recalled) * beta.unsqueeze(-1)
    written = faded + column * correction.unsqueeze(-2)
    return written, (written * query.unsqueeze(-1)).sum(-2)


def _mamba2(mixer: Any, inputs: Any, keys: Any, queries: Any, steps: Any, cache: Any, **_: Any) -> Any:
    """The gated rule without the delta. Mamba calls the key B and the query C.

    The state is `[batch, heads, head size, state size]`.
    """
    heads, groups = mixer.num_heads, mixer.n_groups
    steps = torch.nn.functional.softplus(steps.float() + mixer.dt_bias.float())
    if tuple(mixer.time_step_limit) != (0, math.inf):
        steps = steps.clamp(*mixer.time_step_limit)
    x = inputs.float().unflatten(2, (heads, -1))
    query, key = (_repeat_heads(each.float().unflatten(2, (groups, -1)), heads // groups) for each in (queries, keys))
    log_decay = -mixer.A_log.float().exp() * steps
    state = cache.get_recurrent_state(mixer.layer_idx)
    if state is None:
        state = x.new_zeros(x.shape[0], *x.shape[2:], key.shape[3])
    by_token = [each.transpose(0, 1) for each in (query, key, x * steps.unsqueeze(-1), log_decay)]
    state, outputs = scan(_gated_step, state.clone(), by_token)
    cache.update_recurrent_state(state, mixer.layer_idx)
    return (outputs.transpose(0, 1) + mixer.D.unsqueeze(-1) * x).flatten(2)


def _gated_step(state: Any, token: list[Any]) -> tuple[Any, Any]:
    query, key, value, log_decay = token
    faded = state * log_decay.exp().unsqueeze(-1).unsqueeze(-1)
    written = faded + value.unsqueeze(-1) * key.unsqueeze(-2)
    return written, (written * query.unsqueeze(-2)).sum(-1)


_RECURRENCES: dict[str, Any] = {
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_scan_forward": _mamba2,
}
