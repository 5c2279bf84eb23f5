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
    shape = port_shape(interface.inputs[interface.named("tokens")[0]], lengths(batch, length, 0))
    return np.random.default_rng(seed).integers(0, interface.vocabulary or 2, shape[-2:])


def sample_feeds(model: ir.Model, interface: Interface | None = None) -> dict[str, np.ndarray]:
    """A short seeded prompt if the inputs' purposes are known, and else seeded numbers of the declared shapes."""
    interface = interface or Interface.read_if_stored(model)
    if interface is not None and interface.obstacle() is None:
        tokens = sample_tokens(interface, 1, _SAMPLE_LENGTH, 0)
        return step_feeds(model, interface, tokens, np.ones(tokens.shape, bool), {})
    random, feeds = np.random.default_rng(0), {}
    for value in model.graph.inputs:
        if value.dtype is None or value.shape is None:
            raise FeedError(f"input {value.name!r} has no declared shape; pass feeds with --inputs")
        shape = [
            dim if isinstance(dim, int) else _SAMPLE_LENGTH if axis else 1
            for axis, dim in enumerate(declared_dims(value))
        ]
        array = random.standard_normal(shape) if value.dtype.is_floating_point() else np.ones(shape)
        feeds[value.name or ""] = np.asarray(array).astype(value.dtype.numpy())
    return feeds
