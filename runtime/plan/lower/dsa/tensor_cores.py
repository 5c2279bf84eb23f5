"""The CUDA routes that run on tensor cores, with the kernel sparse_attention.cu."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.dsa import Geometry, Slot, routes
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar
from runtime.plan.lower.dsa import validation
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.dsa.kv_cache import KvCache
from runtime.plan.lower.dsa.new_tokens import NewTokens

_THREADS = 128
_MAX_BITMAP_WORDS = 4096


@dataclass(frozen=True, kw_only=True)
class SparseAttentionOptions(Options):
    template = "cuda/sparse_attention.cu"

    geometry: Geometry
    splits: int  # the blocks that share a token's candidates
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`
    values_are_keys: bool
    check: validation.IndexCheck | None = None  # if set, a further block for each token validates it
    indices_per_thread: int = 0  # that such a block stages in shared memory
    prefetches_rows: bool = False  # before the previous kernel has ended, by the indices at `index_address(b, slot)`
    prefetch_stride: int = 8

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    @property
    def heads_per_block(self) -> int:
        return routes.tensor_core_heads(self.geometry)

    @property
    def element_type(self) -> str:
        return "f16" if self.geometry.dtype == ir.DataType.FLOAT16 else "bf16"

    @property
    def staged_indices(self) -> int:
        return _THREADS * self.indices_per_thread

    @property
    def bound_array(self) -> str:
        """The name of an array that the kernel is sure to have."""
        return "partials" if self.check else "prepared"


def lower(attention: SparseAttention) -> KvCache:
    call = attention.call
    max_tokens = call.program.total_bound(call.tokens)
    max_selected = call.program.bound(call.selected)
    if attention.is_split and routes.can_check_while_attending(call.geometry, tokens=max_tokens, selected=max_selected):
        cache = KvCache(call, NewTokens(call, prepared=False))
        kernel = _checking_kernel(attention, cache)
    else:
        cache = KvCache(call, attention.prepare())
        kernel = _prepared_kernel(attention, cache)
    attention.launch(kernel, cache, cache.address_reader)
    return cache


def _options(attention: SparseAttention, cache: KvCache) -> SparseAttentionOptions:
    return SparseAttentionOptions(
        geometry=attention.call.geometry,
        splits=attention.splits,
        has_sink=attention.has_sink,
        values_are_keys=cache.values_are_keys(),
    )


def _prepared_kernel(attention: SparseAttention, cache: KvCache) -> Kernel:
    """Attention after a launch that has validated the call and stored the new tokens."""
    functions = attention.candidate_functions()
    arrays = {"prepared": Array(cache.new_tokens.buffer)}
    if not attention.is_split:
        functions |= attention.sink_functions(cache.new_tokens)
        arrays["out"] = Array(attention.out, written=True)
    return Kernel(
        label=attention.label,
        options=_options(attention, cache),
        groups=attention.groups,
        threads=_THREADS,
        functions=functions,
        arrays=arrays,
        sizes={"BATCH": attention.call.tokens},
        shared_bytes=routes.tensor_core_shared_bytes(attention.call.geometry),
    )


def _early_indices(call: SparseCall) -> dict[str, Function]:
    """Where the indices lie, unless the previous kernel writes them. They may be fed, or be an earlier layer's."""
    program = call.program
    buffer = program.existing_buffer(call.inputs[Slot.INDICES], exact=True)
    if buffer is None or call.geometry.window or program.target.architecture < 90:
        return {}
    if any(buffer in step.writes() for step in program.steps[-1:]):
        return {}

    def address(token: Dim, slot: Dim) -> Scalar:
        return scalar.address(scalar.load(buffer, token * call.selected + slot))

    return {"index_address": reader({"token": call.tokens, "slot": call.selected}, address, wide=True)}


def _checking_kernel(attention: SparseAttention, cache: KvCache) -> Kernel:
    """Attention that computes the new tokens itself, with a further block for each token that validates it."""
    call = attention.call
    check_functions = validation.check_functions(call)
    token_functions = {
        "query": cache.new_tokens.reader(Slot.QUERY),
        "new_key": cache.new_tokens.reader(Slot.KEY),
        "new_value": cache.new_tokens.reader(Slot.VALUE),
    }
    early_indices = _early_indices(call)
    bitmap_words = min(validation.bitmap_words(call), _MAX_BITMAP_WORDS)
    options = replace(
        _options(attention, cache),
        check=validation.IndexCheck(window=call.geometry.window, bitmap_words=bitmap_words, lists_rows=False),
        indices_per_thread=-(-call.program.bound(call.selected) // _THREADS),
        prefetches_rows=bool(early_indices),
    )
    check_bytes = 4 * (options.staged_indices + bitmap_words)
    return Kernel(
        label=attention.label,
        options=options,
        groups=attention.groups + call.tokens,
        threads=_THREADS,
        functions=token_functions | check_functions | early_indices,
        arrays=validation.check_arrays(call),
        sizes={"BATCH": call.tokens, **validation.check_sizes(call)},
        shared_bytes=max(routes.tensor_core_shared_bytes(call.geometry), check_bytes),
    )
