"""Index scores for any types, on both backends."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph import expr
from runtime.plan.lower.indexer.call import ScoresCall, ScoresLaunch, ScoresOptions

_THREADS = 256
_TILE = 64  # keys, and heads of one or more queries
_DEPTH = 16  # the channels that are staged at once


@dataclass(frozen=True, kw_only=True)
class PortableScoresOptions(ScoresOptions):
    template = "portable/indexer_scores.wgsl"

    @property
    def tile_heads(self) -> int:
        """Those of one query in a tile."""
        return min(-(-self.heads // 4) * 4, _TILE)

    @property
    def tile_queries(self) -> int:
        return _TILE // self.tile_heads


def lower(call: ScoresCall) -> ScoresLaunch:
    geometry = call.geometry
    options = PortableScoresOptions(heads=geometry.heads, head_size=geometry.head_size, pitch=call.pitch)
    if call.sequence != 1:
        call.program.inline(call.queries, cheap=True)
    steps = -(-geometry.heads // _TILE) * -(-geometry.head_size // _DEPTH)
    return ScoresLaunch(
        options=options,
        groups=call.batch * expr.ceil_div(call.sequence, options.tile_queries) * expr.ceil_div(call.width, _TILE),
        threads=_THREADS,
        functions={"query": call.element_reader(call.queries), "key": call.element_reader(call.keys)},
        loop_iterations=steps * (_DEPTH + 2) + 2 * _TILE,
    )
