"""A plan on a device: its memory, constants, replay and profiles."""
