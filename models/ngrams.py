"""Qwen4-Exp's embeddings of hashed n-grams, with states that start as zeros and are passed along."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from models.hybrid import convolve
from models.patching import replaced

# Among a layer's convolution states.
_OF_EMBEDDINGS = 1
_OF_TOKENS = 2


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in (module for module in model.modules() if hasattr(module, "ple_embedding")):
            table = layer.ple_embedding
            of_table = {
                "forward": partial(_embed, table, table.forward),
                "_shift_right_ignore_eos": partial(_earlier_tokens, table.eos_token_id),
            }
            stack.enter_context(replaced([table], of_table))
            stack.enter_context(replaced([layer], {"_short_conv": partial(_convolve_embeddings, layer)}))
        yield


def _embed(table: Any, forward: Any, input_ids: Any, cache: Any, **_: Any) -> Any:
    """The state is the latest token ids less that of the end token, which is what a sequence starts after."""
    states = cache.layers[table.layer_idx].conv_states
    if states[_OF_TOKENS] is None:
        states[_OF_TOKENS] = torch.zeros(input_ids.shape[0], table.context_len)
    window = torch.cat([states[_OF_TOKENS], (input_ids - table.eos_token_id).float()], dim=1)
    states[_OF_TOKENS] = window[:, input_ids.shape[1] :]
    return forward(window.long() + table.eos_token_id, None)[:, table.context_len :]


def _earlier_tokens(end_token: int, tokens: Any, shift: int, **_: Any) -> Any:
    """The token `shift` places back, or the end token if one lies in between."""
    earlier = tokens
    for distance in range(1, shift + 1):
        shifted = torch.nn.functional.pad(tokens, (distance, 0), value=end_token)[:, : tokens.shape[1]]
        earlier = shifted if distance == 1 else torch.where(earlier == end_token, earlier, shifted)
    return earlier


def _convolve_embeddings(layer: Any, inputs: Any, cache: Any, **_: Any) -> Any:
    return convolve(layer.conv1d, inputs.transpose(1, 2), cache, layer.layer_idx, "silu", _OF_EMBEDDINGS).transpose(
        1, 2
    )
