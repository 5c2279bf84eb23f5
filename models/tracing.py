"""Run PyTorch's ONNX exporter on a transformers model, with dynamic shapes and the cache as inputs and outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from models import cache, experts, hybrid, indexers, ngrams, rotary
from models.errors import ExportError, first_line, root_cause
from models.rehearsal import example_cache, quiet_inference
from models.repetition import find_twins
from models.stamping import marked, stamp
from models.weights import Weights
from models.widening import widen

OPSET = 18
# Distinct and above 1, so that the exporter specialises none of them. Lengths count blocks, if tokens are pooled.
BATCH, LENGTH, PAST = 2, 3, 5

# By name, an example and the names of its dynamic axes.
Inputs = dict[str, tuple[Any, dict[int, str]]]
Call = Callable[[dict[str, Any]], Sequence[Any]]  # from the inputs by name to the outputs


class _Flat(torch.nn.Module):
    """Tensors in, tensors out."""

    def __init__(self, model: Any, names: Sequence[str], call: Call) -> None:
        super().__init__()
        self.model, self.names, self.call = model, tuple(names), call

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.call(dict(zip(self.names, tensors, strict=True))))


def trace(model: Any, *, decoder: bool) -> ir.Model:
    """Export `model`. Its weights are read only when the result is saved."""
    with ExitStack() as stack:
        for part in (hybrid, rotary, experts, indexers, ngrams):
            stack.enter_context(part.exportable(model))
        block = indexers.largest_block(model.config)
        states = example_cache(model, BATCH, PAST * block) if decoder else {}
        inputs = _token_inputs(model, decoder, block)
        for slot, example in states.items():
            inputs[f"past_key_values.{slot.name}"] = (example, slot.axes)
        outputs = ["logits" if decoder else "last_hidden_state", *(f"present.{slot.name}" for slot in states)]
        call = partial(_step, model, list(states)) if decoder else lambda given: model(**given)[:1]
        return trace_call(model, call, inputs, outputs, slots=list(states))


def _step(model: Any, slots: Sequence[cache.Slot], given: dict[str, Any]) -> list[Any]:
    state = cache.assemble(model.config, slots, [given.pop(f"past_key_values.{slot.name}") for slot in slots])
    logits = model(**given, **cache.arguments(model, state)).logits
    return [logits, *(slot.read(state) for slot in slots)]


def trace_call(
    model: Any, call: Call, inputs: Inputs, outputs: list[str], *, slots: Sequence[cache.Slot] | None
) -> ir.Model:
    """Export one way to call `model`. Layers that repeat are traced once if `slots` lists all that its cache holds."""
    flat = _Flat(model, list(inputs), call).eval()
    with quiet_inference():
        twins = []
        if slots is not None:
            twins = find_twins(model, slots, lambda: flat(*(tensor.clone() for tensor, _ in inputs.values())))
        with marked(twins):
            program = _export(flat, inputs, outputs)
        _refuse_fixed_sizes(program.model.graph, inputs, model.config.model_type)
        weights = Weights(program.model.graph, flat)
        program.optimize()
    strip_debug_info(program.model)
    stamp(program.model.graph, twins, {twin.layer: weights.of(twin.layer) for twin in twins})
    weights.restore()
    widen(program.model.graph)
    return program.model


def _token_inputs(model: Any, decoder: bool, block: int) -> Inputs:
    tokens = {0: "batch", 1: "sequence"}
    length = LENGTH * block
    past = PAST * block if decoder else 0
    inputs = {
        "input_ids": (torch.ones(BATCH, length, dtype=torch.long), tokens),
        "attention_mask": (torch.ones(BATCH, past + length).long(), {0: "batch", 1: "total"} if decoder else tokens),
    }
    accepted = inspect.signature(model.forward).parameters
    if decoder and "position_ids" in accepted:
        inputs["position_ids"] = (torch.arange(past, past + length).repeat(BATCH, 1), tokens)
    if not decoder and "token_type_ids" in accepted:
        inputs["token_type_ids"] = (torch.zeros(BATCH, length, dtype=torch.long), tokens)
    return inputs


def _export(flat: _Flat, inputs: Inputs, outputs: list[str]) -> Any:
    try:
        return torch.onnx.export(
            flat,
            tuple(tensor for tensor, _ in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple(axes for _, axes in inputs.values()),),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(root_cause(error))
        raise ExportError(f"PyTorch cannot export this {flat.model.config.model_type} model: {cause}") from error


def _refuse_fixed_sizes(graph: ir.Graph, inputs: Inputs, family: str) -> None:
    """PyTorch fixes an axis without a word when Python code loops over it."""
    for port, (_, axes) in zip(graph.inputs, inputs.values(), strict=True):
        for axis, name in axes.items():
            if port.shape is not None and port.shape.is_static(axis):
                raise ExportError(f"the code of {family} can be traced only for one size of the {name!r} axis")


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
