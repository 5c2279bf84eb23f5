"""The lowering of GatedDeltaNet, and of each of its routes."""
