"""The indexers of sparse attention, in a form whose caches only grow.

transformers counts the real tokens, stores their index keys without the padding, and searches the counts to turn a pick
back into a place in the cache. While a model is traced, an index key lies at its token's place instead, and a mask
hides padding. Families share the names of these functions, so any model that calls them is served.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from models.errors import ExportError
from models.patching import replaced, sources


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Swap in the functions below. The model then needs a cache from `models.cache`."""
    indexed = [source for source in sources(model) if hasattr(source, "create_compression_mask")]
    if not all(hasattr(source, "select_indexer_tokens") for source in indexed):
        raise ExportError(f"the indexer of {model.config.model_type} is not of a kind that can be exported")
    with replaced(indexed, _OF_TOKENS):
        yield


def _visible_tokens(inputs_embeds: Any, attention_mask: Any, cache: Any, **_: Any) -> Any:
    """`[batch, queries, keys]`: the key is neither padding nor later than the query."""
    past = cache.get_seq_length()
    keys = torch.arange(past + inputs_embeds.shape[1])
    queries = torch.arange(inputs_embeds.shape[1]) + past
    return (keys <= queries.unsqueeze(1)) & attention_mask.bool().unsqueeze(1)


def _keys_in_place(keys: Any, *_: Any, **__: Any) -> Any:
    return keys


def _best_visible(scores: Any, visible: Any, budget: int, **_: Any) -> Any:
    """The places of the highest scores, and -1 where fewer are visible."""
    best, places = torch.where(visible, scores, -math.inf).topk(torch.sym_min(budget, scores.shape[-1]))
    return places.masked_fill(best == -math.inf, -1)


_OF_TOKENS = {
    "create_compression_mask": _visible_tokens,
    "prepare_indexer_keys": _keys_in_place,
    "select_indexer_tokens": _best_visible,
}
