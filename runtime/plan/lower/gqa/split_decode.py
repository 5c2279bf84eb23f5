"""CUDA's decode route: one launch rotates the new token, appends it, attends, and merges the splits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from runtime.ops.gqa import tiling
from runtime.ops.gqa.tiling import DECODE_THREADS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, reader
from runtime.plan.ir.options import HeadOptions
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.options import AttentionOptions


@dataclass(frozen=True, kw_only=True)
class CudaDecodeOptions(AttentionOptions, HeadOptions):
    template = "cuda/split_decode.cu"
    prefetching_functions = ("query", "key", "value", "put")

    splits: int  # the blocks that share the keys of one KV head
    head_tiles: int  # the blocks that divide a group's query heads between them
    tile_keys: int
    uses_tensor_cores: bool
    loads_cache_early: bool  # before the previous kernel has ended
    tokens: int = 1  # the most new ones of a request. With several, a group has the query heads of each in turn

    @property
    def listed(self) -> bool:
        """Whether the keys are a DynamicSparseAttention's list of rows."""
        return False

    @property
    def main_loop(self) -> str:
        """The template whose macros load the tiles and attend to them."""
        return "cuda/decode_tensor_cores.cu" if self.uses_tensor_cores else "cuda/decode_lanes.cu"

    @property
    def heads_per_block(self) -> int:
        return math.ceil(self.geometry.group * self.tokens / self.head_tiles)

    @property
    def query_passes(self) -> int:
        """The query channels that each thread loads. A head is padded to whole warps."""
        padded_head_size = math.ceil(self.geometry.head_size / 32) * 32
        return math.ceil(self.heads_per_block * padded_head_size / DECODE_THREADS)

    @property
    def channels_per_lane(self) -> int:
        return math.ceil(self.geometry.head_size / 32)

    @property
    def sums_query(self) -> bool:
        return "query" in self.sums

    @property
    def sums_key(self) -> bool:
        return "key" in self.sums

    @property
    def sums_per_warp(self) -> int:
        """The parts of those sums that a warp finds: one of the key, and one in each query pass."""
        return 1 + self.query_passes

    @property
    def outputs_per_thread(self) -> int:
        return 2 if self.heads_per_block * self.geometry.head_size <= 2 * DECODE_THREADS else 4


def lower(call: AttentionCall) -> None:
    geometry = call.geometry
    new_token = {
        "query": call.decode_reader(call.new_tokens.query, geometry.heads),
        "key": call.decode_reader(call.new_tokens.key, geometry.kv_heads),
        "value": call.decode_reader(call.new_tokens.value, geometry.kv_heads),
    }
    _add_kernel(call, new_token, tiling.cuda_decode_tiling(geometry, call.program.target), tokens=1)


def lower_verify(call: AttentionCall) -> None:
    geometry = call.geometry
    kv_extents = call.query_extents | {"h": geometry.kv_heads}
    new_tokens = {
        "query": reader(call.query_extents, call.new_tokens.query),
        "key": reader(kv_extents, call.new_tokens.key),
        "value": reader(kv_extents, call.new_tokens.value),
        "own_end": reader({"b": call.batch, "s": call.sequence}, call.lengths.own_end),
    }
    _add_kernel(call, new_tokens, tiling.cuda_verify_tiling(geometry, call.program.target), tokens=tiling.VERIFY_TOKENS)


def _add_kernel(
    call: AttentionCall, new_tokens: Mapping[str, Function], tiles: tiling.DecodeTiling, *, tokens: int
) -> None:
    geometry = call.geometry
    cache = call.cache
    target = call.program.target
    functions = {
        **call.common_functions,
        "put": call.output_writer(),
        "num_new_tokens": reader({"b": call.batch}, call.lengths.num_new_keys),
        **new_tokens,
    }
    arrays = {
        "keys": Array(cache.keys.buffer, written=not geometry.shares_kv),
        "values": Array(cache.values.buffer, written=not geometry.shares_kv),
        "partials": Array(call.regions["partials"], written=True),
        "tickets": Array(call.regions["tickets"], written=True),
    }
    # The cache can be read before the previous kernel ends if no kernel of this step writes it or its lengths.
    lengths = [functions[name] for name in ("total", "num_new_tokens", "own_end") if name in functions]
    length_buffers = scalar.buffers_of(*(value for function in lengths for value in function.scalars()))
    loads_cache_early = not length_buffers and cache.keys.is_ready_early and cache.values.is_ready_early
    options = CudaDecodeOptions(
        geometry=geometry,
        has_bias=call.has_bias,
        has_sink=call.has_sink,
        splits=call.splits,
        head_tiles=tiles.head_tiles,
        tile_keys=tiles.tile_keys,
        uses_tensor_cores=tiling.decodes_on_tensor_cores(geometry, target),
        loads_cache_early=loads_cache_early,
        tokens=tokens,
        head_functions={"query": geometry.head_size, "key": geometry.head_size},
        accepts_epilogue=True,
    )
    blocks = call.batch * geometry.kv_heads * tiles.head_tiles * call.splits
    kernel = call.attention_kernel(options, groups=blocks, threads=DECODE_THREADS, functions=functions, arrays=arrays)
    call.program.steps.append(kernel)
