"""Which defaults of inputs to take as constants, when nothing else lets a model fuse."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from passes.log import Record, record
from runtime.graph.defaults import feedable_weights
from runtime.graph.facts import FOLD_LIMIT
from runtime.ops.contracts import FUSED_OPS

_NAMES_SHOWN = 5
_LAYER_OPS = tuple(FUSED_OPS.values())


def candidates(model: ir.Model) -> list[list[str]]:
    """Growing sets of names: shapes, indices and masks; then single numbers too. Never a layer's weights."""
    tensors = {value.name or "": value.const_value for value in feedable_weights(model) if value.uses()}
    structural = [name for name, tensor in tensors.items() if tensor is not None and _is_structural(tensor)]
    numbers = [name for name, tensor in tensors.items() if tensor is not None and _is_one_float(tensor)]
    sets = [structural] if structural else []
    return [*sets, structural + numbers] if numbers else sets


def _is_structural(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype == ir.DataType.INT32:  # a large one holds packed weights
        return tensor.size <= FOLD_LIMIT
    return tensor.dtype in (ir.DataType.INT64, ir.DataType.BOOL) or _is_float_mask(tensor) or _is_blank(tensor)


def _is_blank(tensor: ir.TensorProtocol) -> bool:
    """A folded `zeros_like`. A matrix of zeros may be an adapter that is meant to be fed."""
    if len(tensor.shape) < 4 or tensor.size > FOLD_LIMIT or not tensor.dtype.is_floating_point():
        return False
    return not tensor.numpy().astype(np.float64).any()


def _is_float_mask(tensor: ir.TensorProtocol) -> bool:
    """A square of two numbers, such as a triangle or an identity."""
    shape = tensor.shape.numpy()
    is_square = len(shape) >= 2 and shape[-1] == shape[-2]
    if not is_square or tensor.size > FOLD_LIMIT or not tensor.dtype.is_floating_point():
        return False
    return len(np.unique(tensor.numpy().astype(np.float64))) == 2


def _is_one_float(tensor: ir.TensorProtocol) -> bool:
    return tensor.size == 1 and tensor.dtype.is_floating_point()


def layers_fused(log: Sequence[Record]) -> int:
    """Norms do not count: they gain too little to give up an input for."""
    return sum(entry["status"] == "fused" and entry["op"] in _LAYER_OPS for entry in log)


def may_fuse_more(log: Sequence[Record]) -> bool:
    has_lost_shapes = any(entry["pass"] == "shapes" for entry in log)
    has_failed = any(entry["status"] in ("missed", "rejected") and entry["op"] in _LAYER_OPS for entry in log)
    return has_lost_shapes or has_failed or not layers_fused(log)


def note(names: Sequence[str]) -> Record:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    reason = f"to fuse, the defaults of inputs {shown}{more} are taken as constants; feeding another value is refused"
    return record("interface", "note", reason, fixed_defaults=list(names))
