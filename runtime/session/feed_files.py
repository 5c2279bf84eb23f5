"""Feeds from .npz, .npy and JSON files. A file is known by its contents, whatever its name."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph.interface import Interface, step_feeds
from runtime.io.text_files import decoded
from runtime.session.feeds import as_type

_FORMS = "write one array for each input with numpy.savez or as a JSON object, or a single one with numpy.save"


def read_feeds(path: Path, model: ir.Model, interface: Interface | None = None) -> dict[str, Any]:
    """A single array feeds the only input or, as token ids, a first step whose other inputs are built."""
    try:
        found = _contents(path)
    except (ValueError, OSError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FeedError(f"cannot read feeds from {path}: {error}; {_FORMS}") from error
    inputs = {value.name or "": value for value in model.graph.inputs}
    if isinstance(found, dict):
        return {name: _typed(inputs[name], given) if name in inputs else given for name, given in found.items()}
    if len(inputs) == 1:
        return {name: _typed(value, found) for name, value in inputs.items()}
    interface = interface or Interface.read_if_stored(model)
    if interface is None or interface.obstacle():
        raise FeedError(f"{path} holds one array, and the model has {len(inputs)} inputs; {_FORMS}")
    tokens = np.atleast_2d(_typed(inputs[interface.named("tokens")[0]], found))
    if tokens.ndim != 2 or not tokens.size:
        raise FeedError(f"{path} has shape {list(tokens.shape)}; token ids are [tokens] or [batch, tokens]")
    return step_feeds(model, interface, tokens, np.ones(tokens.shape, bool), {})


def _contents(path: Path) -> Any:
    raw = path.read_bytes()
    if raw.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(raw))
    if raw.startswith(b"PK"):
        with np.load(io.BytesIO(raw)) as archive:
            return {name: archive[name] for name in archive.files}
    return json.loads(decoded(raw, "it"))


def _typed(value: ir.Value, given: Any) -> Any:
    if not isinstance(value.type, ir.TensorType):
        return given
    if isinstance(given, np.ndarray):  # NumPy's format has no bfloat16, which it stores as raw bytes
        raw = given.dtype == "V2" and value.dtype == ir.DataType.BFLOAT16
        return as_type(value, given.view(value.type.dtype.numpy()) if raw else given)
    array = as_type(value, given)
    if array.size or value.shape is None:
        return array
    rest = [dim if isinstance(dim, int) else 0 for dim in value.shape[array.ndim :]]  # which an empty list cannot spell
    return array.reshape(*array.shape, *rest)
