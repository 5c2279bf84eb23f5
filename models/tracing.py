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

from models import cache, hybrid, rotary
from models.errors import ExportError, first_line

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
        state = cache.assemble(self.model.config, past)
        tapped: list[Any] = []
        hooks = [tap.register_forward_hook(lambda _module, _inputs, out: tapped.append(out)) for tap in self.taps]
        logits = self.model(**inputs, **cache.arguments(self.model, state)).logits
        for hook in hooks:
            hook.remove()
        return (logits, *cache.flatten(state), *tapped)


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
    with _quiet():
        slots = cache.example_slots(model, BATCH, PAST) if decoder else []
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
    inputs |= {f"past_key_values.{slot.name}": (slot.example, slot.axes) for slot in slots}
    outputs = ["logits" if decoder else "last_hidden_state", *(f"present.{slot.name}" for slot in slots)]
    try:
        with _quiet(), hybrid.exportable(model), rotary.exportable(model):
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
        cause = first_line(error.__cause__ or error)
        raise ExportError(f"PyTorch cannot export this {model.config.model_type} model: {cause}") from error
    strip_debug_info(program.model)
    return program.model


def strip_debug_info(model: ir.Model) -> None:
    """Remove the exporter's stack traces, which hold local paths."""
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values()):
            value.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            value.metadata_props.clear()
