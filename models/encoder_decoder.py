"""Export an encoder-decoder, such as T5 or Whisper, in the three files and with the names that optimum reads."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from models.cache import Slot, filled_slots
from models.rehearsal import without_data
from models.tracing import BATCH, LENGTH, PAST, Inputs, trace_call

ENCODER_FILE = "encoder_model.onnx"
_SOURCE_LENGTH = 7  # unlike the other lengths of the examples
_SOURCE_AXES = {0: "batch", 1: "source"}


def reads_speech(config: Any) -> bool:
    return config.model_type == "whisper"


def trace_files(model: Any) -> Iterator[tuple[str, ir.Model]]:
    """The decoder's first call also projects the encoder's states to keys and values. Later calls are fed those."""
    sources = _encoder_inputs(model)
    encode = partial(_encode, model)
    yield ENCODER_FILE, trace_call(model, encode, sources, ["last_hidden_state"], slots=None)

    tokens: Inputs = {"input_ids": (torch.ones(BATCH, LENGTH, dtype=torch.long), {0: "batch", 1: "sequence"})}
    if "attention_mask" in sources:
        tokens["encoder_attention_mask"] = (sources["attention_mask"][0], _SOURCE_AXES)
    with without_data(model):
        (states,) = encode(_examples(sources))
        past_tokens = {"input_ids": torch.ones(BATCH, PAST, dtype=torch.long), "encoder_hidden_states": states}
        presents = _decode(model, _examples(tokens) | past_tokens)
    del presents["logits"]
    width = states.shape[-1]

    def zeros(like: Any) -> Any:
        return torch.zeros(like.shape, dtype=like.dtype)

    def decoder(inputs: Inputs, names: list[str]) -> ir.Model:
        outputs = ["logits", *(f"present.{name}" for name in names)]

        def call(given: dict[str, Any]) -> list[Any]:
            results = _decode(model, given, width)
            return [results[name] for name in ("logits", *names)]

        return trace_call(model, call, tokens | inputs, outputs, slots=None)

    yield "decoder_model.onnx", decoder({"encoder_hidden_states": (zeros(states), _SOURCE_AXES)}, list(presents))
    pasts = {
        f"past_key_values.{name}": (zeros(present), {0: "batch", 2: "past" if ".decoder." in name else "source"})
        for name, present in presents.items()
    }
    yield "decoder_with_past_model.onnx", decoder(pasts, [name for name in presents if ".decoder." in name])


def _examples(inputs: Inputs) -> dict[str, Any]:
    return {name: example for name, (example, _) in inputs.items()}


def _encoder_inputs(model: Any) -> Inputs:
    config = model.config
    if reads_speech(config):
        frames = 2 * config.max_source_positions  # its second convolution has a stride of 2
        return {"input_features": (torch.zeros(BATCH, config.num_mel_bins, frames, dtype=model.dtype), {0: "batch"})}
    return {
        name: (torch.ones(BATCH, _SOURCE_LENGTH, dtype=torch.long), {0: "batch", 1: "sequence"})
        for name in ("input_ids", "attention_mask")
    }


def _encode(model: Any, given: dict[str, Any]) -> list[Any]:
    return [model.get_encoder()(**given).last_hidden_state]


def _decode(model: Any, given: dict[str, Any], width: int = 0) -> dict[str, Any]:
    """The logits, and each cached tensor under a name like `0.encoder.key`. The encoder's states are `width` wide."""
    caches = {side: transformers.DynamicCache() for side in ("decoder", "encoder")}
    for name, keys in given.items():
        if name.endswith(".key"):
            _, layer, side, _ = name.split(".")
            caches[side].layers.append(transformers.DynamicLayer())
            Slot(int(layer), "key", "keys").write(caches[side], keys)
            Slot(int(layer), "value", "values").write(caches[side], given[name.removesuffix("key") + "value"])
    states = given.get("encoder_hidden_states")
    if states is None:  # only their shape is read
        keys = caches["encoder"].layers[0].keys
        states = keys.new_zeros(keys.shape[0], keys.shape[2], width)
    logits = model(
        decoder_input_ids=given["input_ids"],
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        attention_mask=given.get("encoder_attention_mask"),
        use_cache=True,
        cache=transformers.EncoderDecoderCache(*caches.values()),
    ).logits
    held = [(slot, side) for side, cache in caches.items() for slot in filled_slots(cache)]
    held.sort(key=lambda each: each[0].layer)
    return {"logits": logits} | {f"{slot.layer}.{side}.{slot.kind}": slot.read(caches[side]) for slot, side in held}
