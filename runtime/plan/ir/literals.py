"""Numbers as source text that is valid in both CUDA C++ and WGSL."""

from __future__ import annotations

import math
import struct


def float_literal(value: float) -> str:
    if math.isfinite(value):
        return f"({float(value)!r}f)"
    (bits,) = struct.unpack("I", struct.pack("f", value))
    return f"from_bits({bits}u)"
