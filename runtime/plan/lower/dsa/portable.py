"""The routes that run on any device: GroupQueryAttention's portable decode kernel, over each token's list of rows."""

from __future__ import annotations

from functools import partial

from runtime.ops.dsa import Slot
from runtime.ops.dsa.routes import workgroups_per_token
from runtime.ops.gqa.routes import portable_decode_iterations
from runtime.plan.ir.kernel import Kernel
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.kv_cache import KvCache
from runtime.plan.lower.split_options import SPLIT_DECODE_THREADS, SplitDecodeOptions


def lower(attention: SparseAttention) -> KvCache:
    call = attention.call
    new_tokens = attention.prepare()
    cache = KvCache(call, new_tokens)
    # Where a group is too large for one workgroup, the kernel sees its KV head several times, with a smaller group.
    repeated_heads = workgroups_per_token(attention.route, call.geometry)
    geometry = attention.as_dense(kv_heads=repeated_heads)
    functions = attention.candidate_functions()
    functions["query"] = new_tokens.reader(Slot.QUERY)
    if not attention.is_split:
        functions |= attention.output_functions(new_tokens)
    options = SplitDecodeOptions(
        geometry=geometry,
        splits=attention.splits,
        has_sink=attention.has_sink,
        has_bias=False,
        shuffles=call.program.target.subgroups,
        listed=True,
        finishes=not attention.is_split,
    )
    keys_per_split = call.program.bound(call.max_candidates) // attention.splits
    kernel = Kernel(
        label=attention.label,
        options=options,
        groups=attention.groups,
        threads=SPLIT_DECODE_THREADS,
        functions=functions,
        sizes={"BATCH": call.tokens},
        loop_iterations=portable_decode_iterations(geometry, keys_per_split),
    )
    head_repeats = repeated_heads // call.geometry.kv_heads
    attention.launch(kernel, cache, partial(cache.element_reader, head_repeats=head_repeats))
    return cache
