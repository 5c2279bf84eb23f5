"""The options of `delta_recurrent.wgsl`, and the tables from which it unrolls its loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from runtime.ops.gdn import Geometry
from runtime.plan.ir.options import HeadOptions
from runtime.plan.lower.gdn.state import VECTOR_WIDTH

THREADS = 128


class StateRegister(NamedTuple):
    """One number of an invocation's state."""

    channel: int  # its key channel in lane 0. Each further lane is `access_width` channels on.
    channels_left: int  # from there to the end of the head
    component: str  # of the vector that it is moved in


class StateAccess(NamedTuple):
    """One load or store of the state, of a vector or of a single number."""

    offset: int  # from the invocation's first access
    active_lanes: int  # those from here on would be past the end of the row
    registers: list[StateRegister]


class StagingPass(NamedTuple):
    """One element for each invocation, on its way into a tile in workgroup memory."""

    number: int
    offset: int  # in the tile
    active_threads: int  # those from here on would be past the end of the tile


class DotProduct(NamedTuple):
    """A sum over the key channels, of which each lane computes a part."""

    name: str
    scratch_slots: range  # where the first column's lanes leave their parts, on an adapter without subgroups


@dataclass(frozen=True, kw_only=True)
class RecurrentOptions(HeadOptions):
    template = "portable/delta_recurrent.wgsl"

    geometry: Geometry
    lanes: int  # the invocations that share a column, which is one value channel
    staged_tokens: int  # that pass through workgroup memory together
    use_subgroups: bool  # whether lanes add up their parts by shuffles, or else through workgroup memory
    ragged: bool  # or else each request has `LENGTH` tokens
    has_past: bool  # or else the state starts as zeros
    past_array: str
    stores_state: bool
    vectorized: bool  # whether the state is bound as arrays of vectors, or else reached through functions

    @property
    def columns(self) -> int:
        """Of one workgroup."""
        return THREADS // self.lanes

    @property
    def groups_per_head(self) -> int:
        return -(-self.geometry.value_size // self.columns)

    @property
    def groups_per_request(self) -> int:
        return self.groups_per_head * self.geometry.heads

    @property
    def last_thread(self) -> int:
        return THREADS - 1

    @property
    def last_key_channel(self) -> int:
        return self.geometry.key_size - 1

    @property
    def last_value_channel(self) -> int:
        return self.geometry.value_size - 1

    @property
    def key_head_indices(self) -> str:
        """The arguments of `query` and `key` before the channel, for a stage's first token."""
        return f"start, h / {self.geometry.group}"

    # The state in registers.

    @property
    def access_width(self) -> int:
        return VECTOR_WIDTH if self.vectorized else 1

    @property
    def accesses_per_row(self) -> int:
        return self.geometry.key_size // self.access_width

    @property
    def state_accesses(self) -> list[StateAccess]:
        accesses = []
        for offset in range(0, self.accesses_per_row, self.lanes):
            registers = []
            for channel, component in enumerate("xyzw"[: self.access_width], start=offset * self.access_width):
                registers.append(StateRegister(channel, self.geometry.key_size - channel, component))
            accesses.append(StateAccess(offset, self.accesses_per_row - offset, registers))
        return accesses

    @property
    def state_registers(self) -> list[StateRegister]:
        return [register for access in self.state_accesses for register in access.registers]

    # The tiles in workgroup memory.

    @property
    def padded_key_size(self) -> int:
        """Every lane reads the same number of channels."""
        step = self.access_width * self.lanes
        return -(-self.geometry.key_size // step) * step

    @property
    def key_tile_size(self) -> int:
        return self.staged_tokens * self.padded_key_size

    @property
    def value_tile_size(self) -> int:
        return self.staged_tokens * self.columns

    @property
    def decay_tile_size(self) -> int:
        return self.key_tile_size if self.geometry.per_key else self.staged_tokens

    @property
    def key_passes(self) -> list[StagingPass]:
        return _staging_passes(self.key_tile_size)

    @property
    def value_passes(self) -> list[StagingPass]:
        return _staging_passes(self.value_tile_size)

    # The sums over lanes.

    @property
    def dot_products(self) -> list[DotProduct]:
        names = ["read", "recalled", "overlap"]
        if self.geometry.qk_l2_norm:
            names += ["query_squares", "key_squares"]
        return [DotProduct(name, range(i * THREADS, i * THREADS + self.lanes)) for i, name in enumerate(names)]

    @property
    def scratch_size(self) -> int:
        return THREADS * len(self.dot_products)

    @property
    def shuffle_distances(self) -> list[int]:
        return [distance for distance in (1, 2, 4) if distance < self.lanes]


def _staging_passes(tile_size: int) -> list[StagingPass]:
    offsets = range(0, tile_size, THREADS)
    return [StagingPass(number, offset, tile_size - offset) for number, offset in enumerate(offsets)]
