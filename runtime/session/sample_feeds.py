"""Sample feeds, for when none are given."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph.inference import declared_dims
from runtime.graph.interface import Interface, lengths, port_shape, step_feeds

_SAMPLE_LENGTH = 8


def sample_tokens(interface: Interface, batch: int, length: int, seed: int) -> np.ndarray:
    """Seeded token ids, of the model's own size where that is fixed."""
    token_port = interface.inputs[interface.named("tokens")[0]]
    shape = port_shape(token_port, lengths(batch, length, 0))
    return np.random.default_rng(seed).integers(0, interface.vocabulary or 2, shape[-2:])


def sample_feeds(model: ir.Model, interface: Interface | None = None) -> dict[str, np.ndarray]:
    """A short seeded prompt if the inputs' purposes are known, and else seeded numbers of the declared shapes."""
    interface = interface or Interface.read_if_stored(model)
    if interface is not None and interface.obstacle() is None:
        tokens = sample_tokens(interface, batch=1, length=_SAMPLE_LENGTH, seed=0)
        return step_feeds(model, interface, tokens, np.ones(tokens.shape, bool), {})
    random = np.random.default_rng(0)
    feeds = {}
    for value in model.graph.inputs:
        if value.dtype is None or value.shape is None:
            raise FeedError(f"input {value.name!r} has no declared shape; pass feeds with --inputs")
        shape = _sample_shape(value)
        array = random.standard_normal(shape) if value.dtype.is_floating_point() else np.ones(shape)
        feeds[value.name or ""] = np.asarray(array).astype(value.dtype.numpy())
    return feeds


def _sample_shape(value: ir.Value) -> list[int]:
    shape = []
    for axis, dim in enumerate(declared_dims(value)):
        if isinstance(dim, int):
            shape.append(dim)
        elif axis == 0:  # likely the batch
            shape.append(1)
        else:
            shape.append(_SAMPLE_LENGTH)
    return shape
