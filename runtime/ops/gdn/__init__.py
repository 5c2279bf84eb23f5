"""The contract of `com.microsoft.GatedDeltaNet`."""

from runtime.ops.gdn.geometry import OP_TYPE, Geometry, Slot, geometry_of, output_facts, requests_of

__all__ = ["OP_TYPE", "Geometry", "Slot", "geometry_of", "output_facts", "requests_of"]
