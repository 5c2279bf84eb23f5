"""How WebGPU's `chunked` route cuts its work, so that it fits in 16 KiB of workgroup memory."""

from __future__ import annotations

from typing import NamedTuple

from runtime.ops.gdn.geometry import Geometry

COLUMNS = 32  # the value channels of one workgroup
SLICES = 4  # the invocations that share a column's key channels
_MAX_CHUNK = 7  # whose factors are still no more than the invocations that load them
_WORKGROUP_BYTES = (16 << 10) - 16


class FactorLayout(NamedTuple):
    """Where each kind starts in a chunk's row of `factors`. S is the state before the chunk."""

    overlaps: int  # [t, s]: how much of the delta of s comes off that of t
    scores: int  # [t, s]: how much of the delta of s is in the output of t
    on_value: int  # [t]: in the delta
    on_recalled: int  # [t]: on S k, in the delta
    on_read: int  # [t]: on S q, in the output
    on_delta: int  # [t]: in the state after the chunk
    on_state: int  # the chunk's whole decay
    size: int

    @property
    def padded_size(self) -> int:
        """In workgroup memory, where it is read in vectors."""
        return -(-self.size // 4) * 4


def row_vectors(geometry: Geometry) -> int:
    """A key in vectors of four channels, padded so that each slice has as many."""
    return -(-geometry.key_size // (4 * SLICES)) * SLICES


def chunk_tokens(geometry: Geometry) -> int:
    """Each token takes a query, a key, and two partial sums for each invocation. Two chunks' factors come on top."""
    token_bytes = 2 * 16 * row_vectors(geometry) + 2 * 4 * SLICES * COLUMNS
    chunks = range(1, _MAX_CHUNK + 1)
    return max((n for n in chunks if n * token_bytes + 2 * 4 * _layout(n).padded_size <= _WORKGROUP_BYTES), default=0)


def factor_layout(geometry: Geometry) -> FactorLayout:
    return _layout(chunk_tokens(geometry))


def _layout(chunk: int) -> FactorLayout:
    by_token = range(2 * chunk * chunk, 2 * chunk * (chunk + 2) + 1, chunk)
    on_value, on_recalled, on_read, on_delta, on_state = by_token
    return FactorLayout(0, chunk * chunk, on_value, on_recalled, on_read, on_delta, on_state, size=on_state + 1)
