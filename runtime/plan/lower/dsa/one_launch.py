"""A single token on tensor cores in one launch: GroupQueryAttention's decode kernel, with a block that validates."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.dsa import KEYS, VALUES, Slot, routes
from runtime.ops.gqa import tiling
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, reader
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.lower.addresses import runs_of
from runtime.plan.lower.dsa import validation
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.dsa.kv_cache import KvCache
from runtime.plan.lower.dsa.new_tokens import NewTokens
from runtime.plan.lower.gqa.split_decode import CudaDecodeOptions

_MAX_BITMAP_WORDS = 4096


@dataclass(frozen=True, kw_only=True)
class ListedDecodeOptions(CudaDecodeOptions):
    keys_type: str
    check: validation.IndexCheck
    indices_per_thread: int  # that the validating block stages in shared memory
    prefetches_rows: bool  # by the indices at `index_address(token, slot)`

    @property
    def listed(self) -> bool:
        return True

    @property
    def resident_blocks(self) -> int:
        """Two leave room for the validating blocks, and for the next kernel's."""
        return 2 if self.geometry.head_size <= 128 else 1

    @property
    def main_loop(self) -> str:
        return "cuda/decode_listed.cu"


def applies(attention: SparseAttention) -> bool:
    """Each row must lie in one piece."""
    call = attention.call
    program = call.program
    tokens = program.total_bound(call.tokens)
    splits = routes.one_launch_splits(call.geometry, tokens=tokens, selected=program.bound(call.selected))
    caches = [call.ctx.optional(slot) for kv in (KEYS, VALUES) for slot in (kv.past, kv.auxiliary)]
    has_whole_rows = len(runs_of([cache for cache in caches if cache], call.geometry.head_size)) == 1
    return call.tokens == 1 and splits == attention.splits and has_whole_rows


def _early_indices(call: SparseCall) -> dict[str, Function]:
    """Where the indices lie, unless the previous kernel writes them. They may be fed, or be an earlier layer's."""
    program = call.program
    buffer = program.existing_buffer(call.inputs[Slot.INDICES], exact=True)
    if buffer is None or call.geometry.window or program.target.architecture < 90:
        return {}
    if any(buffer in step.writes() for step in program.steps[-1:]):
        return {}

    def address(_token: Dim, slot: Dim) -> Scalar:
        return scalar.address(scalar.load(buffer, slot))

    return {"index_address": reader({"token": 1, "slot": call.selected}, address, wide=True)}


def _count(call: SparseCall) -> Scalar:
    """The token's candidates, as sparse_check.wgsl counts them."""

    def clamped(value: Scalar, most: Dim) -> Scalar:
        return apply("Max", apply("Min", value, scalar.dim(most)), scalar.dim(0))

    window_rows = clamped(call.total_length(0), call.geometry.window)
    return window_rows + clamped(call.inputs[Slot.COUNTS].at((0,)), call.selected)


def lower(attention: SparseAttention) -> KvCache:
    call = attention.call
    program = call.program
    new_tokens = NewTokens(call, prepared=False)
    cache = KvCache(call, new_tokens)
    functions = {
        **validation.check_functions(call),
        **attention.output_functions(new_tokens),
        "key_address": cache.address_reader(KEYS),
        "value_address": cache.address_reader(VALUES),
        "total": reader({"b": 1}, lambda _: _count(call)),
        "num_new_tokens": reader({"b": 1}, lambda _: scalar.dim(0)),
        "query": new_tokens.reader(Slot.QUERY),
        "key": new_tokens.reader(Slot.KEY),
        "value": new_tokens.reader(Slot.VALUE),
    }
    functions |= _early_indices(call)
    geometry = replace(attention.as_dense(kv_heads=call.geometry.kv_heads), shares_kv=True)  # so nothing is appended
    tiles = tiling.cuda_decode_tiling(geometry, program.target)
    bitmap_words = min(validation.bitmap_words(call), _MAX_BITMAP_WORDS)
    indices_per_thread = -(-program.bound(call.selected) // tiling.DECODE_THREADS)
    options = ListedDecodeOptions(
        geometry=geometry,
        has_bias=False,
        has_sink=attention.has_sink,
        splits=attention.splits,
        head_tiles=tiles.head_tiles,
        tile_keys=tiles.tile_keys,
        uses_tensor_cores=True,
        loads_cache_early=False,
        keys_type="f16" if geometry.dtype == ir.DataType.FLOAT16 else "bf16",
        check=validation.IndexCheck(window=call.geometry.window, bitmap_words=bitmap_words, lists_rows=False),
        indices_per_thread=indices_per_thread,
        prefetches_rows="index_address" in functions,
    )
    regions = {name: Array(call.regions[name], written=True) for name in ("candidates", "partials", "tickets")}
    kernel = Kernel(
        label=attention.label,
        options=options,
        groups=geometry.kv_heads * tiles.head_tiles * (attention.splits + 1),
        threads=tiling.DECODE_THREADS,
        functions=functions,
        arrays=regions,
        sizes=validation.check_sizes(call),
        shared_bytes=4 * (indices_per_thread * tiling.DECODE_THREADS + bitmap_words),
    )
    program.steps.append(attention.with_work(kernel, cache))
    return cache
