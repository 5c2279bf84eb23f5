"""The prefill route of any backend, head size and type."""

from __future__ import annotations

import math
from dataclasses import dataclass

from runtime.graph import expr
from runtime.plan.ir.kernel import Array, reader
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.options import AttentionOptions

_THREADS = 64
_TILE = 32  # the queries of a workgroup, and the keys and the channels that it takes at a time
_VECTOR = 4  # channels


@dataclass(frozen=True, kw_only=True)
class Component:
    """One of the four channels of a chunk that an invocation owns."""

    name: str  # within a vector
    offset: int  # the channel is `4 * x + offset`
    limit: int  # the head has that channel if `4 * x < limit`


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """32 channels of the values and of the output."""

    index: int
    first_channel: int
    tile: str  # the workgroup array that its values pass through; neighboring chunks alternate, to save a barrier
    components: tuple[Component, ...]


@dataclass(frozen=True, kw_only=True)
class TiledPrefillOptions(AttentionOptions):
    template = "portable/attention.wgsl"

    in_vectors: bool  # whether `queries`, `keys` and `values` are arrays of vectors, or else functions read them

    @property
    def tile_vectors(self) -> int:
        """The size of a tile in workgroup memory. A row is padded by one vector against bank conflicts."""
        return _TILE * (_TILE // _VECTOR + 1)

    @property
    def head_vectors(self) -> int:
        return self.geometry.head_size // _VECTOR

    @property
    def chunk_vectors(self) -> int:
        """The vectors of a chunk that can hold channels."""
        return math.ceil(min(self.geometry.head_size, _TILE) / _VECTOR)

    @property
    def last_channel(self) -> int:
        return self.geometry.head_size - 1

    @property
    def last_vector_channel(self) -> int:
        """The channel at which a head's last vector starts."""
        return self.geometry.head_size - _VECTOR

    @property
    def has_partial_chunk(self) -> bool:
        return self.geometry.head_size % _TILE != 0

    @property
    def chunks(self) -> list[Chunk]:
        head_size = self.geometry.head_size
        chunks = []
        for index, first_channel in enumerate(range(0, head_size, _TILE)):
            components = tuple(
                Component(name=name, offset=offset, limit=head_size - offset)
                for offset, name in enumerate("xyzw", first_channel)
            )
            tile = "query_tile" if index % 2 else "key_tile"
            chunks.append(Chunk(index=index, first_channel=first_channel, tile=tile, components=components))
        return chunks


def _vector_arrays(call: AttentionCall) -> dict[str, Array]:
    """The KV cache and the queries as arrays of vectors, if each holds whole vectors of floats in one binding."""
    program = call.program
    buffers = {"keys": call.cache.keys.buffer, "values": call.cache.values.buffer, "queries": call.queries}
    max_bytes = max(program.max_bytes(buffer) for buffer in buffers.values())
    if call.geometry.head_size % _VECTOR or call.geometry.cache_bits or max_bytes > program.target.binding_bytes:
        return {}
    return {name: Array(buffer, width=_VECTOR) for name, buffer in buffers.items()}


def lower(call: AttentionCall) -> None:
    geometry = call.geometry
    call.add_rotate_and_append()
    functions = dict(call.common_functions)
    arrays = _vector_arrays(call)
    if not arrays:
        functions |= call.cache_readers()
        functions["query"] = reader(call.query_extents, call.query)
    functions["put"] = call.output_writer()
    key_tiles = call.lengths.max_visible_keys // _TILE + 2
    iterations_per_tile = 7 * math.ceil(geometry.head_size / _TILE) + 3
    kernel = call.attention_kernel(
        TiledPrefillOptions(geometry=geometry, has_bias=call.has_bias, has_sink=call.has_sink, in_vectors=bool(arrays)),
        groups=call.batch * geometry.heads * expr.ceil_div(call.sequence, _TILE),
        threads=_THREADS,
        functions=functions,
        arrays=arrays,
        loop_iterations=key_tiles * iterations_per_tile,
    )
    call.program.steps.append(kernel)
