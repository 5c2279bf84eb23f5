"""Seeded feeds for one step of any model, whether or not the purposes of its inputs are known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph.inference import declared_dims
from runtime.graph.interface import BATCH, PAST, SEQUENCE, TOTAL, Interface, Port, lengths, port_shape, step_feeds

Arrays = dict[str, np.ndarray]
_ACTIVATION_RANGE = 0.5  # small enough that a recurrence on such numbers stays finite for a while


class FeedMaker:
    def __init__(self, model: ir.Model, interface: Interface) -> None:
        self._model = model
        self.inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
        for name, value in self.inputs.items():
            if not isinstance(value.type, ir.TensorType) or value.shape is None:
                raise FeedError(f"input {name!r} has no declared shape; pass feeds with --inputs")
        self.interface = _with_every_dimension(_without_false_state(interface, self.inputs), self.inputs)

    def named(self, *roles: str) -> list[str]:
        """The inputs that must be fed and have one of these roles."""
        return [name for name in self.inputs if self.interface.inputs[name].role in roles]

    def dtype(self, name: str) -> ir.DataType:
        return self.inputs[name].dtype or ir.DataType.UNDEFINED

    def is_float(self, name: str) -> bool:
        return self.dtype(name).is_floating_point()

    def sizes(self, batch: int, length: int) -> tuple[int, int]:
        """The batch and the length of a step: those that are asked for, unless the token ids fix them."""
        for name in self.interface.named("tokens")[:1]:
            shape = port_shape(self.interface.inputs[name], lengths(batch, length, 0))
            batch, length = (1, 1, *shape)[-2:]
        return batch, length

    def tokens(self, batch: int, length: int, random: np.random.Generator) -> np.ndarray:
        return random.integers(0, self.interface.vocabulary or 2, self.sizes(batch, length))

    def step(self, tokens: np.ndarray, mask: np.ndarray, state: Arrays, random: np.random.Generator) -> Arrays:
        """As `step_feeds`. An input of unknown purpose holds seeded floats, or else ones."""
        feeds = step_feeds(self._model, self.interface, tokens, mask, state)
        for name in self.named("unknown"):
            if self.is_float(name):
                feeds[name][...] = random.uniform(-_ACTIVATION_RANGE, _ACTIVATION_RANGE, feeds[name].shape)
            else:
                feeds[name][...] = 1
        return feeds


def _without_false_state(interface: Interface, inputs: Mapping[str, ir.Value]) -> Interface:
    """An input that is as long as the activations is no cache, although it may look like one. It is never empty."""
    if interface.named("tokens"):
        return interface
    activations = [inputs[name] for name in interface.named("unknown") if name in inputs]
    names = {dim for value in activations for dim in declared_dims(value)[1:] if isinstance(dim, str)}
    ports = dict(interface.inputs)
    for name, value in inputs.items():
        port = ports[name]
        if port.grows and not names.isdisjoint(declared_dims(value)):
            ports[name] = Port("unknown", tuple(dim if isinstance(dim, int) else None for dim in port.shape))
    symbols = {name: meaning for name, meaning in interface.symbols.items() if PAST not in meaning}
    return replace(interface, inputs=ports, symbols=symbols)


def _with_every_dimension(interface: Interface, inputs: Mapping[str, ir.Value]) -> Interface:
    """Guess the dimensions that are not known: from others of the same name, and else from their places."""
    meanings = dict(interface.symbols)
    ports = {}
    for name, value in inputs.items():
        port = interface.inputs[name]
        shape: list[int | str | None] = []
        for known, declared in zip(port.shape, declared_dims(value), strict=True):
            if known is None:
                known = meanings.setdefault(str(declared), _meaning_after(shape))
            shape.append(known)
        ports[name] = replace(port, shape=tuple(shape))
    return replace(interface, inputs=interface.inputs | ports)


def _meaning_after(earlier_dims: list[int | str | None]) -> str:
    if not earlier_dims:
        return BATCH
    return TOTAL if SEQUENCE in earlier_dims else SEQUENCE
