"""What the kernels for compute capability 9.0 share: a ring of panels in shared memory, filled by the copy engine."""

PANEL_ROW_BYTES = 128
RING_SPARE_BYTES = 1280  # to align the ring, and for its barriers
