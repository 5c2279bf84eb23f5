"""Index scores by mma.sync: for a decode step, and for prompts before compute capability 9.0."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph import expr
from runtime.ops.indexer import routes
from runtime.plan.ir import scalar
from runtime.plan.lower.indexer.call import ScoresCall, ScoresLaunch, ScoresOptions

_THREADS = 256
_TILE_KEYS = 256  # 32 for each warp
_MAX_QUERIES = 16  # of a block
_QUERY_BYTES = 96 << 10  # of shared memory, up to which a block takes several queries
_MIN_SPLITS = 16  # a plan for many queries also serves few


@dataclass(frozen=True, kw_only=True)
class TensorScoresOptions(ScoresOptions):
    template = "cuda/indexer_tensor_cores.cu"

    element_type: str
    padded_heads: int
    query_pitch: int
    block_queries: int
    splits: int  # the blocks that share the keys of the same queries
    prefetches: bool  # where the keys lie is known before the kernels before this one have ended
    is_alone: bool  # no two blocks need share a multiprocessor, which would hold both up

    @property
    def resident_blocks(self) -> int | None:
        return 1 if self.is_alone else None


def lower(call: ScoresCall) -> ScoresLaunch:
    program = call.program
    geometry = call.geometry
    query_bytes = routes.query_bytes(geometry)
    fitting = min(_QUERY_BYTES, program.target.shared_bytes) // query_bytes
    block_queries = max(min(fitting, _MAX_QUERIES, program.bound(call.sequence)), 1)
    if call.sequence != 1:
        program.inline(call.queries, cheap=True)
    query_groups = call.batch * expr.ceil_div(call.sequence, block_queries)
    idle_share = program.target.multiprocessors // max(program.total_bound(query_groups), 1)
    splits = max(min(max(idle_share, _MIN_SPLITS), -(-call.max_width // _TILE_KEYS)), 1)
    key_address = call.address_reader(call.keys)
    looked_up = scalar.buffers_of(*key_address.scalars())
    knows_places = len(looked_up - {program.stacking and program.stacking.table}) == 1
    options = TensorScoresOptions(
        heads=geometry.heads,
        head_size=geometry.head_size,
        pitch=call.pitch,
        element_type=call.element_type,
        padded_heads=routes.padded_heads(geometry),
        query_pitch=routes.query_pitch(geometry),
        block_queries=block_queries,
        splits=splits,
        prefetches=call.sequence == 1 and knows_places and program.target.architecture >= 90,
        is_alone=splits <= idle_share,
    )
    return ScoresLaunch(
        options=options,
        groups=query_groups * splits,
        threads=_THREADS,
        functions={"query": call.element_reader(call.queries), "key_address": key_address},
        shared_bytes=block_queries * query_bytes,
    )
