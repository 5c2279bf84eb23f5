"""The lowering of GatedDeltaNet."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import MICROSOFT, Index
from runtime.ops.gdn import OP_TYPE, Geometry, Slot, geometry_of, requests_of, routes
from runtime.ops.gdn.geometry import token_axes
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Store, reader, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.program import RangeCheck
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.routing import choose_route, region_buffers

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_STAGED_FLOATS = 2560  # of queries, keys and decays that a workgroup holds at once
_SCAN_COLUMNS = 64


def _swap_of(node: ir.Node | None) -> bool:
    return (
        node is not None
        and node.op_type == "Transpose"
        and list(node.attributes.get_ints("perm") or ()) == [0, 1, 3, 2]
    )


def _resident_state(ctx: LoweringContext) -> Buffer | None:
    """The buffer of state that only this node reads and writes.

    It starts as zeros and never leaves the device, so a transposition on the way in and out can be left out.
    """
    past, present = ctx.node.inputs[Slot.STATE] if ctx.op.has(Slot.STATE) else None, ctx.node.outputs[1:2]
    if past is None or not present:
        return None
    chain, users = [past, present[0]], present[0].consumers()
    if (before := past.producer()) and _swap_of(before) and len(users) == 1 and _swap_of(users[0]) and before.inputs[0]:
        chain = [before.inputs[0], *chain, users[0].outputs[0]]
    cache = ctx.values.tensor(chain[0]).cache
    private = all(ctx.values.graph.uses[value] == 1 for value in chain)
    return cache.buffer if cache and private and cache.successor is chain[-1] else None


class _Call:
    """One node's operands as tensors over `(token, head, channel)`, with the activations applied."""

    def __init__(self, ctx: LoweringContext, geometry: Geometry) -> None:
        self.ctx, self.program, self.geometry = ctx, ctx.program, geometry
        self.count, self.requests = expr.product(token_axes(ctx.op)), requests_of(ctx.op)
        self.offsets = ctx.optional(Slot.CU_SEQLENS)
        self.longest = self.count if self.offsets else self.count // self.requests
        g = geometry
        keys, values = (self.count, g.key_heads, g.key_size), (self.count, g.heads, g.value_size)
        self.tensors = {
            name: self._stream(slot, keys if slot < 2 else values)
            for slot, name in enumerate(("query", "key", "value"))
        }
        if g.gated:
            self.tensors["decay"] = self._decay()
        if g.delta:
            sigmoid = ctx.op.attr("beta_activation", "none") == "sigmoid"
            self.tensors["beta"] = self._gate(Slot.BETA, 1, lambda x, _: scalar.apply("Sigmoid", x) if sigmoid else x)
        if self.offsets is not None:
            self.tensors["offset"] = self.program.inline(self.offsets)
            if held := self.program.held(self.offsets):
                self.program.checks.append(RangeCheck(held, self.count + 1, ctx.node.name or "", offsets=True))
        self.active = ctx.optional(Slot.CAPTURE_ACTIVE)
        if g.capture:
            self.tensors["captured"] = self._captured()

    def _stream(self, slot: int, shape: Shape) -> Tensor:
        packed = not self.ctx.op.has(Slot.KEY)
        source = self.program.inline(self.ctx.input(0 if packed else slot))
        width, first = source.count // self.count, packed * slot * self.geometry.key_heads * self.geometry.key_size
        return Tensor(
            shape,
            source.dtype,
            lambda at: source.reshaped((at[0], first + at[1] * shape[2] + at[2]), (self.count, width)),
            (source,),
        )

    def _gate(self, slot: Slot, channels: int, activate: Callable[[Scalar, Index], Scalar]) -> Tensor:
        source, shape = self.program.inline(self.ctx.input(slot)), (self.count, self.geometry.heads, channels)
        return Tensor(shape, _FLOAT, lambda at: activate(source.reshaped(at, shape), at), (source,))

    def _decay(self) -> Tensor:
        g, ctx = self.geometry, self.ctx

        def activate(x: Scalar, at: Index) -> Scalar:
            if g.gate is None:
                return x
            shift = ctx.input(Slot.DT_BIAS)
            each = shift.count // g.heads
            x = x + shift.reshaped((at[1], at[2] if each != 1 else 0), (g.heads, each))
            rate = scalar.apply("Exp", ctx.input(Slot.A_LOG).at(at[1:2]))
            if g.gate == "softplus":
                return scalar.apply("Neg", rate) * scalar.apply("Softplus", x)
            return scalar.constant(ctx.op.attr("gate_lower_bound", -5.0)) * scalar.apply("Sigmoid", rate * x)

        return self._gate(Slot.DECAY, g.key_size if g.per_key else 1, activate)

    def _captured(self) -> Tensor:
        counts, zero = self.program.inline(self.ctx.input(Slot.CAPTURE_COUNT)), scalar.dim(0)

        def at(index: Index) -> Scalar:
            count = scalar.apply("Min", counts.at(index), scalar.dim(self.geometry.capture))
            return (
                scalar.apply("Where", scalar.apply("Equal", self.active.at((0,)), zero), zero, count)
                if self.active
                else count
            )

        return Tensor((self.requests,), _INT32, at, (counts,))

    def share_buffer(self, names: Sequence[str], dtype: ir.DataType) -> None:
        """Copy some operands into one buffer, so that they take one binding."""
        present = [name for name in names if name in self.tensors]
        buffer = self.program.scratch(dtype, sum(self.tensors[name].count for name in present))
        start: Dim = 0
        for name in present:
            tensor, corner = self.tensors[name], (*[0] * (len(self.tensors[name].shape) - 1), start)
            self.program.copy(tensor, buffer, corner=corner)
            self.tensors[name] = _inside(buffer, start, tensor)
            start = start + tensor.count

    def readers(self, *names: str) -> dict[str, Function]:
        """`first(b)` is where request `b` starts, and the others read the operand of their name."""

        def first(b: Dim) -> Scalar:
            given = self.tensors.get("offset")
            return scalar.dim(scalar.as_index(given.at((b,)), self.count + 1) if given else b * self.longest)

        functions = {"first": reader({"b": self.requests + 1}, first)}
        for name, tensor in self.tensors.items():
            if name in names:
                functions[name] = reader(dict(zip("nhd", tensor.shape, strict=False)), _element_of(tensor))
        return functions

    def output_writer(self, out: Buffer) -> Function:
        shape = self.tensors["value"].shape
        return writer(dict(zip("nhd", shape, strict=True)), lambda *a: [Store(out, expr.ravel(a[:3], shape), a[3])])


