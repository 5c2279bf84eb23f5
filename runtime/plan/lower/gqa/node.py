"""The lowering of GroupQueryAttention: choose a route from its contract, and add that route's kernels."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.ops.gqa import OP_TYPE, Geometry, Slot, geometry_of, routes
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Array, Store, reader, writer
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.portable_options import MergeSplitsOptions, SplitDecodeOptions
from runtime.plan.lower.routing import choose_route, region_buffers
from runtime.plan.lower.rows import Rows, add_softmax
from runtime.plan.lower.tiled_matmul import tiled_matmul

_PORTABLE_KEYS, _PORTABLE_QUERIES, _FLASH_QUERIES = 64, 32, 64
_DECODE_THREADS = 256


def _cuda_decode(call: AttentionCall, out: Buffer, splits: int) -> None:
    g, target = call.geometry, call.program.target
    tiles = routes.decode_head_tiles(g, target)
    kernel = call.kernel(
        "cuda/split_decode.cu", "split_decode", call.batch * g.kv_heads * tiles * splits, _DECODE_THREADS
    )
    regions = {name: Array(call.regions[name], True) for name in ("partials", "tickets")}
    call.with_arrays(kernel, appends=not g.shares_kv, **regions)
    kernel.functions["put"], kernel.takes_map = call.output_writer(out), True
    kernel.by_head, kernel.in_two_calls = dict.fromkeys(("query", "key"), g.head_size), ("query", "key", "value", "put")
    kernel.functions["fresh"] = reader({"b": call.batch}, call.appended)
    for slot, name in enumerate(("query", "key", "value")):
        kernel.functions[name] = reader(call.head_extents(slot), lambda b, h, d: call.new(slot, b, 0, h, d))  # noqa: B023
    lengths = scalar.buffers_of(*kernel.functions["total"].scalars(), *kernel.functions["fresh"].scalars())
    # The cache can be read before the previous kernel ends if no kernel of this step writes it or its lengths.
    kernel.options["early"] = not lengths and all(rows.is_state for rows in call.caches)
    kernel.options |= {"splits": splits, "head_tiles": tiles, "tile": _decode_tile(g, target)}
    kernel.options |= {"tensor_cores": routes.decodes_on_tensor_cores(g, target)}


def _decode_tile(geometry: Geometry, target: Target) -> int:
    """The keys that a CUDA block has in flight: 16 for each warp, or 128 bytes for each thread."""
    if routes.decodes_on_tensor_cores(geometry, target):
        return _DECODE_THREADS // 2
    lanes = 1 << math.ceil(math.log2(geometry.head_size / 8))
    return _DECODE_THREADS // lanes * 64 // geometry.dtype.bitwidth


def _portable_decode(call: AttentionCall, route: str, out: Buffer, splits: int) -> None:
    """Where the bindings allow it, the attention kernel also rotates and appends."""
    g, program, partials = call.geometry, call.program, call.regions["partials"]
    kernel = call.kernel("portable/split_decode.wgsl", route, call.batch * g.kv_heads * splits, _DECODE_THREADS)
    call.with_cache_readers(kernel)
    kernel.arrays = {"partials": Array(partials, True)}
    kernel.loop_iterations = routes.portable_decode_turns(g, call.reach // splits)
    kernel.functions.pop("sink", None)
    kernel.functions["query"] = reader(call.head_extents(0), lambda b, h, d: call.new(0, b, 0, h, d))
    kernel.functions["append"] = writer(call.head_extents(1), lambda b, h, d: call.appending(b, 0, h, d), "")
    if appends := not g.scores and program.can_bind(kernel) and routes.has_room_to_append(g):
        kernel.by_head = dict.fromkeys(("query", "append"), g.head_size)
    else:
        program.steps.pop()
        call.prepare()
        program.steps.append(kernel)
        del kernel.functions["append"]
        kernel.functions["query"] = reader(call.head_extents(0), lambda b, h, d: call.query(b, 0, h, d))
    options = SplitDecodeOptions(
        geometry=g,
        splits=splits,
        has_sink=call.has_sink,
        has_bias="bias" in kernel.functions,
        shuffles=program.target.subgroups,
        appends=appends,
        head_functions=kernel.by_head,
    )
    program.steps[-1] = replace(kernel.frozen(), options=options)
    groups = expr.ceil_div(call.batch * g.heads * g.head_size, MAP_THREADS)
    merge = call.kernel("portable/merge_splits.wgsl", "merge", groups, MAP_THREADS)
    merge.arrays = {"partials": Array(partials)}
    merge.functions.pop("bias", None)
    merge.functions["put"] = call.output_writer(out)
    merging = MergeSplitsOptions(geometry=g, splits=splits, has_sink=call.has_sink, accepts_epilogue=True)
    program.steps[-1] = replace(merge.frozen(), options=merging)


def _flash(call: AttentionCall, out: Buffer) -> None:
    groups = call.batch * call.geometry.heads * expr.ceil_div(call.sequence, _FLASH_QUERIES)
    kernel = call.kernel("cuda/flash_prefill.cu", "flash_prefill", groups, 128)
    call.with_arrays(kernel, appends=False, queries=Array(call.queries), out=Array(out, True))
    kernel.shared_bytes = routes.flash_shared_bytes(call.geometry)


def _hopper(call: AttentionCall, out: Buffer) -> None:
    g, (keys, stages) = call.geometry, routes.hopper_tiles(call.geometry)
    pieces = call.batch * g.heads * expr.ceil_div(call.sequence, 128)
    kernel = call.kernel(
        "cuda/hopper_prefill.cu", "hopper_prefill", expr.minimum(pieces, call.program.target.multiprocessors), 384
    )
    call.with_arrays(
        kernel, appends=False, queries=Array(call.queries, tile=(g.heads * g.head_size, 128)), out=Array(out, True)
    )
    kernel.arrays |= {name: replace(kernel.arrays[name], tile=(g.head_size, keys)) for name in ("keys", "values")}
    extents = (call.batch, g.heads, call.sequence, call.bound)
    b, h, s, t = (expr.index(name, size) for name, size in zip("bhst", extents, strict=True))
    kernel.options |= {"tile_keys": keys, "stages": stages, "by_key": call.bias(b, h, s, t) is call.bias(b, h, 0, t)}
    kernel.shared_bytes = routes.hopper_shared_bytes(g)


def _tiled(call: AttentionCall, route: str, out: Buffer) -> None:
    groups = call.batch * call.geometry.heads * expr.ceil_div(call.sequence, _PORTABLE_QUERIES)
    kernel = call.kernel("portable/attention.wgsl", route, groups, 64)
    g, program = call.geometry, call.program
    largest = max(program.bound(buffer.size) for buffer in (call.queries, *(rows.buffer for rows in call.caches)))
    kernel.options["in_vectors"] = g.head_size % 4 == 0 and not g.cache_bits and largest <= program.target.binding_bytes
    if kernel.options["in_vectors"]:
        call.with_arrays(kernel, appends=False, queries=Array(call.queries))
        kernel.arrays = {name: replace(array, width=4) for name, array in kernel.arrays.items()}
    else:
        call.with_cache_readers(kernel)
        kernel.functions["query"] = reader(call.token_extents(), call.query)
    kernel.functions["put"] = call.output_writer(out)
    kernel.loop_iterations = (call.reach // 32 + 2) * (7 * -(-g.head_size // 32) + 3)


def _scores(call: AttentionCall) -> Tensor:
    """`qk_output`, which is zero for hidden keys. No route keeps its scores, so they are computed again."""
    g, program, dots = call.geometry, call.program, call.regions["scores"]
    shape, keys, teams = (call.batch, g.heads, call.sequence, call.bound), call.bound, call.batch * g.heads
    product = tiled_matmul(
        program,
        f"{OP_TYPE} (scores)",
        batch=teams,
        m=call.sequence,
        n=keys,
        k=g.head_size,
        left=lambda team, s, d: call.query(team // g.heads, s, team % g.heads, d),
        right=lambda team, d, t: call.cached(0, team // g.heads, team % g.heads // g.group, t, d),
        epilogue=writer(
            {"row": teams * call.sequence, "column": keys}, lambda row, t, x: [Store(dots, row * keys + t, x)]
        ),
    )
    program.steps.append(product)

    def score(at: Index, hidden: float) -> Scalar:
        (b, _, s, t), x = at, scalar.load(dots, expr.ravel(at, shape)) * scalar.constant(g.scale)
        x = apply("Tanh", x * scalar.constant(1 / g.softcap)) * scalar.constant(g.softcap) if g.softcap else x
        last = call.total(b) - scalar.dim(1)
        back = (apply("Min", call.total(b) - call.fresh(b) + scalar.dim(s), last) if g.causal else last) - scalar.dim(t)
        seen = apply("And", apply("Greater", back, scalar.dim(-1)), apply("Less", back, scalar.dim(g.window or keys)))
        return apply("Where", seen, x + call.bias(*at), scalar.constant(hidden))

    if g.scores == 1:
        return Tensor(shape, g.dtype, lambda at: score(at, 0), computes=True)
    lowest, rows, (result, out) = (
        float(np.finfo(np.float32).min),
        Rows((*shape[:3], keys + 1), [3]),
        program.result(shape, g.dtype),
    )

    def with_sink(at: Index) -> Scalar:
        sink = call.sink(at[1]) if call.has_sink else scalar.constant(lowest)
        return apply("Where", scalar.less(at[3], keys), score((*at[:3], expr.clamp(at[3], keys)), lowest), sink)

    def put(row: Dim, t: Dim, x: Scalar) -> list[Store]:
        return [Store(out, row * keys + t, x, scalar.less(t, keys))]

    element = rows.reader(with_sink)
    store = writer({"row": rows.count, "column": rows.width}, put)
    add_softmax(program, rows, label=f"{OP_TYPE} (scores)", element=element, put=store)
    return result


_ON_TENSOR_CORES = {"flash_prefill": _flash, "hopper_prefill": _hopper}


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    g, program, (batch, sequence, _) = geometry_of(ctx.op), ctx.program, ctx.shape
    route, total = choose_route(ctx, routes.ROUTES, g, sequence), ctx.op.values(Slot.TOTAL)[0]
    keys, alone = ctx.op.shape(Slot.PAST_KEY)[2] if g.evicts else total, routes.is_one_launch(route)
    tile = _decode_tile(g, program.target) if alone else _PORTABLE_KEYS
    splits = routes.split_count(
        route, g, program.target, batch=program.bound(batch), keys=program.bound(keys), tile=tile
    )
    regions = region_buffers(ctx, routes.recipe(route, g, batch=batch, sequence=sequence, keys=keys, splits=splits))
    call, (result, out) = AttentionCall(ctx, g, regions), program.result(ctx.shape, ctx.dtype)
    if alone:
        _cuda_decode(call, out, splits)
    elif route.max_rows == 1:
        _portable_decode(call, route.name, out, splits)
    else:
        call.prepare()
        if route.name in _ON_TENSOR_CORES:
            _ON_TENSOR_CORES[route.name](call, out)
        else:
            _tiled(call, route.name, out)
    return [result, call.present(0), call.present(1), _scores(call) if g.scores else None]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
