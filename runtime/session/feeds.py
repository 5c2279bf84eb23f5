"""The checks on what callers feed, and on the outputs that they ask for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device
from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.memory import DeviceArray
from runtime.graph.fixed_defaults import FixedDefault
from runtime.graph.inference import declared_dims

_MAX_LISTED_NAMES = 6
INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)  # a run checks such feeds on the host
RUN_ERRORS = (FeedError, ModelError, BackendError)  # which an empty feed may cause


def listed(names: Sequence[str | None]) -> str:
    text = ", ".join(map(str, names[:_MAX_LISTED_NAMES]))
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text


def pick_outputs(graph: ir.Graph, names: Sequence[str] | None) -> list[ir.Value]:
    """The named outputs, or all of them."""
    known = {value.name: value for value in graph.outputs}
    if isinstance(names, str):
        raise FeedError(f"output names are a list or None, such as [{names!r}]")
    for name in names or ():
        if name not in known:
            raise FeedError(f"the model has no output {name!r}; it has {listed(list(known))}")
    return [known[name] for name in names] if names else list(graph.outputs)


def check_feeds(graph: ir.Graph, feeds: Mapping[str, Any]) -> dict[ir.Value, Any]:
    """Each input's feed, in the input's type. Raises `FeedError` if a name, a type or a shape does not fit."""
    if not isinstance(feeds, Mapping):
        raise FeedError(f"feeds are a dict from input names to arrays, not {type(feeds).__name__}")
    names = [value.name for value in graph.inputs]
    if unknown := [name for name in feeds if name not in names]:
        raise FeedError(f"the model has no input {unknown[0]!r}; it has {listed(names)}")
    feeds = dict(feeds)
    for value in graph.inputs:
        if value.const_value is not None and value.name not in feeds:
            feeds[value.name or ""] = value.const_value.numpy()
    if missing := [name for name in names if name not in feeds]:
        raise FeedError(f"these inputs are not fed: {listed(missing)}")
    return {value: _checked(value, feeds[value.name or ""]) for value in graph.inputs}


def without_fixed_defaults(
    fixed: Mapping[str, FixedDefault], feeds: Mapping[str, Any], device: Device | None
) -> dict[str, Any]:
    """The other feeds. Raises `FeedError` unless each fixed default is fed the value that the compiler relied on."""
    for name in [name for name in fixed if name in feeds]:
        value = ir.Value(name=name, type=ir.TensorType(fixed[name].dtype))
        feed = feeds[name]
        if not fixed[name].is_held_by(as_type(value, feed.read(device) if isinstance(feed, DeviceArray) else feed)):
            raise FeedError(
                f"input {name!r} is fed another value than its default, which was taken as a constant to fuse the "
                "model; change the default in the original model and optimize it again, or run the original"
            )
    return {name: feed for name, feed in feeds.items() if name not in fixed}


def blame_empty_feeds(feeds: Mapping[ir.Value, Any], error: Exception) -> None:
    """If a run failed on an empty batch or sequence, raise an error that says so. A KV cache is not to blame."""
    for index, (value, feed) in enumerate(feeds.items()):
        shape = list(getattr(feed, "shape", ()))
        may_be_cache = index > 0 and value.dtype is not None and not value.dtype.is_integer()
        if 0 in (shape[:1] if may_be_cache else shape):
            raise FeedError(f"input {value.name!r} has shape {shape}, so it is empty, and {error}") from error


def as_type(value: ir.Value, feed: Any) -> np.ndarray:
    """`feed` in the input's type, if that keeps every value. Python's own floats have no type, so they are rounded."""
    try:
        array = np.asarray(feed)
    except (TypeError, ValueError) as error:
        raise FeedError(f"input {value.name!r} is not an array that this backend can read: {error}") from error
    if value.dtype is None or value.dtype.is_string():
        return array
    wanted = value.dtype.numpy()
    if array.dtype == wanted:
        return array
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise FeedError(f"input {value.name!r} must hold numbers, as the model takes {wanted}")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
        if value.dtype.is_floating_point() and type(feed) in (list, tuple, int, float):
            kept = np.isfinite(cast) == np.isfinite(array)
        else:  # the sign too, as a wrapped integer survives the way back
            kept = (cast.astype(array.dtype) == array) & ((cast < 0) == (array < 0))
            kept |= np.isnan(cast) & np.isnan(array)
    if not kept.all():
        raise FeedError(
            f"input {value.name!r} is {array.dtype}, and the model takes {wanted}, which cannot hold "
            f"{array[~kept].flat[0]}; convert it with astype"
        )
    return cast


def _checked(value: ir.Value, feed: Any) -> Any:
    if not isinstance(value.type, ir.TensorType):
        return feed
    array = feed
    if not isinstance(feed, DeviceArray):
        array = as_type(value, feed)
    elif array.dtype != value.type.dtype.numpy():  # an array on the device is never converted
        wanted = value.type.dtype.numpy()
        raise FeedError(f"input {value.name!r} is {array.dtype}, and the model takes {wanted}; convert it with astype")
    dims = declared_dims(value)
    if value.shape is not None and not _fits(array.shape, dims):
        raise FeedError(f"input {value.name!r} has shape {list(array.shape)}, and the model takes {dims}")
    return array


def _fits(shape: Sequence[int], dims: Sequence[int | str]) -> bool:
    """A named dimension takes any size."""
    if len(shape) != len(dims):
        return False
    return all(isinstance(dim, str) or dim == size for dim, size in zip(dims, shape, strict=True))
