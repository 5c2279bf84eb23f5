"""The lowering of DynamicSparseAttention. Its caches are read where they lie, also when they are several pieces."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.views import with_axis
from runtime.ops import gqa
from runtime.ops.dsa import OP_TYPE, Slot, geometry_of, routes
from runtime.ops.gqa.routes import portable_decode_turns
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Array, Function, Store, reader, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor, pick
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.routing import choose_route, region_buffers

_VECTOR = 8  # channels in one copy of the tensor-core kernel
_NAMES = ("key", "value")


def _is_addressable(tensor: Tensor) -> bool:
    """Whether every run of 8 channels is 16 aligned bytes of a buffer, or zeros."""
    at = tuple(expr.index(f"i{axis}", size) for axis, size in enumerate(tensor.shape))
    element = tensor.at(at)
    if element.op != "load":
        return element is scalar.constant(0)
    row = element.data[1] - at[-1]
    aligned = all(coefficient % _VECTOR == 0 for coefficient in expr.terms(row).values())
    return aligned and not expr.mentions([row], at[-1]) and element.data[0].dtype == tensor.dtype


def _address(program: Program, tensor: Tensor, at: Index) -> Scalar:
    """Where 8 channels lie. A piece that is computed, or is not aligned, goes to memory first."""
    axis, parts = tensor.parts or (0, ())
    if parts and (axis < len(at) - 1 or all(part.shape[-1] % _VECTOR == 0 for part in parts)):

        def inside(part: Tensor, position: Dim) -> Scalar:
            return _address(program, part, with_axis(at, axis, position))

        return pick(at[axis], [(part.shape[axis], partial(inside, part)) for part in parts if part.count != 0])
    if not _is_addressable(tensor):
        program.dense(tensor)
    return scalar.address(tensor.at(at))


def _caches(call: SparseCall, which: int) -> list[Tensor | None]:
    ctx = call.ctx
    auxiliary = ctx.optional(Slot.AUXILIARY_KEY + which) or ctx.optional(Slot.AUXILIARY_KEY)
    return [ctx.optional(Slot.PAST_KEY + which), auxiliary]


def _rows(call: SparseCall, which: int, tile_count: int, *, addresses: bool) -> Function:
    """Keys or values by the row numbers of sparse_check.wgsl. Each key head is counted `tile_count` times.

    The new tokens of an unprepared call have no address.
    """
    g, program, (past, auxiliary) = call.g, call.program, _caches(call, which)

    def element(token: Dim, team: Dim, row: Dim, channel: Dim) -> Scalar:
        b, head, d = token // call.sequence, team // tile_count, channel * _VECTOR if addresses else channel

        def cached(tensor: Tensor | None, t: Dim) -> Scalar:
            if tensor is None or tensor.count == 0:
                return scalar.constant(0, "i" if addresses else "f")
            if addresses:
                return _address(program, program.inline(tensor), (b, head, t, d))
            x = scalar.convert(program.inline(tensor).at((b, head, t, d)), "f")
            return x * call.scale(which, head, d) if tensor is past else x

        def fresh(s: Dim) -> Scalar:
            x = call.new(1 + which, b * call.sequence + s, head, d) if not call.unprepared else scalar.constant(0)
            return scalar.address(x) if addresses else x

        pieces: list[tuple[Dim, Callable[[Dim], Scalar]]] = [
            (call.capacity, partial(cached, past)),
            (call.sequence, fresh),
        ]
        return pick(row, pieces + [(call.auxiliary, partial(cached, auxiliary))] * bool(g.window))

    extents = {"b": call.tokens, "h": g.kv_heads * tile_count, "t": call.capacity + call.sequence + call.auxiliary}
    return reader(extents | {"d": g.head_size // _VECTOR if addresses else g.head_size}, element, wide=addresses)


def _values_are_keys(call: SparseCall) -> bool:
    ctx = call.ctx
    changed = call.g.rotary or ctx.op.has(Slot.K_NORM) or not ctx.op.has(Slot.KEY)
    return not changed and ctx.input(Slot.KEY) is ctx.input(Slot.VALUE) and _caches(call, 0) == _caches(call, 1)


def _work(call: SparseCall, out: Buffer) -> tuple[Dim, Dim]:
    g, most = call.g, call.selected + call.g.window
    row_bytes = g.kv_heads * g.head_size * g.cache_dtype.bitwidth // (8 if _values_are_keys(call) else 4)
    rows = expr.minimum(call.tokens * most, call.batch * (call.capacity + call.auxiliary))
    return rows * row_bytes + 2 * out.size, 4 * out.count * most


def _with_check(kernel: LegacyKernel, call: SparseCall) -> None:
    """Give the tensor-core kernel a block for each token that validates it, and the new tokens themselves."""
    g, check, turns = call.g, call.check(), -(-call.program.bound(call.selected) // 128)
    del kernel.functions["total"], kernel.functions["entry"]
    for slot, name in enumerate(("query", "new_key", "new_value")):
        extents = {"b": call.tokens, "h": g.kv_heads if slot else g.heads, "d": g.head_size}
        kernel.functions[name] = reader(extents, partial(call.new, slot))
    kernel.functions |= check.functions
    kernel.arrays, kernel.sizes, kernel.groups = check.arrays, kernel.sizes | check.sizes, kernel.groups + call.tokens
    kernel.options |= check.options | {"lists": False, "turns": turns, "words": min(check.options["words"], 4096)}
    kernel.shared_bytes = max(kernel.shared_bytes, 4 * (128 * turns + kernel.options["words"]))


def _attend(
    call: SparseCall, route: routes.Route[routes.Geometry], splits: int, partials: Buffer | None, out: Buffer
) -> None:
    g, program = call.g, call.program
    heads, teams, fast = routes.heads_at_once(route, g), routes.teams(route, g), routes.on_tensor_cores(route)
    shape, most = (call.tokens, 1, g.heads, g.head_size), call.selected + g.window
    tokens = dict(zip("bshd", shape, strict=True))
    total = {"total": reader({"b": call.tokens}, call.count)}
    ending = {"put": writer(tokens, lambda *args: [Store(out, expr.ravel(args[:4], shape), args[4])])}
    if call.ctx.op.has(Slot.SINK) or g.smooth:
        ending["sink"] = reader({"h": g.heads}, call.sink)
    # To the kernels of GroupQueryAttention, each token is a request with one query.
    as_dense = gqa.Geometry(g.dtype, g.heads, g.kv_heads if fast else teams, g.head_size, g.scale)
    options = {"g": as_dense, "splits": splits, "has_bias": False, "has_sink": "sink" in ending}

    def kernel(template: str, label: str, groups: Dim, threads: int, functions: dict[str, Function]) -> LegacyKernel:
        return LegacyKernel(
            template,
            f"{OP_TYPE} ({label})",
            groups,
            threads,
            total | functions,
            {},
            {"BATCH": call.tokens},
            dict(options),
        )

    template, threads = ("cuda/sparse_attention.cu", 128) if fast else ("portable/split_decode.wgsl", 256)
    entry = {"entry": reader({"b": call.tokens, "slot": most}, call.entry)}
    main = kernel(template, route.name, call.tokens * teams * splits, threads, entry)
    if fast:
        main.arrays = {"prepared": Array(call.prepared)} | ({} if partials else {"out": Array(out, True)})
        main.functions |= {name: function for name, function in ending.items() if name != "put" and not partials}
        main.options |= {"heads": heads, "same": _values_are_keys(call), "checks": call.unprepared}
        main.options["type"] = "f16" if g.dtype == ir.DataType.FLOAT16 else "bf16"
        main.shared_bytes = routes.tile_bytes(g)
        if call.unprepared:
            _with_check(main, call)
    else:
        main.functions["query"] = reader({"b": call.tokens, "h": g.heads, "d": g.head_size}, partial(call.new, 0))
        main.functions |= {} if partials else ending
        main.options |= {"listed": True, "finishes": not partials, "appends": False, "sums": []}
        main.options["shuffles"] = program.target.subgroups
        main.loop_iterations = portable_decode_turns(as_dense, program.bound(most) // splits)
    main.arrays |= {"partials": Array(partials, True)} if partials else {}
    for cache in (None, *filter(None, _caches(call, 0) + _caches(call, 1))):
        if cache is not None:  # WebGPU promises only 8 bindings
            program.dense(cache)
        for which, name in enumerate(_NAMES):
            main.functions[name] = _rows(call, which, as_dense.kv_heads // g.kv_heads, addresses=fast)
        if program.can_bind(main):
            break
    main.moved, main.operations = _work(call, out)
    program.steps.append(main)
    if partials:
        groups = expr.ceil_div(expr.product(shape), MAP_THREADS)
        merge = kernel("portable/merge_splits.wgsl", "merge", groups, MAP_THREADS, ending)
        merge.arrays = {"partials": Array(partials)}
        program.steps.append(merge)


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    geometry, program, (batch, sequence, _) = geometry_of(ctx.op), ctx.program, ctx.shape
    route, selected = choose_route(ctx, routes.ROUTES, geometry, sequence), ctx.op.shape(Slot.INDICES)[1]
    most = {"tokens": program.bound(batch * sequence), "selected": program.bound(selected)}
    splits = routes.split_count(route, geometry, program.target, **most)
    recipe = routes.recipe(route, geometry, batch=batch, sequence=sequence, selected=selected, splits=splits)
    regions, (result, out) = region_buffers(ctx, recipe), program.result(ctx.shape, ctx.dtype)
    unprepared = splits > 1 and routes.checks_while_attending(route, geometry, **most)
    call = SparseCall(ctx, geometry, regions, unprepared=unprepared)
    if not unprepared:
        call.prepare()
    _attend(call, route, splits, regions.get("partials"), out)
    status = Tensor((1,), ir.DataType.INT32, lambda _: call.status())
    return [result, call.present(0), call.present(1), status]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
