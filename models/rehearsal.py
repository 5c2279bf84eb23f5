"""Run a model on tensors that have a shape but no data, to learn what it does without the cost of doing it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map

from models import cache, hybrid
from models.errors import ExportError, first_line


@contextmanager
def quiet_inference() -> Iterator[None]:
    """No gradients, and none of the warnings that PyTorch and transformers give about being traced."""
    disabled_before = logging.root.manager.disable
    logging.disable(max(disabled_before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(disabled_before)


@contextmanager
def without_data(model: Any) -> Iterator[None]:
    """The model takes the branches that it takes when exported."""
    with (
        quiet_inference(),
        _left_as_it_is(model),
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True),
        patch.object(torch.compiler, "_is_exporting_flag", True),
        patch.object(torch.compiler, "_is_compiling_flag", True),
        patch.object(hybrid, "scan", _first_step),
        patch.object(torch, "cond", _both_branches),
    ):
        yield


@contextmanager
def _left_as_it_is(model: Any) -> Iterator[None]:
    """Some modules keep what they have computed, such as a rotary table."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(patch.dict(vars(module)))
            stack.enter_context(patch.dict(module._buffers))
        yield


def _first_step(step: Any, state: Any, by_token: list[Any]) -> tuple[Any, Any]:
    """Stands in for `scan`, which takes a second to compile its step."""
    state, output = step(state, [tensor[0] for tensor in by_token])
    return state, torch.stack([output] * len(by_token[0]))


def _both_branches(condition: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
    """Stands in for `torch.cond`."""
    return tree_map(partial(torch.where, torch.as_tensor(condition)), if_true(*operands), if_false(*operands))


def example_cache(model: Any, batch: int, past: int) -> dict[cache.Slot, Any]:
    """Zeros in the shape of each tensor that the model's cache holds after `past` tokens."""
    family = model.config.model_type
    state = cache.empty(model.config)
    if not any(hasattr(layer, "update") for layer in state.layers):
        raise ExportError(f"this {family} model has no attention layer, and exporting needs at least one")
    try:
        with without_data(model):
            tokens = torch.ones(batch, past, dtype=torch.long)
            model(input_ids=tokens, attention_mask=tokens, **cache.arguments(model, state))
            kept = [value for module in model.modules() for value in vars(module).values()]
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ExportError(f"{family} cannot be traced with a cache: {first_line(error)}") from error
    slots = cache.filled_slots(state)
    has_own_state = any(isinstance(value, FakeTensor) and value.shape[:1] == (batch,) for value in kept)
    if has_own_state or (getattr(model, "_is_stateful", False) and all(slot.is_attended for slot in slots)):
        raise ExportError(f"{family} keeps a state outside transformers' cache object, so it cannot be exported")
    if not any(slot.is_attended for slot in slots):
        raise ExportError(f"{family} puts no keys and values in transformers' cache object, so it cannot be exported")
    if any(slot.kind == "recurrent" for slot in slots) and not hybrid.has_known_recurrence(model):
        raise ExportError(f"the recurrence of {family} is neither a gated delta rule nor Mamba-2, the two that export")
    return {slot: torch.zeros(slot.read(state).shape, dtype=slot.read(state).dtype) for slot in slots}
