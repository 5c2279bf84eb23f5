"""A decoder's cache as a flat list of tensors: whatever transformers' cache object holds once the model has run."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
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


class _GrowingLayer(cache_utils.DynamicLayer):
    """Values that are the keys themselves, as in DeepSeek-V4, are not kept a second time."""

    keys: Any
    is_initialized: bool

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if value_states is not key_states:
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys = torch.cat([self.keys, key_states], dim=2) if self.is_initialized else key_states
        self.is_initialized = True
        return self.keys, self.keys


class _CompressedLayer(_GrowingLayer, cache_utils.DynamicCompressedLayer):
    """Keys and values, and named streams with a row for each token or for each block of real tokens.

    A stream's tail holds the tokens that the next block is pooled from.
    """

    def update_compressed_states(
        self, rows: Any, counts: Any, tokens: int, block: int, name: str, tail: Any, *_: Any
    ) -> Any:
        past = self.compressed_states.get(name)
        if past is not None and tail is None:
            rows = torch.cat([past, rows], dim=1)
        elif past is not None:
            rows = _with_blocks(
                past, rows, counts[:, -tokens - 1 : -tokens] // block, (self.get_seq_length() + block - 1) // block
            )
        self.compressed_states[name] = rows
        self.compression_tails[name] = tail
        return rows


def _with_blocks(past: Any, rows: Any, full: Any, blocks: int) -> Any:
    """`rows` follow each request's `full` blocks, so the first replaces the one that was open."""
    grown = torch.nn.functional.pad(past, (0, 0, 0, blocks - past.shape[1]))
    return grown.index_put((torch.arange(rows.shape[0]).unsqueeze(1), full + torch.arange(rows.shape[1])), rows)


@dataclass(frozen=True)
class Slot:
    """A tensor of the cache: the layer's attribute `field`, or the entry `entry` of that."""

    layer: int
    kind: str
    field: str
    entry: int | str | None = None
    in_blocks: bool = False

    @property
    def name(self) -> str:
        """What follows `past_key_values.` and `present.` in the graph."""
        return f"{self.layer}.{self.kind}"

    @property
    def is_attended(self) -> bool:
        return self.entry is None

    @property
    def axes(self) -> dict[int, str]:
        """The names of the dynamic axes."""
        if self.is_attended:
            return {0: "batch", 2: "past"}
        if self.field == "compressed_states":
            return {0: "batch", 1: f"blocks{self.layer}" if self.in_blocks else "past"}
        return {0: "batch"}

    def read(self, cache: Any) -> Any:
        held: Any = getattr(cache.layers[self.layer], self.field, None)
        return held if self.is_attended else held.get(self.entry)

    def write(self, cache: Any, tensor: Any) -> None:
        layer = cache.layers[self.layer]
        if self.is_attended:
            setattr(layer, self.field, tensor)
            layer.is_initialized = True
        else:
            getattr(layer, self.field)[self.entry] = tensor


def empty(config: Any, past: Any = 0) -> Any:
    """The cache that transformers would make for `config`, but with windowed layers keeping their whole history."""
    cache = transformers.DynamicCache(config=config)
    cache.layers = [_exportable_layer(layer, config, past) for layer in cache.layers]
    return cache


def _exportable_layer(layer: Any, config: Any, past: Any) -> Any:
    match type(layer):
        case cache_utils.DynamicLayer | cache_utils.DynamicSlidingWindowLayer:
            return _GrowingLayer()
        case cache_utils.DynamicCompressedLayer | cache_utils.DynamicSlidingWindowCompressedLayer:
            return _CompressedLayer()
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
    slots = [slot for index, layer in enumerate(cache.layers) for slot in _slots_of(layer, index)]
    return [slot for slot in slots if isinstance(slot.read(cache), torch.Tensor)]


def _slots_of(layer: Any, index: int) -> Iterator[Slot]:
    for kind in ("conv", "recurrent"):
        for number in range(getattr(layer, "number_of_states", 0)):
            yield Slot(index, f"{kind}{number or ''}", f"{kind}_states", number)
    yield Slot(index, "key", "keys")
    yield Slot(index, "value", "values")
    for name, tail in getattr(layer, "compression_tails", {}).items():
        yield Slot(index, name, "compressed_states", name, in_blocks=tail is not None)
        yield Slot(index, f"{name}_tail", "compression_tails", name)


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
