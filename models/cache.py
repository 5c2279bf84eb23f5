"""A decoder's cache as a flat list of tensors: whatever transformers' cache object holds once the model has run."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import cache_utils

from models.errors import ExportError


class StateLayer(cache_utils.LinearAttentionLayer):
    """The states of a convolution or a recurrence, which are passed along rather than written in place."""

    def __init__(self, number_of_states: int, past: Any) -> None:
        super().__init__(number_of_states)
        self.past = past
        self.has_previous_state = dict.fromkeys(range(number_of_states), True)  # zeros act as no state does

    def get_seq_length(self) -> Any:
        return self.past

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


class _HybridLayer(StateLayer, cache_utils.DynamicLayer):
    """Attention and a recurrence side by side."""

    def __init__(self, number_of_states: int, past: Any) -> None:
        cache_utils.DynamicLayer.__init__(self)
        StateLayer.__init__(self, number_of_states, past)

    lazy_initialization = cache_utils.DynamicLayer.lazy_initialization
    get_seq_length = cache_utils.DynamicLayer.get_seq_length


class _IndexedLayer(cache_utils.DynamicCompressedLayer):
    """Keys and values, and an index key for each token."""

    def update_compressed_states(self, states: Any, *_: Any, **__: Any) -> Any:
        past = self.compressed_states.get("indexer")
        self.compressed_states["indexer"] = states if past is None else torch.cat([past, states], dim=1)
        return self.compressed_states["indexer"]


@dataclass(frozen=True)
class Slot:
    """A tensor of the cache. A layer may have several convolutions or recurrences, which `number` tells apart."""

    layer: int
    kind: str
    number: int = 0

    @property
    def name(self) -> str:
        """What follows `past_key_values.` and `present.` in the graph."""
        return f"{self.layer}.{self.kind}{self.number or ''}"

    @property
    def is_attended(self) -> bool:
        return self.kind in ("key", "value")

    @property
    def axes(self) -> dict[int, str]:
        """The names of the dynamic axes."""
        if self.is_attended:
            return {0: "batch", 2: "past"}
        return {0: "batch", 1: "past"} if self.kind == "indexer" else {0: "batch"}

    def read(self, cache: Any) -> Any:
        layer = cache.layers[self.layer]
        if self.is_attended:
            return getattr(layer, f"{self.kind}s", None)
        if self.kind == "indexer":
            return getattr(layer, "compressed_states", {}).get(self.kind)
        return getattr(layer, f"{self.kind}_states")[self.number]

    def write(self, cache: Any, tensor: Any) -> None:
        layer = cache.layers[self.layer]
        if self.is_attended:
            setattr(layer, f"{self.kind}s", tensor)
            layer.is_initialized = True
        elif self.kind == "indexer":
            layer.compressed_states[self.kind] = tensor
        else:
            getattr(layer, f"{self.kind}_states")[self.number] = tensor


def empty(config: Any, past: Any = 0) -> Any:
    """The cache that transformers would make for `config`, but with windowed layers keeping their whole history."""
    cache = transformers.DynamicCache(config=config)
    cache.layers = [_exportable_layer(layer, config, past) for layer in cache.layers]
    return cache


def _exportable_layer(layer: Any, config: Any, past: Any) -> Any:
    match type(layer):
        case cache_utils.DynamicLayer | cache_utils.DynamicSlidingWindowLayer:
            return cache_utils.DynamicLayer()
        case cache_utils.DynamicCompressedLayer:
            return _IndexedLayer()
        case cache_utils.LinearAttentionLayer:
            return StateLayer(layer.number_of_states, past)
        case (
            cache_utils.LinearAttentionAndFullAttentionLayer | cache_utils.LinearAttentionAndSlidingWindowAttentionLayer
        ):
            return _HybridLayer(layer.number_of_states, past)
        case cache_utils.DummyLayer:
            return layer
    raise ExportError(
        f"{config.model_type} caches more than keys, values, index keys and recurrent states "
        f"(in a {type(layer).__name__}), and only those can be exported"
    )


def filled_slots(cache: Any) -> list[Slot]:
    slots = []
    for index, layer in enumerate(cache.layers):
        numbers = range(getattr(layer, "number_of_states", 0))
        slots += [Slot(index, kind, number) for kind in ("conv", "recurrent") for number in numbers]
        slots += [Slot(index, kind) for kind in ("key", "value", "indexer")]
    return [slot for slot in slots if isinstance(slot.read(cache), torch.Tensor)]


def assemble(config: Any, slots: Sequence[Slot], tensors: Sequence[Any]) -> Any:
    filled = dict(zip(slots, tensors, strict=True))
    past = next(tensor.shape[2] for slot, tensor in filled.items() if slot.is_attended)
    cache = empty(config, past)
    for slot, tensor in filled.items():
        slot.write(cache, tensor)
    return cache


def arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The cache under the name that this model gives it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}
