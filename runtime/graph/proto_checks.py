"""Damage that protobuf's parser lets through, found before the message becomes an `onnx_ir.Model`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

_DTYPES = frozenset(dtype.value for dtype in ir.DataType)
_MAX_ELEMENTS = 1 << 48
_MAX_DIGITS = 18  # of an offset or a length


def damage_in(message: Message) -> str | None:
    """The first fault in `message` or below it."""
    pending = [message]
    while pending:
        current = pending.pop()
        for field, contents in _fields(current):
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                pending += [contents] if isinstance(contents, Message) else contents
            elif field.type == FieldDescriptor.TYPE_STRING and not _is_text(contents):
                return f"a {field.name} is not UTF-8"
        if fault := _own_fault(current):
            return fault
    return None


def _fields(message: Message) -> Iterator[tuple[FieldDescriptor, Any]]:
    """Those that are set, but not a tensor's data, as asking for that copies it."""
    if isinstance(message, onnx.TensorProto):
        for name in ("name", "doc_string", "external_data", "metadata_props"):
            yield message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    else:
        yield from message.ListFields()


def _is_text(contents: Any) -> bool:
    """Protobuf hands over as bytes a string that it cannot decode."""
    if isinstance(contents, str | bytes):
        return isinstance(contents, str)
    return all(isinstance(item, str) for item in contents)


def _own_fault(message: Message) -> str | None:
    if isinstance(message, onnx.TensorProto):
        return _tensor_fault(message)
    if isinstance(message, onnx.TypeProto.Tensor) and message.elem_type not in _DTYPES:
        return f"a value has the unknown type {message.elem_type}"
    if isinstance(message, onnx.AttributeProto) and not message.type:
        return f"attribute {message.name!r} has no type"
    return None


def _tensor_fault(tensor: onnx.TensorProto) -> str | None:
    if not tensor.data_type or tensor.data_type not in _DTYPES:
        return f"tensor {tensor.name!r} has the unknown type {tensor.data_type}"
    if any(dim < 0 for dim in tensor.dims) or math.prod(filter(None, tensor.dims)) > _MAX_ELEMENTS:
        return f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}"
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if not entries.get("location") or tensor.data_type == onnx.TensorProto.STRING:
        return f"tensor {tensor.name!r} is external, but names no file or holds strings"
    for key in ("offset", "length"):
        text = entries.get(key, "0")
        if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
            return f"the external data of {tensor.name!r} has the {key} {text!r}, which is no number of bytes"
    return None
