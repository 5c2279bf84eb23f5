"""Defaults that the compiler took as constants, since a fusion needed their values.

The optimized file does not list them as inputs, so no runtime can ignore a feed. The metadata tells what each held.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

KEY = "fusewright.fixed_defaults"


@dataclass(frozen=True)
class FixedDefault:
    dtype: ir.DataType
    digest: str

    def is_held_by(self, array: np.ndarray) -> bool:
        return _digest(array) == self.digest


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(str(list(array.shape)).encode() + array.tobytes()).hexdigest()


def read(model: ir.Model) -> dict[str, FixedDefault]:
    """Nothing if the record is damaged: a feed is then refused as one of an unknown input."""
    try:
        stored: Mapping[str, Any] = json.loads(model.metadata_props.get(KEY, "{}"))
        return {name: FixedDefault(ir.DataType[each["dtype"]], each["sha256"]) for name, each in stored.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}


def store(model: ir.Model, weights: Iterable[ir.Value]) -> None:
    """Add these to those of an earlier run."""
    fixed = read(model)
    for value in weights:
        assert value.const_value is not None
        fixed[value.name or ""] = FixedDefault(value.const_value.dtype, _digest(value.const_value.numpy()))
    stored = {name: {"dtype": each.dtype.name, "sha256": each.digest} for name, each in fixed.items()}
    model.metadata_props[KEY] = json.dumps(stored)
