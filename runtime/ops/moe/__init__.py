"""The contracts of `com.microsoft.MoE`, of its quantized form `QMoE`, and of `MoEGroupRouter`."""

from runtime.ops.moe.geometry import (
    OP_TYPE,
    OP_TYPES,
    QUANTIZED_LAYER_SLOTS,
    QUANTIZED_OP_TYPE,
    ROUTER_WEIGHTS,
    SCORES,
    Geometry,
    LayerSlots,
    geometry_of,
    layer_slots,
    output_facts,
)

__all__ = [
    "OP_TYPE",
    "OP_TYPES",
    "QUANTIZED_LAYER_SLOTS",
    "QUANTIZED_OP_TYPE",
    "ROUTER_WEIGHTS",
    "SCORES",
    "Geometry",
    "LayerSlots",
    "geometry_of",
    "layer_slots",
    "output_facts",
]
