"""The contract of `com.microsoft.DynamicSparseAttention`."""

from runtime.ops.dsa.geometry import (
    KEYS,
    NORM_GAINS,
    OP_TYPE,
    VALUES,
    Geometry,
    KvSlots,
    Slot,
    Status,
    geometry_of,
    output_facts,
)

__all__ = [
    "KEYS",
    "NORM_GAINS",
    "OP_TYPE",
    "VALUES",
    "Geometry",
    "KvSlots",
    "Slot",
    "Status",
    "geometry_of",
    "output_facts",
]
