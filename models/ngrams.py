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
# Of a token id. Bytes pass unchanged through a convolution of any precision.
_BYTES = 3


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in (module for module in model.modules() if hasattr(module, "ple_embedding")):
            table = layer.ple_embedding
            stack.enter_context(replaced([table], {"forward": partial(_embed, table)}))
            stack.enter_context(replaced([layer], {"_short_conv": partial(_convolve_embeddings, layer)}))
        yield


def _embed(table: Any, input_ids: Any, cache: Any, **_: Any) -> Any:
    """Each longer n-gram adds an earlier token to the hash. From an end token back, all count as end tokens."""
    end_token = table.eos_token_id
    heads = table.heads_per_ngram
    earlier = _earlier_tokens(table, input_ids, cache)
    mixed = input_ids * table.layer_multipliers[0]
    token = earlier[:, 0]
    hashes = []
    for back in range(table.context_len):
        if back:
            token = torch.where(token == end_token, token, earlier[:, back])
        mixed = mixed ^ (token * table.layer_multipliers[back + 1])
        own = slice(back * heads, (back + 1) * heads)
        hashes.append(mixed.unsqueeze(2) % table.ngram_heads_vocab_sizes[own] + table.ngram_heads_offsets[own])
    return table.ngram_embedding(torch.cat(hashes, dim=2)).flatten(2)


def _earlier_tokens(table: Any, input_ids: Any, cache: Any) -> Any:
    """`[batch, distance - 1, tokens]`. A convolution shifts them, since that is proved to work in chunks.

    The state is the bytes of the latest ids, counted from the end token, which is what a sequence starts after.
    """
    batch, tokens = input_ids.shape
    reach = table.context_len
    units = torch.tensor([[256**byte] for byte in range(_BYTES)])
    codes = (input_ids - table.eos_token_id) % 256**_BYTES
    states = cache.layers[table.layer_idx].conv_states
    if states[_OF_TOKENS] is None:
        states[_OF_TOKENS] = torch.zeros(batch, _BYTES, reach)
    window = torch.cat([states[_OF_TOKENS], (codes.unsqueeze(1) // units % 256).float()], dim=2)
    states[_OF_TOKENS] = window[:, :, tokens:]

    distances = torch.arange(_BYTES * reach) % reach + 1
    taps = (torch.arange(reach + 1) == reach - distances[:, None, None]).float()
    shifted = torch.nn.functional.conv1d(window, taps, groups=_BYTES).round().long()
    earlier = (shifted.view(batch, _BYTES, reach, tokens) * units.unsqueeze(2)).sum(1)
    return (earlier + table.eos_token_id) % 256**_BYTES


def _convolve_embeddings(layer: Any, inputs: Any, cache: Any, **_: Any) -> Any:
    mixed = convolve(layer.conv1d, inputs.transpose(1, 2), cache, layer.layer_idx, "silu", _OF_EMBEDDINGS)
    return mixed.transpose(1, 2)
