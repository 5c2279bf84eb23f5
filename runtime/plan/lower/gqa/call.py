"""A GroupQueryAttention node's tensors by request, token and head: its new tokens, and the cache that they join."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.gqa import OP_TYPE, Geometry, Slot, routes
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Store, map_kernel, reader, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.rotary import rotated
from runtime.plan.lower.rows import normalized_heads


@dataclass(frozen=True)
class CacheRows:
    """The keys or the values that attention reads: `[batch, kv_heads, capacity, row size]`."""

    buffer: Buffer
    capacity: Dim
    is_state: bool = False  # no earlier kernel of the step writes it


class AttentionCall:
    """Kernels count keys from the first that the cache holds, and `bound` is the most that they can meet."""

    def __init__(self, ctx: LoweringContext, geometry: Geometry, regions: dict[str, Buffer]) -> None:
        self.ctx, self.program, self.geometry, self.regions = ctx, ctx.program, geometry, regions
        self.batch, self.sequence, _ = ctx.shape
        self.present_shape = ctx.results[1].shape or ()
        self._longest: Dim = ctx.op.values(Slot.TOTAL)[0]
        self.bound = self.present_shape[2] + self.sequence if geometry.evicts else self._longest
        self.reach = min(self.program.bound(self.bound), geometry.window or 1 << 31)  # the most keys that a query sees
        caches = (Slot.PAST_KEY, Slot.PAST_VALUE, Slot.TOTAL)
        self.tensors = {
            slot: self.program.inline(t) for slot in Slot if slot not in caches and (t := ctx.optional(slot))
        }
        if not self.program.dims.holds(self._longest - self.sequence):
            raise Mismatch("total_sequence_length is less than the number of new tokens")
        if geometry.rotary and not self.program.dims.holds(self.tensors[Slot.COS].shape[0] - self._longest):
            raise Mismatch("the context is longer than the rotary tables")
        self._sources = [self._source(slot) for slot in (Slot.QUERY, Slot.KEY, Slot.VALUE)]
        self.caches = [self._cache(which) for which in (0, 1)]

    def _tokens(self, b: Dim) -> Dim:
        """Those of request `b` so far, new ones included."""
        last = self.tensors[Slot.SEQLENS_K].reshaped((b,), (self.batch,))
        return self.program.index(last, self._longest, self.ctx.node) + 1

    def _evicted(self, tokens: Dim) -> Dim:
        """How many of `tokens` a cache has dropped. It drops as many at once as it has room beyond the window."""
        if not self.geometry.evicts:
            return 0
        capacity = self.present_shape[2]
        step = expr.maximum(capacity - (self.geometry.window or 0) + 1, 1)
        return (expr.maximum(tokens - capacity, 0) + step - 1) // step * step

    def _origin(self, b: Dim) -> Dim:
        """The position of the first key."""
        if not self.geometry.evicts:
            return 0
        return self._evicted(scalar.as_index(scalar.dim(self._tokens(b)) - self.fresh(b), self._longest + 1))

    def total(self, b: Dim) -> Scalar:
        """The keys of request `b`, new ones included."""
        return scalar.dim(self._tokens(b) - self._origin(b))

    def fresh(self, b: Dim) -> Scalar:
        """The queries of request `b` that are not padding on the right."""
        most, given = scalar.dim(expr.minimum(self._tokens(b), self.sequence)), self.tensors.get(Slot.QUERY_SEQLENS)
        return apply("Max", apply("Min", given.at((b,)), most), scalar.dim(0)) if given else most

    def appended(self, b: Dim) -> Scalar:
        return scalar.dim(0) if self.geometry.shares_kv else self.fresh(b)

    def _own_state(self, which: int) -> Tensor | None:
        """The past, if it is state on the device that only this node reads, and that it gives the next value of."""
        past, output = self.ctx.optional(Slot.PAST_KEY + which), self.ctx.node.outputs[1 + which : 2 + which]
        return past if past and past.cache and past.uses == 1 and past.cache.successor in output else None

    def _cache(self, which: int) -> CacheRows:
        """What to append to: the state itself where it stays on the device, and else a copy of the past."""
        g, past = self.geometry, self.ctx.optional(Slot.PAST_KEY + which)
        if past and past.cache and not g.evicts and (g.shares_kv or self._own_state(which)):
            return CacheRows(past.cache.buffer, past.cache.capacity[2], is_state=not g.shares_kv)
        shape = (self.batch, g.kv_heads, self.bound if g.evicts else self.present_shape[2], g.row_size)
        buffer = self.regions.get(routes.STAGED[which]) or self.program.scratch(g.stored, expr.product(shape))
        zero = scalar.constant(0, scalar.kind_of(g.stored))

        def kept(at: Index) -> Scalar:
            if past is None or past.count == 0:
                return zero
            length = apply("Min", self.total(at[0]) - self.appended(at[0]), scalar.dim(past.shape[2]))
            row = past.at((*at[:2], expr.clamp(at[2], past.shape[2]), at[3]))
            return apply("Where", apply("Less", scalar.dim(at[2]), length), row, zero)

        if past is not None:
            self.program.inline(past)
        if (past is not None and past.count != 0) or self.ctx.is_used(1 + which):
            self.program.copy(Tensor(shape, g.stored, kept, label="copy of the cache"), buffer)
        return CacheRows(buffer, shape[2])

    def present(self, which: int) -> Tensor:
        """An output, once the new tokens are appended."""
        rows, state, dtype = self.caches[which], self._own_state(which), self.geometry.stored
        layout = (*self.present_shape[:2], rows.capacity, self.present_shape[3])
        present = whole = from_buffer(rows.buffer, self.present_shape, dtype, layout)

        def latest(at: Index) -> Scalar:
            t = at[2] + self._evicted(self._tokens(at[0])) - self._origin(at[0])
            row = whole.at((*at[:2], expr.clamp(t, rows.capacity), at[3]))
            held = apply("Less", scalar.dim(t), self.total(at[0]))
            return apply("Where", held, row, scalar.constant(0, row.kind))

        if self.geometry.evicts:
            present = Tensor(self.present_shape, dtype, latest, label="eviction")
            if state and state.cache:
                self.program.copy(present, state.cache.buffer, state.cache.capacity)
                present = from_buffer(state.cache.buffer, self.present_shape, dtype, state.cache.capacity)
        present.cache = state.cache if state else None
        return present

    def _position(self, b: Dim, s: Dim) -> Dim:
        given, rows = self.tensors.get(Slot.POSITIONS), self.tensors[Slot.COS].shape[0]
        if given is None:
            return scalar.as_index(scalar.dim(self._tokens(b) + s) - self.fresh(b), rows)
        # Without query_seqlens, a first prompt counts on from its very first position id.
        counts_on = apply("Equal", scalar.dim(self._longest), scalar.dim(self.sequence))
        position = scalar.select(
            scalar.constant(False, "b") if Slot.QUERY_SEQLENS in self.tensors else counts_on,
            lambda: given.at((0,) * len(given.shape)) + scalar.dim(s),
            lambda: given.broadcast((b, s), (self.batch, self.sequence)),
        )
        return self.program.index(position, rows, self.ctx.node)

    def _source(self, slot: Slot) -> Callable[[Index], Scalar]:
        """New queries, keys or values by `(b, s, head, d)`, before the rotary embedding."""
        g, op, source = self.geometry, self.ctx.op, self.tensors.get(slot, self.tensors[Slot.QUERY])
        first = 0 if slot in self.tensors else (0, g.heads, g.heads + g.kv_heads)[slot]
        if slot and g.shares_kv:
            return lambda _: scalar.constant(0)

        def read(at: Index) -> Scalar:
            return source.at((*at[:2], (first + at[2]) * g.head_size + at[3]))

        if slot == Slot.VALUE or not g.normalises:
            return read
        epsilon = op.attr(("q_norm_epsilon", "k_norm_epsilon")[slot], op.attr("qk_norm_epsilon", 1e-6))
        shape, gain = (
            (self.batch, self.sequence, g.kv_heads if slot else g.heads, g.head_size),
            self.tensors[Slot(Slot.Q_NORM + slot)],
        )
        return normalized_heads(
            self.program,
            read,
            op_type=OP_TYPE,
            shape=shape,
            gain=gain,
            epsilon=epsilon,
            out=self.regions[routes.NORMED[slot]],
        )

    def new(self, slot: int, b: Dim, s: Dim, head: Dim, d: Dim) -> Scalar:
        """A new query, key or value, after the rotary embedding."""

        def table(pair: Dim) -> tuple[Scalar, Scalar]:
            at = (self._position(b, s), pair)
            return self.tensors[Slot.COS].at(at), self.tensors[Slot.SIN].at(at)

        width = 0 if slot == Slot.VALUE else self.geometry.rotary
        return rotated(
            lambda c: self._sources[slot]((b, s, head, c)), table, d, width=width, interleaved=self.geometry.interleaved
        )

    def _offset(self, which: int, b: Dim, head: Dim, t: Dim, column: Dim) -> Dim:
        return ((b * self.geometry.kv_heads + head) * self.caches[which].capacity + t) * self.geometry.row_size + column

    def _scale(self, which: int, head: Dim, d: Dim) -> Scalar:
        scales = self.tensors[Slot(Slot.K_SCALE + which)]
        return scales.reshaped((0 if scales.count == 1 else head * self.geometry.head_size + d,), (scales.count,))

    def _encoded(self, which: int, b: Dim, s: Dim, head: Dim, column: Dim) -> Scalar:
        """An element of a new row of the cache. A byte of 4-bit levels has the earlier channel low, each plus 8."""
        g = self.geometry

        def level(d: Dim) -> Scalar:
            x = apply("Div", scalar.cast(self.new(1 + which, b, s, head, d), g.dtype), self._scale(which, head, d))
            if g.stored.is_floating_point():
                return scalar.cast(x, g.stored)
            half = 1 << (g.cache_bits - 1)
            return apply("Max", apply("Min", apply("Round", x), scalar.constant(half - 1)), scalar.constant(-half))

        if g.cache_bits != 4:
            return level(column) if g.cache_bits else self.new(1 + which, b, s, head, column)
        return (
            level(2 * column)
            + level(expr.clamp(2 * column + 1, g.head_size)) * scalar.constant(16)
            + scalar.constant(0x88)
        )

    def cached(self, which: int, b: Dim, head: Dim, t: Dim, d: Dim) -> Scalar:
        bits, buffer = self.geometry.cache_bits, self.caches[which].buffer
        x = scalar.load(buffer, self._offset(which, b, head, t, d // 2 if bits == 4 else d))
        x = scalar.bits(x, d % 2 * 4, 4) - scalar.dim(8) if bits == 4 else x
        return scalar.convert(x, "f") * self._scale(which, head, d) if bits else x

    def appending(self, b: Dim, s: Dim, head: Dim, d: Dim) -> list[Store]:
        """What puts an element of a new key and value in the caches. A head or channel past their end does nothing."""
        g = self.geometry
        kv, column = expr.clamp(head, g.kv_heads), expr.clamp(d, g.row_size)
        t = scalar.as_index(self.total(b) - self.fresh(b) + scalar.dim(s), self.bound)
        real = apply("And", scalar.less(head, g.kv_heads), apply("Less", scalar.dim(s), self.fresh(b)))
        real = apply("And", real, scalar.less(d, g.row_size))
        return [
            Store(rows.buffer, self._offset(which, b, kv, t, column), self._encoded(which, b, s, kv, column), real)
            for which, rows in enumerate([] if g.shares_kv else self.caches)
        ]

    def prepare(self) -> None:
        """Append the keys and values, and rotate the queries into their region unless they can be read as they are."""
        g, source = self.geometry, self.tensors[Slot.QUERY]
        as_given = not (g.rotary or g.normalises) and Slot.KEY in self.tensors and self.program.held(source, exact=True)
        self.queries: Buffer = as_given or self.regions["query"]
        shape = (self.batch, self.sequence, g.kv_heads if as_given else g.heads, g.head_size)

        def stores(i: Dim) -> list[Store]:
            at = expr.unravel(i, shape)
            return [Store(self.queries, i, self.new(Slot.QUERY, *at))] * (not as_given) + self.appending(*at)

        self.program.steps.append(map_kernel("rotate and append", expr.product(shape), stores))

    def query(self, *at: Dim) -> Scalar:
        return scalar.load(self.queries, expr.ravel(at, tuple(self.token_extents().values())))

    def bias(self, b: Dim, h: Dim, s: Dim, t: Dim) -> Scalar:
        given, shape = self.tensors.get(Slot.BIAS), (self.batch, self.geometry.heads, self.sequence, self._longest)
        position = expr.clamp(t + self._origin(b), self._longest)
        return given.broadcast((b, h, s, position), shape) if given else scalar.constant(0)

    @property
    def has_sink(self) -> bool:
        return Slot.SINK in self.tensors or self.ctx.op.attr("smooth_softmax", 0) == 1

    def sink(self, h: Dim) -> Scalar:
        return self.tensors[Slot.SINK].at((h,)) if Slot.SINK in self.tensors else scalar.constant(0)

    def kernel(self, template: str, route: str, groups: Dim, threads: int) -> LegacyKernel:
        """A kernel that can read lengths, the bias and the sinks."""
        g = self.geometry
        functions = {
            name: reader({"b": self.batch}, read) for name, read in (("total", self.total), ("fresh", self.fresh))
        }
        bias = reader({"b": self.batch, "h": g.heads, "s": self.sequence, "t": self.bound}, self.bias)
        functions |= {} if bias.result is scalar.constant(0) else {"bias": bias}
        functions |= {"sink": reader({"h": g.heads}, self.sink)} if self.has_sink else {}
        options = {"g": g, "has_bias": "bias" in functions, "has_sink": self.has_sink, "sums": []}
        kernel = LegacyKernel(template, f"{OP_TYPE} ({route})", groups, threads, functions, options=options)
        kernel.sizes = {"BATCH": self.batch, "SEQUENCE": self.sequence}
        if route != "merge":
            keys = expr.minimum(self.bound, self.sequence + g.window - 1) if g.window else self.bound
            seen = expr.minimum(
                self.bound - self.sequence // 2 * g.causal, g.window or self.bound
            )  # by an average query
            channels = self.batch * self.sequence * g.heads * g.head_size
            rows = 2 * self.batch * g.kv_heads * keys * g.row_size * (self.caches[0].buffer.dtype.bitwidth // 8)
            kernel.moved, kernel.operations = rows + channels * (g.dtype.bitwidth // 4), 4 * channels * seen
        self.program.steps.append(kernel)
        return kernel

    def with_arrays(self, kernel: LegacyKernel, *, appends: bool, **arrays: Array) -> None:
        keys, values = self.caches
        kernel.arrays = {"keys": Array(keys.buffer, appends), "values": Array(values.buffer, appends)} | arrays
        kernel.sizes |= {"KEY_CAPACITY": keys.capacity, "VALUE_CAPACITY": values.capacity}

    def with_cache_readers(self, kernel: LegacyKernel) -> None:
        cache = {"b": self.batch, "h": self.geometry.kv_heads, "t": self.bound, "d": self.geometry.head_size}
        for which, name in enumerate(("key", "value")):
            kernel.functions[name] = reader(cache, partial(self.cached, which))

    def head_extents(self, slot: int) -> dict[str, Dim]:
        """Of a single new token's queries, keys or values."""
        g = self.geometry
        return {"b": self.batch, "h": g.kv_heads if slot else g.heads, "d": g.head_size}

    def token_extents(self) -> dict[str, Dim]:
        return {"b": self.batch, "s": self.sequence, "h": self.geometry.heads, "d": self.geometry.head_size}

    def output_writer(self, out: Buffer) -> Function:
        tokens = self.token_extents()
        return writer(tokens, lambda *args: [Store(out, expr.ravel(args[:4], tuple(tokens.values())), args[4])])
