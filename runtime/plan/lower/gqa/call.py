"""An attention node as its routes see it: the functions, arrays and sizes that their kernels are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa import Geometry, Slot
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, Store, Work, map_kernel, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.gqa.head_rows import given_heads
from runtime.plan.lower.gqa.kv_cache import KEYS, VALUES, Cache, KVCache
from runtime.plan.lower.gqa.lengths import Lengths
from runtime.plan.lower.gqa.new_tokens import NewTokens
from runtime.plan.lower.gqa.options import AttentionOptions, RowSteps
from runtime.plan.lower.gqa.padding import count_keys


class PlannedRoute(NamedTuple):
    name: str
    splits: int  # of the KV cache
    regions: Mapping[str, Buffer]


class AttentionCall:
    """Indices are request `b`, new token `s`, head `h`, key `t` and channel `d`. A route writes to `out`.

    With `reads_in_place` there is no cache: the inputs hold all keys and values, and nothing is rotated or appended.
    """

    def __init__(
        self,
        ctx: LoweringContext,
        geometry: Geometry,
        route: PlannedRoute,
        *,
        inputs: Mapping[Slot, Tensor],
        max_tokens: Dim,
        reads_in_place: bool,
    ) -> None:
        regions = route.regions
        self._given = None
        if reads_in_place:
            geometry = replace(geometry, shares_kv=True)
            operands = [inputs[slot] for slot in (Slot.QUERY, Slot.KEY, Slot.VALUE)]
            self._given = given_heads(ctx.program, operands, geometry.head_size)
        counts = None
        if reads_in_place and not geometry.causal and geometry.window is None and Slot.BIAS in inputs:
            counts = count_keys(ctx, inputs[Slot.SEQLENS_K], inputs[Slot.BIAS], max_tokens)
        if counts:
            inputs = {**inputs, Slot.SEQLENS_K: counts.last_keys}
        self.unbiased_keys = counts.unbiased_keys if counts else None
        self.ctx = ctx
        self.program = ctx.program
        self.geometry = geometry
        self.splits = route.splits
        self.regions = regions
        self._route_name = route.name
        lengths = Lengths(ctx, geometry, inputs, max_tokens)
        self._inputs = inputs
        self.lengths = lengths
        self.batch = lengths.batch
        self.sequence = lengths.sequence
        self.new_tokens = NewTokens(ctx, geometry, inputs=inputs, lengths=lengths, regions=regions)
        if self._given:
            self.cache = KVCache(geometry=geometry, lengths=lengths, keys=self._given.keys, values=self._given.values)
        else:
            self.cache = KVCache(
                geometry=geometry,
                lengths=lengths,
                keys=Cache(ctx, geometry, KEYS, inputs=inputs, lengths=lengths, regions=regions),
                values=Cache(ctx, geometry, VALUES, inputs=inputs, lengths=lengths, regions=regions),
            )
        self.has_sink = Slot.SINK in inputs or ctx.op.attr("smooth_softmax", 0) == 1
        shape = (self.batch, self.sequence, geometry.heads * geometry.head_size)
        self.result, self.out = ctx.program.result(shape, ctx.dtype)

    # The queries in memory, for the routes that do not rotate and append in the attention kernel itself.

    @cached_property
    def _queries_as_given(self) -> Buffer | None:
        """The input's own buffer, if there is nothing to rotate, normalize or unpack."""
        if self._given:
            return self._given.queries.buffer
        if self.geometry.rotary or self.geometry.has_qk_norm or Slot.KEY not in self._inputs:
            return None
        return self.program.existing_buffer(self._inputs[Slot.QUERY], exact=True)

    @property
    def queries(self) -> Buffer:
        """`[batch, sequence, row_steps.queries, head size]`, after `add_rotate_and_append`."""
        return self._queries_as_given or self.regions["query"]

    @property
    def row_steps(self) -> RowSteps:
        if self._given is None:
            return RowSteps(queries=self.geometry.heads)
        queries, keys, values = self._given
        return RowSteps(
            first_query=queries.first, queries=queries.token_step, keys=keys.token_step, values=values.token_step
        )

    def add_rotate_and_append(self) -> None:
        """Add a kernel that appends the new keys and values, and fills `queries` unless they are read as given."""
        if self._given:
            return
        heads = self.geometry.kv_heads if self._queries_as_given else self.geometry.heads
        shape = (self.batch, self.sequence, heads, self.geometry.head_size)

        def stores(i: Dim) -> list[Store]:
            at = expr.unravel(i, shape)
            if self._queries_as_given:
                return self.cache.append(self.new_tokens, at)
            query = Store(self.queries, i, self.new_tokens.query(*at))
            return [query, *self.cache.append(self.new_tokens, at)]

        self.program.steps.append(map_kernel("rotate and append", expr.product(shape), stores))

    # Elements.

    def query(self, b: Dim, s: Dim, h: Dim, d: Dim) -> Scalar:
        """An element of `queries`."""
        if self._given:
            return self._given.queries.read(b, h, s, d)
        return scalar.load(self.queries, self._query_offset(b, s, h, d))

    def _query_offset(self, b: Dim, s: Dim, h: Dim, d: Dim) -> Dim:
        return expr.ravel((b, s, h, d), tuple(self.query_extents.values()))

    def bias(self, b: Dim, h: Dim, s: Dim, t: Dim) -> Scalar:
        max_tokens = self.lengths.max_tokens
        token = expr.clamp(t + self.lengths.first_cached_token(b), max_tokens)
        if Slot.BIAS not in self._inputs:
            return scalar.constant(0)
        shape = (self.batch, self.geometry.heads, self.sequence, max_tokens)
        return self._inputs[Slot.BIAS].broadcast((b, h, s, token), shape)

    def sink(self, h: Dim) -> Scalar:
        """A smooth softmax is a sink of zero."""
        return self._inputs[Slot.SINK].at((h,)) if Slot.SINK in self._inputs else scalar.constant(0)

    # Functions and arrays that templates use.

    @property
    def query_extents(self) -> dict[str, Dim]:
        """Also those of the output."""
        return {"b": self.batch, "s": self.sequence, "h": self.geometry.heads, "d": self.geometry.head_size}

    @property
    def score_extents(self) -> dict[str, Dim]:
        return {"b": self.batch, "h": self.geometry.heads, "s": self.sequence, "t": self.lengths.max_keys}

    @property
    def cache_extents(self) -> dict[str, Dim]:
        return {"b": self.batch, "h": self.geometry.kv_heads, "t": self.lengths.max_keys, "d": self.geometry.head_size}

    def decode_extents(self, heads: int) -> dict[str, Dim]:
        """Of the queries, keys or values of a single new token."""
        return {"b": self.batch, "h": heads, "d": self.geometry.head_size}

    def decode_reader(self, element: Callable[[Dim, Dim, Dim, Dim], Scalar], heads: int) -> Function:
        """`element` of the single new token."""
        return reader(self.decode_extents(heads), lambda b, h, d: element(b, 0, h, d))

    @cached_property
    def common_functions(self) -> Mapping[str, Function]:
        """The lengths, and the bias and the sink where there are any."""
        functions = {
            "total": reader({"b": self.batch}, self.lengths.num_keys),
            "num_new_tokens": reader({"b": self.batch}, self.lengths.num_new_tokens),
        }
        bias = reader(self.score_extents, self.bias)
        if bias.result is not scalar.constant(0):
            functions["bias"] = bias
        if self.has_sink:
            functions["sink"] = reader({"h": self.geometry.heads}, self.sink)
        return functions

    @property
    def has_bias(self) -> bool:
        """A bias that is known to be zero counts as none."""
        return "bias" in self.common_functions

    @property
    def bias_is_per_key(self) -> bool:
        """Whether it is the same for all queries, as a padding mask is."""
        b, h, s, t = (expr.index(name, extent) for name, extent in self.score_extents.items())
        return self.bias(b, h, s, t) is self.bias(b, h, 0, t)

    def cache_readers(self) -> dict[str, Function]:
        """The KV cache as functions, which take any type and layout."""
        extents = self.cache_extents
        return {"key": reader(extents, self.cache.keys.read), "value": reader(extents, self.cache.values.read)}

    def output_writer(self) -> Function:
        def stores(b: Dim, s: Dim, h: Dim, d: Dim, value: Scalar) -> list[Store]:
            return [Store(self.out, self._query_offset(b, s, h, d), value)]

        return writer(self.query_extents, stores)

    # Kernels.

    def attention_kernel(
        self,
        options: Options,
        *,
        groups: Dim,
        threads: int,
        functions: Mapping[str, Function],
        arrays: Mapping[str, Array],
        shared_bytes: int = 0,
        loop_iterations: Dim = 0,
    ) -> Kernel:
        """The route's main kernel. One that has the KV cache as the arrays `keys` and `values` gets their capacity.

        If they are in pages, or are read where they are given, it gets the functions `key_row` and `value_row` instead.
        """
        sizes = {"BATCH": self.batch, "SEQUENCE": self.sequence}
        keys = self.cache.keys
        values = self.cache.values
        if isinstance(options, AttentionOptions):
            has_rows = "keys" in arrays and (self.cache.is_paged or self._given is not None)
            options = replace(options, paged=has_rows and not self._given, has_rows=has_rows, steps=self.row_steps)
        if isinstance(options, AttentionOptions) and options.has_rows:
            extents = {"b": self.batch, "h": self.geometry.kv_heads, "t": self.lengths.max_keys}
            functions = {**functions, "key_row": reader(extents, keys.row), "value_row": reader(extents, values.row)}
        elif "keys" in arrays:
            assert isinstance(keys, Cache) and isinstance(values, Cache)
            sizes["KEY_CAPACITY"] = keys.capacity
            sizes["VALUE_CAPACITY"] = values.capacity
        work = self._work()
        return Kernel(
            label=f"{self.ctx.node.op_type} ({self._route_name})",
            options=options,
            groups=groups,
            threads=threads,
            functions=functions,
            arrays=arrays,
            sizes=sizes,
            shared_bytes=shared_bytes,
            loop_iterations=loop_iterations,
            bytes_moved=work.bytes_moved,
            operations=work.operations,
        )

    def visible_keys(self) -> tuple[Dim, Dim]:
        """Those that any query of a request sees, and those that an average one does."""
        geometry = self.geometry
        max_keys = self.lengths.max_keys
        keys_read = expr.minimum(max_keys, self.sequence + geometry.window - 1) if geometry.window else max_keys
        later_keys = self.sequence // 2 if geometry.causal else 0  # which an average query does not see
        return keys_read, expr.minimum(max_keys - later_keys, geometry.window or max_keys)

    def _work(self) -> Work:
        """Reading the visible keys and values and the queries once, writing the output, and two matmuls."""
        geometry = self.geometry
        keys_read, keys_per_query = self.visible_keys()
        row_bytes = geometry.row_size * (self.cache.keys.buffer.dtype.bitwidth // 8)
        cache_bytes = 2 * self.batch * geometry.kv_heads * keys_read * row_bytes
        query_elements = self.batch * self.sequence * geometry.heads * geometry.head_size
        query_bytes = query_elements * (geometry.dtype.bitwidth // 8)
        return Work(bytes_moved=cache_bytes + 2 * query_bytes, operations=4 * query_elements * keys_per_query)


RouteLowering = Callable[[AttentionCall], None]
