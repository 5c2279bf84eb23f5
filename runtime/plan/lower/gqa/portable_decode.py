"""The decode route of any backend: one kernel attends to each split of the KV cache, and another merges them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa import routes, tiling
from runtime.plan.ir.kernel import MAP_THREADS, Array, Function, Kernel, Store, call_substitution, reader, writer
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.split_options import SPLIT_DECODE_THREADS, MergeSplitsOptions, SplitDecodeOptions


def lower(call: AttentionCall) -> None:
    """Where its bindings and its workgroup memory allow, the attention kernel also rotates and appends."""
    geometry = call.geometry
    kernel = _appending_kernel(call)
    has_room = tiling.portable_decode_shared_bytes(geometry, appends=True) <= routes.WORKGROUP_BYTES
    if geometry.qk_output or not has_room or not call.program.can_bind(kernel):
        call.add_rotate_and_append()
        kernel = split_kernel(call, {"query": call.decode_reader(call.query, geometry.heads)}, call.batch)
    call.program.steps.append(kernel)
    call.program.steps.append(merge_kernel(call, call.batch))


def lower_verify(call: AttentionCall) -> None:
    """The decode kernels, to which each new token is a request of its own that ends with that token."""
    call.add_rotate_and_append()
    tokens = call.batch * call.sequence
    query = replace(reader(call.query_extents, call.query), indices=("b", "h", "d"))
    own_end = replace(reader({"b": call.batch, "s": call.sequence}, call.lengths.own_end), indices=("b",))
    for kernel in (split_kernel(call, {"query": query}, tokens), merge_kernel(call, tokens)):
        functions = {name: _of_token(call, each) for name, each in {**kernel.functions, "total": own_end}.items()}
        call.program.steps.append(replace(kernel, functions=functions))


def _of_token(call: AttentionCall, function: Function) -> Function:
    """Its index `b` then counts the new tokens of all requests, and `s` is ignored."""
    token = expr.index("b", call.batch * call.sequence)
    own = call_substitution(function.scalars(), {"b": token // call.sequence, "s": token % call.sequence})
    stores = tuple(store.rebuilt(own) for store in function.stores)
    return replace(function, result=function.result and own.scalar(function.result), stores=stores)


def _appending_kernel(call: AttentionCall) -> Kernel:
    def append(b: Dim, h: Dim, d: Dim) -> list[Store]:
        return call.cache.append(call.new_tokens, (b, 0, h, d))

    new_token_functions = {
        "query": call.decode_reader(call.new_tokens.query, call.geometry.heads),
        "append": writer(call.decode_extents(call.geometry.kv_heads), append, kinds=""),
    }
    return split_kernel(call, new_token_functions, call.batch)


def split_kernel(call: AttentionCall, new_token_functions: Mapping[str, Function], queries: Dim) -> Kernel:
    """It reads the new token with `query`, and stores it if there is an `append`.

    A `key` and a `value` among those functions take the place of the node's own cache.
    `queries` is how many each head has, in all requests together.
    """
    geometry = call.geometry
    functions = {**call.common_functions, **call.cache_readers(), **new_token_functions}
    functions.pop("sink", None)  # the merge applies it
    appends = "append" in functions
    options = SplitDecodeOptions(
        geometry=geometry,
        splits=call.splits,
        has_bias=call.has_bias,
        has_sink=call.has_sink,
        shuffles=call.program.target.subgroups,
        appends=appends,
        head_functions=dict.fromkeys(new_token_functions, geometry.head_size) if appends else {},
    )
    return call.attention_kernel(
        options,
        groups=queries * geometry.kv_heads * call.splits,
        threads=SPLIT_DECODE_THREADS,
        functions=functions,
        arrays={"partials": Array(call.regions["partials"], written=True)},
        loop_iterations=routes.portable_decode_iterations(geometry, call.lengths.max_visible_keys // call.splits),
    )


def merge_kernel(call: AttentionCall, queries: Dim) -> Kernel:
    geometry = call.geometry
    functions = {**call.common_functions, "put": call.output_writer()}
    functions.pop("bias", None)  # the splits have added it
    return Kernel(
        label=f"{call.ctx.node.op_type} (merge)",
        options=MergeSplitsOptions(
            geometry=geometry, splits=call.splits, has_sink=call.has_sink, accepts_epilogue=True
        ),
        groups=expr.ceil_div(queries * geometry.heads * geometry.head_size, MAP_THREADS),
        threads=MAP_THREADS,
        functions=functions,
        arrays={"partials": Array(call.regions["partials"])},
        sizes={"BATCH": queries},
    )
