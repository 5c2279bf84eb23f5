"""The contract of `com.microsoft.DynamicSparseAttention`."""

from runtime.ops.dsa.geometry import OP_TYPE, Geometry, Slot, Status, geometry_of, output_facts

__all__ = ["OP_TYPE", "Geometry", "Slot", "Status", "geometry_of", "output_facts"]
