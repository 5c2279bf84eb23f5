"""A decoder's cache as a flat list of tensors, two for each layer."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from models import hybrid
from models.errors import ExportError, first_line

_ATTENTION_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Slot:
    """A tensor of the cache. `name` follows `past_key_values.` and `present.` in the graph."""

    name: str
    example: Any
    axes: dict[int, str]


def example_slots(model: Any, batch: int, past: int) -> list[Slot]:
    """The cache after `past` tokens, layer by layer."""
    config = model.config
    recurrent = _recurrent_layers(config)
    if recurrent:
        shape = (batch, config.num_key_value_heads, past, config.head_dim)
        pairs = [
            hybrid.empty_state(config, batch, model.dtype)
            if index in recurrent
            else (torch.zeros(shape, dtype=model.dtype), torch.zeros(shape, dtype=model.dtype))
            for index in range(config.num_hidden_layers)
        ]
    else:
        pairs = _keys_and_values(model, batch, past)
    slots = []
    for index, pair in enumerate(pairs):
        kinds = ("conv", "recurrent") if index in recurrent else ("key", "value")
        axes = {0: "batch"} if index in recurrent else {0: "batch", 2: "past"}
        slots += [Slot(f"{index}.{kind}", tensor, axes) for kind, tensor in zip(kinds, pair, strict=True)]
    return slots


def _recurrent_layers(config: Any) -> list[int]:
    kinds = getattr(config, "layer_types", None) or ()
    known = (*_ATTENTION_TYPES, hybrid.LAYER_TYPE) if config.model_type in hybrid.FAMILIES else _ATTENTION_TYPES
    if any(kind not in known for kind in kinds):
        raise _unknown_state(config)
    recurrent = [index for index, kind in enumerate(kinds) if kind == hybrid.LAYER_TYPE]
    if recurrent and len(recurrent) == len(kinds):
        raise ExportError(f"this {config.model_type} model has no attention layer, and exporting needs at least one")
    return recurrent


def _unknown_state(config: Any) -> ExportError:
    return ExportError(
        f"{config.model_type} has layers whose state is not a key-value cache; "
        "of such models, only Qwen3.5 and Qwen3-Next can be exported"
    )


def _keys_and_values(model: Any, batch: int, past: int) -> list[tuple[Any, Any]]:
    if getattr(model, "_is_stateful", False):
        raise _unknown_state(model.config)
    cache = transformers.DynamicCache()
    try:
        with torch.no_grad():
            model(input_ids=torch.ones(batch, past, dtype=torch.long), **arguments(model, cache))
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise ExportError(
            f"{model.config.model_type} does not run on a key-value cache: {first_line(error)}"
        ) from error
    if not cache.layers:
        raise _unknown_state(model.config)
    return [(layer.keys.clone(), layer.values.clone()) for layer in cache.layers]


def arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The cache under the name that this release of transformers gives it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def assemble(config: Any, tensors: Sequence[Any]) -> Any:
    recurrent = _recurrent_layers(config)
    pairs = list(zip(tensors[::2], tensors[1::2], strict=True))
    past = next(key.shape[2] for index, (key, _) in enumerate(pairs) if index not in recurrent)
    cache = transformers.DynamicCache()  # without a config, windowed layers keep their whole history
    for index, (first, second) in enumerate(pairs):
        if index in recurrent:
            cache.layers.append(hybrid.StateLayer(first, second, past))
        else:
            cache.update(first[:, :, :0], second[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = first, second
    return cache


def flatten(cache: Any) -> list[Any]:
    tensors = []
    for layer in cache.layers:
        if isinstance(layer, hybrid.StateLayer):
            tensors += [layer.conv_states[0], layer.recurrent_states[0]]
        else:
            tensors += [layer.keys, layer.values]
    return tensors