def _element_of(tensor: Tensor) -> Callable[..., Scalar]:
    return lambda *at: tensor.at(at)


def _inside(buffer: Buffer, start: Dim, like: Tensor) -> Tensor:
    return Tensor(like.shape, like.dtype, lambda at: scalar.load(buffer, start + expr.ravel(at, like.shape)))


def _with_state(kernel: LegacyKernel, past: Buffer | None, present: Buffer, *, vectors: bool) -> None:
    kernel.options |= {"has_state": past is not None, "aliased": past is present, "vectors": vectors}
    if vectors:
        kernel.arrays["present"] = Array(present, True, 4)
        kernel.arrays |= {"past": Array(past, width=4)} if past and past is not present else {}
    else:
        kernel.functions["keep"] = writer({"i": present.count}, lambda i, x: [Store(present, i, x)])
        kernel.functions |= {"before": reader({"i": present.count}, lambda i: scalar.load(past, i))} if past else {}


def _recurrent(call: _Call, out: Buffer, past: Buffer | None, present: Buffer, update: Buffer) -> None:
    g, program, target = call.geometry, call.program, call.program.target
    lanes, threads = (8 if target.backend == "cuda" else 4), 128
    blocks = expr.ceil_div(g.value_size, threads // lanes)
    staged = min(
        max(_STAGED_FLOATS // ((2 + g.per_key) * g.key_size + threads // lanes), 1), 16, program.bound(call.longest)
    )
    kernel = LegacyKernel(
        "portable/delta_recurrent.wgsl", f"{OP_TYPE} (recurrent)", call.requests * g.heads * blocks, threads
    )
    kernel.options = {"g": g, "lanes": lanes, "staged": staged, "shuffles": target.subgroups, "sums": []}
    if call.longest == 1:
        kernel.by_head = dict.fromkeys(("query", "key"), g.key_size)
    kernel.loop_iterations = (call.longest // staged + 1) * (staged + 2)
    _with_state(
        kernel, past, present, vectors=g.key_size % 4 == 0 and program.bound(present.size) <= target.binding_bytes
    )
    kernel.functions["put"] = call.output_writer(out)
    if g.capture:
        captured = from_buffer(update, (update.count,), _FLOAT)
        program.copy(Tensor(captured.shape, _FLOAT, lambda _: scalar.constant(0)), update)
        kernel.functions["note"] = writer({"i": update.count}, lambda i, x: [Store(update, i, x)])
    shared = ((("decay", "beta"), _FLOAT), (("query", "key", "value"), g.dtype), (("offset", "captured"), _INT32))
    kernel.functions |= call.readers(*call.tensors.keys() - {"offset"})
    for names, dtype in shared:  # WebGPU promises only 8 bindings
        if not program.can_bind(kernel):
            call.share_buffer(names, dtype)
            kernel.functions |= call.readers(*call.tensors.keys() - {"offset"})
    program.steps.append(kernel)


def _is_one_step(call: _Call) -> bool:
    """Whether a CUDA block can hold a head's whole state, and all heads run at once."""
    g, target = call.geometry, call.program.target
    fits = g.key_size % 4 == 0 and max(-(-g.key_size // 32), 2) * -(-g.value_size // 64) <= 16
    few = call.program.bound(call.requests) * g.heads <= 2 * target.multiprocessors
    return target.backend == "cuda" and call.longest == 1 and not call.offsets and not g.capture and fits and few


def _one_step(call: _Call, out: Buffer, past: Buffer | None, present: Buffer) -> None:
    g, functions = call.geometry, call.readers(*call.tensors) | {"put": call.output_writer(out)}
    kernel = LegacyKernel("cuda/delta_step.cu", f"{OP_TYPE} (recurrent)", call.requests * g.heads, 512, functions)
    # The state can be read before the previous kernel ends if no other kernel writes it.
    early = past is present or (past is not None and past.kind == "constant")
    kernel.options, kernel.by_head = {"g": g, "sums": [], "epsilon": None}, dict.fromkeys(("query", "key"), g.key_size)
    kernel.options["early"] = early
    kernel.takes_map, kernel.takes_norm, kernel.in_two_calls = True, g.value_size, ("put",)
    _with_state(kernel, past, present, vectors=True)
    call.program.steps.append(kernel)


def _chunked(
    call: _Call, route: str, out: Buffer, past: Buffer | None, present: Buffer, regions: dict[str, Buffer]
) -> None:
    g, label = call.geometry, f"{OP_TYPE} ({route})"
    rows = {
        plural: Array(call.program.dense(call.tensors[name]))
        for plural, name in (("queries", "query"), ("keys", "key"))
    }
    chunks = expr.ceil_div(call.longest, routes.CHUNK)
    solve = LegacyKernel(
        "cuda/delta_chunk_solve.cu", label, call.requests * g.heads * chunks, 128, call.readers("decay", "beta")
    )
    solve.arrays = rows | {name: Array(buffer, True) for name, buffer in regions.items()}
    solve.sizes, solve.options, solve.shared_bytes = {"CHUNKS": chunks}, {"g": g}, 2 * routes.chunk_tile_bytes(g)
    groups = call.requests * g.heads * expr.ceil_div(g.value_size, _SCAN_COLUMNS)
    arrays = rows | {name: Array(buffer) for name, buffer in regions.items()}
    if route == "hopper_chunked":
        arrays |= {"values": Array(call.program.dense(call.tensors["value"])), "out": Array(out, True)}
        scan = LegacyKernel(
            "cuda/delta_hopper_scan.cu", label, groups, 256, call.readers(), shared_bytes=routes.hopper_shared_bytes(g)
        )
    else:
        functions = call.readers("value") | {"put": call.output_writer(out)}
        scan = LegacyKernel(
            "cuda/delta_chunk_scan.cu", label, groups, 128, functions, shared_bytes=routes.scan_shared_bytes(g)
        )
    scan.arrays, scan.options = arrays, {"g": g}
    _with_state(scan, past, present, vectors=False)
    call.program.steps += [solve, scan]


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    geometry, program = geometry_of(ctx.op), ctx.program
    call = _Call(ctx, geometry)
    route = choose_route(ctx, routes.ROUTES, geometry, call.count // call.requests)
    (result, out), (state, present), (captured, update) = (
        program.result(f.shape or (), f.dtype or _FLOAT) for f in ctx.results
    )
    if (past := _resident_state(ctx)) is not None:
        state, present = from_buffer(past, state.shape, _FLOAT), past
        program.updated.add(past)
    elif ctx.op.has(Slot.STATE):
        past = program.dense(ctx.input(Slot.STATE))
    recipe = routes.recipe(route, geometry, batch=call.requests, sequence=call.longest, tokens=call.count)
    if regions := region_buffers(ctx, recipe):
        _chunked(call, route.name, out, past, present, regions)
    elif _is_one_step(call):
        _one_step(call, out, past, present)
    else:
        _recurrent(call, out, past, present, update)
    return [result, state, captured]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
