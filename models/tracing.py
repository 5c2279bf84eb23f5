"""Run PyTorch's ONNX exporter on a transformers model, with dynamic shapes and the cache as inputs and outputs."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
import transformers

from models.errors import ExportError

OPSET = 18
# Distinct and above 1, so that the exporter specialises none of them.
BATCH, LENGTH, PAST = 2, 3, 5


class _Flat(torch.nn.Module):
    """Tensors in, tensors out. The outputs of the `taps` modules follow the model's own."""

    def __init__(self, model: Any, names: Sequence[str], taps: Sequence[Any]) -> None:
        super().__init__()
        self.model, self.names, self.taps = model, tuple(names), tuple(taps)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inputs, past = dict(zip(self.names, tensors, strict=False)), tensors[len(self.names) :]
        if not past:
            return (self.model(**inputs)[0],)
        cache = transformers.DynamicCache()  # without a config, windowed layers keep their whole history
        for index, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key[:, :, :0], value[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = key, value
        tapped: list[Any] = []
        hooks = [tap.register_forward_hook(lambda _module, _inputs, out: tapped.append(out)) for tap in self.taps]
        logits = self.model(**inputs, **_cache_arguments(self.model, cache)).logits
        for hook in hooks:
            hook.remove()
        return (logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values)), *tapped)


def _cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The cache under the name that this release of transformers gives it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def _example_cache(model: Any) -> list[Any]:
    """Keys and values of a short prompt, layer by layer."""
    if any(
        kind not in ("full_attention", "sliding_attention") for kind in getattr(model.config, "layer_types", None) or ()
    ):
        raise ExportError(
            f"{model.config.model_type} has layers whose state is not a key-value cache; export it yourself"
        )
    cache = transformers.DynamicCache()
    with torch.no_grad(), _quiet():
        model(input_ids=torch.ones(BATCH, PAST, dtype=torch.long), **_cache_arguments(model, cache))
    return [tensor.clone() for layer in cache.layers for tensor in (layer.keys, layer.values)]


@contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def trace(model: Any, *, decoder: bool, taps: Sequence[Any] = ()) -> ir.Model:
    """Export `model`. Each module in `taps` adds an output named `tap.N`."""
    tokens = {0: "batch", 1: "sequence"}
    cache = _example_cache(model) if decoder else []
    past = PAST if decoder else 0
    inputs = {
        "input_ids": (torch.ones(BATCH, LENGTH, dtype=torch.long), tokens),
        "attention_mask": (torch.ones(BATCH, past + LENGTH).long(), {0: "batch", 1: "total"} if decoder else tokens),
    }
    accepted = inspect.signature(model.forward).parameters
    if decoder and "position_ids" in accepted:
        inputs["position_ids"] = (torch.arange(past, past + LENGTH).repeat(BATCH, 1), tokens)
    if not decoder and "token_type_ids" in accepted:
        inputs["token_type_ids"] = (torch.zeros(BATCH, LENGTH, dtype=torch.long), tokens)
    flat = _Flat(model, list(inputs), taps).eval()
    slots = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(cache))]
    inputs |= {f"past_key_values.{slot}": (t, {0: "batch", 2: "past"}) for slot, t in zip(slots, cache, strict=True)}
    outputs = ["logits" if decoder else "last_hidden_state", *(f"present.{slot}" for slot in slots)]
    try:
        with _quiet():
            program = torch.onnx.export(
                flat,
                tuple(tensor for tensor, _ in inputs.values()),
                input_names=list(inputs),
                output_names=outputs + [f"tap.{index}" for index in range(len(taps))],
                dynamic_shapes=(tuple(axes for _, axes in inputs.values()),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ExportError(f"PyTorch cannot export this {model.config.model_type} model: {cause}") from error
    _strip_debug_info(program.model)
    return program.model


def _strip_debug_info(model: ir.Model) -> None:
    """Remove the exporter's stack traces, which hold local paths."""
    graph = model.graph
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            value.metadata_props.clear()
