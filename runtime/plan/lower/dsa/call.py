"""A DynamicSparseAttention node up to its attention: new tokens prepared, the call validated, and the cache written."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.op_table import REDUCTIONS
from runtime.ops.dsa import OP_TYPE, Geometry, Slot, Status
from runtime.ops.dsa.routes import FEW_TOKENS
from runtime.ops.gqa.routes import NORMED
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Store, map_kernel, reader, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.rotary import rotated
from runtime.plan.lower.rows import Rows, add_reduce, normalized_heads
from runtime.plan.lower.writable import writable_copy

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_CACHES = (Slot.PAST_KEY, Slot.PAST_VALUE, Slot.AUXILIARY_KEY, Slot.AUXILIARY_VALUE)


def _any(*conditions: Scalar) -> Scalar:
    return reduce(partial(apply, "Or"), conditions)


def _outside(value: Scalar, low: Dim, high: Dim) -> Scalar:
    return _any(apply("Less", value, scalar.dim(low)), apply("Greater", value, scalar.dim(high)))


class SparseCall:
    def __init__(
        self, ctx: LoweringContext, geometry: Geometry, regions: dict[str, Buffer], *, unprepared: bool
    ) -> None:
        """If the call is `unprepared`, its kernels compute the new tokens where they need them."""
        self.ctx, self.program, self.g, self.unprepared = ctx, ctx.program, geometry, unprepared
        self.prepared, self._candidates, self._regions = regions["prepared"], regions["candidates"], regions
        self.batch, self.sequence, _ = ctx.shape
        self.tokens, self.selected = self.batch * self.sequence, ctx.op.shape(Slot.INDICES)[1]
        self.capacity = (ctx.results[1].shape or ())[2]
        self.auxiliary = ctx.op.shape(Slot.AUXILIARY_KEY)[2] if geometry.window else 0
        self._given = {s: self.program.inline(t) for s in Slot if s not in _CACHES and (t := ctx.optional(s))}
        buffers = {slot: scalar.buffers_of(tensor.flat()) for slot, tensor in self._given.items() if tensor.count != 0}
        self._roomy = len(set().union(*buffers.values())) + 8 <= self.program.target.bindings
        for slot in (slot for slot in buffers if len(buffers[slot]) > 1 and not self._roomy):
            self.program.dense(self._given[slot])
        self._sources = [self._new(slot) for slot in (Slot.QUERY, Slot.KEY, Slot.VALUE)]
        self._sources += [self._given[slot] for slot in (Slot.K_SCALE, Slot.V_SCALE, Slot.SINK) if slot in self._given]
        self._starts = [sum(tensor.count for tensor in self._sources[:n]) for n in range(len(self._sources))]

    def _total(self, b: Dim) -> Scalar:
        """The tokens of request `b`, new ones included, or one too many for the cache where there are more."""
        last = self._given[Slot.SEQLENS_K].reshaped((b,), (self.batch,))
        return apply("Max", apply("Min", last, scalar.dim(self.capacity)), scalar.dim(-1)) + scalar.dim(1)

    def _place(self, token: Dim) -> Scalar:
        return self._total(token // self.sequence) + scalar.dim(token % self.sequence - self.sequence)

    def _position(self, token: Dim) -> Scalar:
        given = self._given.get(Slot.POSITIONS)
        return given.reshaped((token,), (self.tokens,)) if given else self._place(token)

    def _new(self, slot: Slot) -> Tensor:
        """Queries, keys or values over `(token, head, channel)`, as they read once they are stored."""
        g, given = self.g, self._given
        shape = (self.tokens, g.kv_heads if slot else g.heads, g.head_size)
        source, first = (
            given.get(slot, given[Slot.QUERY]),
            (0, g.heads, g.heads + g.kv_heads)[slot] * (slot not in given),
        )
        read: Callable[[Index], Scalar] = lambda at: source.reshaped(  # noqa: E731
            (at[0], (first + at[1]) * g.head_size + at[2]), (self.tokens, source.shape[2])
        )
        if slot != Slot.VALUE and (gain := given.get(Slot(Slot.Q_NORM + slot))):
            read = normalized_heads(
                self.program,
                read,
                op_type=OP_TYPE,
                shape=shape,
                gain=gain,
                epsilon=g.epsilon,
                out=self._regions[NORMED[slot]],
            )

        def element(at: Index) -> Scalar:
            token, head, d = at

            def table(pair: Dim) -> tuple[Scalar, Scalar]:
                row = scalar.as_index(self._position(token), given[Slot.COS].shape[0])
                return given[Slot.COS].at((row, pair)), given[Slot.SIN].at((row, pair))

            width, offset = (0, 0) if slot == Slot.VALUE else (g.rotary, g.rotary_offset)
            x = scalar.select(
                scalar.less(d, offset),
                lambda: read(at),
                lambda: rotated(
                    lambda c: read((token, head, c + offset)),
                    table,
                    expr.maximum(d - offset, 0),
                    width=width,
                    interleaved=g.interleaved,
                ),
            )
            if not (slot and g.quantized):
                return scalar.cast(x, g.cache_dtype if slot else g.dtype)
            scale = given[Slot(Slot.K_SCALE + slot - 1)].at((head * g.head_size + d,))
            level = apply("Min", apply("Round", apply("Div", x, scale)), scalar.constant(127))
            return apply("Max", level, scalar.constant(-128)) * scale

        return Tensor(shape, _FLOAT, element, label=f"{OP_TYPE} (prepare)")

    def new(self, slot: int, token: Dim, head: Dim, d: Dim) -> Scalar:
        if self.unprepared:
            return self._sources[slot].at((token, head, d))
        return scalar.load(self.prepared, self._starts[slot] + expr.ravel((token, head, d), self._sources[slot].shape))

    def scale(self, which: int, head: Dim, d: Dim) -> Scalar:
        """What a cached key's or value's channel is multiplied by."""
        if not self.g.quantized:
            return scalar.constant(1)
        return scalar.load(self.prepared, self._starts[3 + which] + head * self.g.head_size + d)

    def sink(self, head: Dim) -> Scalar:
        if Slot.SINK not in self._given:
            return scalar.constant(0)
        return self._sources[-1].at((head,)) if self.unprepared else scalar.load(self.prepared, self._starts[-1] + head)

    def _bad_scales(self) -> Scalar:
        if not self.g.quantized:
            return scalar.constant(False, "b")

        def is_bad(at: Index) -> Scalar:
            zero, one, scales = scalar.constant(0), scalar.constant(1), [tensor.at(at) for tensor in self._sources[3:5]]
            tests = [(apply("IsNaN", x), apply("IsInf", x, one, one), apply("LessOrEqual", x, zero)) for x in scales]
            return scalar.convert(_any(*tests[0], *tests[1]), "i")

        rows, found = Rows(self._sources[3].shape, [0]), self._regions["bad_scales"]
        add_reduce(self.program, rows, label=f"{OP_TYPE} (scales)", element=rows.reader(is_bad), out=found)
        return scalar.load(found, 0, "b")

    def _faults(self) -> Tensor:
        """For each token, the first fault that is not in its indices."""
        given, bad_scales = self._given, self._bad_scales()

        def at(index: Index) -> Scalar:
            b, total = index[0] // self.sequence, self._total(index[0] // self.sequence)
            beyond = apply("Greater", total, given[Slot.TOTAL].reshaped((), ()))
            tests = {
                Status.SCALE: bad_scales,
                Status.LENGTH: _any(beyond, _outside(total, self.sequence, self.capacity)),
            }
            if self.g.rotary:
                tests[Status.POSITION] = _outside(self._position(index[0]), 0, given[Slot.COS].shape[0] - 1)
            tests[Status.COUNT] = _outside(given[Slot.COUNTS].at(index), 0, self.selected)
            if committed := given.get(Slot.COMMITTED):
                own = committed.reshaped((expr.clamp(b, committed.count),), (committed.count,))
                tests[Status.CURSOR] = apply("Not", apply("Equal", own, total - scalar.dim(self.sequence)))
            code = scalar.dim(0)
            for status, test in reversed(tests.items()):
                code = apply("Where", test, scalar.dim(int(status)), code)
            return code

        faults = Tensor((self.tokens,), _INT32, at, label=f"{OP_TYPE} (lengths)")
        if not self._roomy:
            self.program.dense(faults)
        return faults

    def check(self) -> LegacyKernel:
        """The kernel that validates the call and lists its rows."""
        program, given, faults = self.program, self._given, self._faults()
        threads, most_words = (1024, 8192) if program.target.backend == "cuda" else (256, 4064)
        extent = program.bound(self.auxiliary if self.g.window else self.capacity + 1)
        words, slots = min(extent // 32 + 1, most_words), program.bound(self.selected)
        threads = min(threads, max(-(-slots // 64) * 64, 128))
        functions = {
            "fault": reader({"token": self.tokens}, lambda token: faults.at((token,))),
            "chosen": reader({"token": self.tokens}, lambda token: given[Slot.COUNTS].at((token,))),
            "cached": reader({"b": self.batch}, self._total),
            "index": reader(
                {"token": self.tokens, "slot": self.selected},
                lambda *at: given[Slot.INDICES].at(at) if self.selected != 0 else scalar.dim(-1),
            ),
        }
        kernel = LegacyKernel("portable/sparse_check.wgsl", f"{OP_TYPE} (check)", self.tokens, threads, functions)
        kernel.arrays = {"candidates": Array(self._candidates, True)}
        kernel.sizes = {"TOKENS": self.tokens, "SEQUENCE": self.sequence, "SELECTED": self.selected}
        kernel.sizes |= {"CAPACITY": self.capacity, "AUXILIARY": self.auxiliary}
        kernel.options = {"words": words, "window": self.g.window, "Status": Status, "prepares": False, "lists": True}
        kernel.loop_iterations = (extent // (32 * words) + 1) * (words + slots) // threads + slots * (
            slots // threads + 1
        )
        return kernel

    def prepare(self) -> None:
        """Fill both regions. Where the bindings allow it, that is one launch."""
        program, kernel = self.program, self.check()
        threads, kernel.options["prepares"] = kernel.threads, self._roomy
        if self._roomy:
            groups = expr.ceil_div(self._sources[0].count, threads)
            kernel.functions["prepare"], kernel.groups = (
                writer({"i": groups * threads}, self._stores, ""),
                groups + self.tokens,
            )
        else:
            for tensor, start in zip(self._sources, self._starts, strict=True):
                program.copy(tensor, self.prepared, corner=(*[0] * (len(tensor.shape) - 1), start))
        program.steps.append(kernel)
        if program.bound(self.tokens) > FEW_TOKENS:
            rows = Rows((self.tokens,), [0])
            each = rows.reader(lambda at: scalar.load(self._candidates, 1 + at[0]))
            add_reduce(
                program,
                rows,
                label=f"{OP_TYPE} (status)",
                element=each,
                out=self._candidates,
                reduction=REDUCTIONS["ReduceMin"],
            )

    def _stores(self, i: Dim) -> list[Store]:
        stores = []
        for tensor, start in zip(self._sources, self._starts, strict=True):
            element = tensor.at(expr.unravel(expr.index("i", tensor.count), tensor.shape))
            stores.append(Store(self.prepared, start + i, element, scalar.less(i, tensor.count)))
        return stores

    def status(self) -> Scalar:
        most = self.program.bound(self.tokens)
        places = [1 + expr.clamp(token, self.tokens) for token in range(most)] if most <= FEW_TOKENS else [0]
        first = reduce(partial(apply, "Min"), (scalar.load(self._candidates, place) for place in places))
        return apply("Mod", first, scalar.dim(16))

    def _is_valid(self) -> Scalar:
        return apply("Equal", self.status(), scalar.dim(0))

    def count(self, token: Dim) -> Scalar:
        """A token's candidates. An invalid call has none, which makes its output zero."""
        return apply("Where", self._is_valid(), scalar.load(self._candidates, 1 + self.tokens + token), scalar.dim(0))

    def entry(self, token: Dim, slot: Dim) -> Scalar:
        return scalar.load(self._candidates, 1 + 2 * self.tokens + token * (self.selected + self.g.window) + slot)

    def present(self, which: int) -> Tensor | None:
        """The cache with the new keys or values in it, if anything reads it. Attention itself does not."""
        ctx, g = self.ctx, self.g
        if not ctx.is_used(1 + which):
            return None
        zero = scalar.constant(0, scalar.kind_of(g.cache_dtype))
        past = ctx.optional(Slot.PAST_KEY + which) or Tensor(ctx.results[1].shape or (), g.cache_dtype, lambda _: zero)
        present = writable_copy(ctx, past, output=1 + which)
        shape = self._sources[1].shape

        def stores(i: Dim) -> list[Store]:
            token, head, d = expr.unravel(i, shape)
            at = (token // self.sequence, head, scalar.as_index(self._place(token), self.capacity), d)
            x = self.new(1 + which, token, head, d)
            x = apply("Round", apply("Div", x, self.scale(which, head, d))) if g.quantized else x
            return [Store(present.buffer, expr.ravel(at, present.layout), x, self._is_valid())]

        if self.capacity != 0:
            self.program.steps.append(map_kernel(f"{OP_TYPE} (append)", expr.product(shape), stores))
        return present.tensor
