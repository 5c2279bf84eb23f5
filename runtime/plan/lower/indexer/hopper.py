"""Index scores for a prompt on compute capability 9.0: a persistent kernel on warpgroup matmuls."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph import expr
from runtime.plan.lower.indexer.call import ScoresCall, ScoresLaunch, ScoresOptions

_THREADS = 384  # one producer warpgroup and two consumers
_COLUMNS = 256  # of a consumer's matmul: the heads of several queries
_TILE_KEYS = 64
_STAGES = 6
_PANEL_CHANNELS = 64
_SPARE_BYTES = 1024 + 16 * _STAGES  # to align the tiles, and for the barriers
_MIN_KEYS = 512  # for which it pays a block to load its queries


@dataclass(frozen=True, kw_only=True)
class HopperScoresOptions(ScoresOptions):
    template = "cuda/indexer_hopper.cu"

    element_type: str
    stages: int

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def padded_heads(self) -> int:
        return max(1 << (self.heads - 1).bit_length(), 8)

    @property
    def panels(self) -> int:
        return -(-self.head_size // _PANEL_CHANNELS)


def lower(call: ScoresCall) -> ScoresLaunch:
    geometry = call.geometry
    options = HopperScoresOptions(
        heads=geometry.heads,
        head_size=geometry.head_size,
        pitch=call.pitch,
        element_type=call.element_type,
        stages=_STAGES,
    )
    bands = call.batch * expr.ceil_div(call.sequence, 2 * _COLUMNS // options.padded_heads)
    blocks = bands * expr.maximum(expr.ceil_div(call.width, _MIN_KEYS), 1)
    return ScoresLaunch(
        options=options,
        groups=expr.minimum(blocks, call.program.target.multiprocessors),
        threads=_THREADS,
        functions={"query_address": call.address_reader(call.queries), "key_address": call.address_reader(call.keys)},
        shared_bytes=(2 * _COLUMNS + _STAGES * _TILE_KEYS) * options.panels * 2 * _PANEL_CHANNELS + _SPARE_BYTES,
    )
