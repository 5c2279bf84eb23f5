"""The contract of `com.microsoft.GroupQueryAttention`."""

from runtime.ops.gqa.geometry import OP_TYPE, Geometry, Slot, geometry_of, output_facts

__all__ = ["OP_TYPE", "Geometry", "Slot", "geometry_of", "output_facts"]
