"""The indexers of sparse attention, in a form that exports for any length.

transformers counts the real tokens, scores them in that order, and searches the counts to turn a pick back into a place
in the cache. ONNX has no search, and comparing each pick with each count is cubic in the prompt. So an indexer of
tokens keeps each key at its token's place and masks the padding, and an indexer of blocks looks places up in a table.
Families share the names of these functions, so any model that calls them is served.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from models.errors import ExportError
from models.patching import replaced, sources


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Swap in the functions below. The model then needs a cache from `models.cache`."""
    with ExitStack() as stack:
        for source in sources(model):
            if hasattr(source, "create_compression_mask"):
                stack.enter_context(replaced([source], _functions_for(source, model.config.model_type)))
        yield


def largest_block(config: Any) -> int:
    """The most tokens that any layer pools into one row of a cache."""
    rates = getattr(config, "compress_rates", None) or {}
    return int(max(getattr(config, "index_group_size", 1), 1, *rates.values()))


def _functions_for(source: Any, family: str) -> dict[str, Any]:
    if hasattr(source, "select_indexer_tokens"):
        return _OF_TOKENS
    if hasattr(source, "compress_kv"):
        return _OF_COMPRESSED_KEYS
    if hasattr(source, "prepare_compression_groups"):
        return _OF_BLOCKS
    raise ExportError(
        f"the indexer of {family} is not that of DeepSeek-V3.2, DeepSeek-V4 or Qwen4, the three that export"
    )


def _best_visible(scores: Any, visible: Any, budget: int, **_: Any) -> Any:
    """The places of the highest scores, and -1 where fewer are visible."""
    best, places = torch.where(visible, scores, -math.inf).topk(torch.sym_min(budget, scores.shape[-1]))
    return places.masked_fill(best == -math.inf, -1)


def _visible_tokens(inputs_embeds: Any, attention_mask: Any, cache: Any, **_: Any) -> Any:
    """`[batch, queries, keys]`: the key is neither padding nor later than the query."""
    past = cache.get_seq_length()
    keys = torch.arange(past + inputs_embeds.shape[1])
    queries = torch.arange(inputs_embeds.shape[1]) + past
    return (keys <= queries.unsqueeze(1)) & attention_mask.bool().unsqueeze(1)


def _keys_in_place(keys: Any, *_: Any, **__: Any) -> Any:
    return keys


def _running_counts(inputs_embeds: Any, attention_mask: Any, cache: Any, **_: Any) -> Any:
    """`[batch, 1 + keys]`: how many real tokens come before each place, and how many there are in all."""
    batch, tokens = inputs_embeds.shape[:2]
    mask = attention_mask.reshape(batch, cache.get_seq_length() + tokens)  # PyTorch can simplify slices of this length
    return torch.nn.functional.pad(mask.bool().cumsum(1), (1, 0))


def _counts_of_new_tokens(inputs_embeds: Any, attention_mask: Any, **_: Any) -> Any:
    """The last `1 + queries` of the running counts."""
    counts = torch.nn.functional.pad(attention_mask.bool().cumsum(1), (1, 0))
    batch, tokens = inputs_embeds.shape[:2]
    return counts[:, -tokens - 1 :].reshape(batch, tokens + 1)


def _tokens_of_best_blocks(
    scores: Any, counts: Any, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Any:
    """The places of the tokens in the best full blocks and in the open one, and -1 in the latter's spare slots.

    A query with too few blocks sees every token. Its spare blocks repeat some, so that it provably has a key.
    """
    if not include_tail:
        raise ExportError("the indexer leaves out the open block, so the first tokens would attend to nothing")
    seen = counts[:, -scores.shape[1] :, None]
    full = seen // group_size
    blocks = _best_visible(scores, torch.arange(scores.shape[2]) < full, budget // group_size)
    members = torch.arange(group_size)
    tail = full * group_size + members[:-1]
    picked = (blocks.clamp_min(0).unsqueeze(-1) * group_size + members).flatten(2)
    last = (seen - 1).clamp_min(0)
    in_blocks, in_tail = (_places(torch.minimum(ranks, last), counts) for ranks in (picked, tail))
    return torch.cat([in_blocks, in_tail.masked_fill(tail >= seen, -1)], dim=2)


def _places(ranks: Any, counts: Any) -> Any:
    """Where the real tokens lie that have these numbers. `ranks` is `[batch, queries, slots]`."""
    before = counts[:, :-1]
    keys = torch.arange(before.shape[1])
    # Padding goes after the real tokens, so that each place is written once.
    order = torch.where(counts[:, 1:] > before, before, counts[:, -1:] + keys - before)
    table = torch.zeros_like(order).scatter(1, order, keys.expand_as(order))
    places = table.gather(1, ranks.flatten(1)).view_as(ranks)
    # The bounds move no pick of a real query. They let the compiler prove causality without reading the table.
    return torch.minimum(places.clamp_min(0), keys[-ranks.shape[1] :, None])


_OF_TOKENS = {
    "create_compression_mask": _visible_tokens,
    "prepare_indexer_keys": _keys_in_place,
    "select_indexer_tokens": _best_visible,
}
_OF_COMPRESSED_KEYS = {"create_compression_mask": _counts_of_new_tokens}
_OF_BLOCKS = {"create_compression_mask": _running_counts, "select_compression_indices": _tokens_of_best_blocks}
