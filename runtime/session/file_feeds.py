"""From the contents of a feed file to feeds of the types and names that a model takes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph.interface import Interface, step_feeds
from runtime.io.feed_files import FORMAT_HINT, read_feed_file
from runtime.session.feeds import as_type


def read_feeds(path: Path, model: ir.Model, interface: Interface | None = None) -> dict[str, Any]:
    """A single array feeds the only input or, as token ids, a first step whose other inputs are built."""
    contents = read_feed_file(path)
    inputs = {value.name or "": value for value in model.graph.inputs}
    if isinstance(contents, dict):
        # An unknown name is kept, so that `check_feeds` reports it.
        return {name: _typed(inputs[name], feed) if name in inputs else feed for name, feed in contents.items()}
    if len(inputs) == 1:
        return {name: _typed(value, contents) for name, value in inputs.items()}
    interface = interface or Interface.read_if_stored(model)
    if interface is None or interface.obstacle():
        raise FeedError(f"{path} holds one array, and the model has {len(inputs)} inputs; {FORMAT_HINT}")
    token_input = inputs[interface.named("tokens")[0]]
    tokens = np.atleast_2d(_typed(token_input, contents))
    if tokens.ndim != 2 or not tokens.size:
        raise FeedError(f"{path} has shape {list(tokens.shape)}; token ids are [tokens] or [batch, tokens]")
    return step_feeds(model, interface, tokens, np.ones(tokens.shape, bool), {})


def _typed(value: ir.Value, feed: Any) -> Any:
    """An array from a NumPy file, or nested lists from JSON, in the type of the input `value`."""
    if not isinstance(value.type, ir.TensorType):
        return feed
    if isinstance(feed, np.ndarray):
        if feed.dtype == "V2" and value.dtype == ir.DataType.BFLOAT16:  # NumPy's format stores bfloat16 as raw bytes
            feed = feed.view(value.type.dtype.numpy())
        return as_type(value, feed)
    array = as_type(value, feed)
    if array.size or value.shape is None:
        return array
    # An empty list cannot spell the dimensions inside it.
    inner_dims = [dim if isinstance(dim, int) else 0 for dim in value.shape[array.ndim :]]
    return array.reshape(*array.shape, *inner_dims)
