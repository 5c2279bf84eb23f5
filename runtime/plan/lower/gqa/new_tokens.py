"""The queries, keys and values of a GroupQueryAttention call's new tokens: unpacked, normalized and rotated."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.gqa import OP_TYPE, Geometry, Slot, routes
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.gqa.lengths import Lengths
from runtime.plan.lower.rotary import rotated
from runtime.plan.lower.rows import normalized_heads

_Reader = Callable[[Index], Scalar]  # by (request, token, head, channel)


class NewTokens:
    """Elements by request `b`, new token `s`, head and channel `d`. Making one adds the kernels of the QK norm."""

    def __init__(
        self,
        ctx: LoweringContext,
        geometry: Geometry,
        *,
        inputs: Mapping[Slot, Tensor],
        lengths: Lengths,
        regions: Mapping[str, Buffer],
    ) -> None:
        if geometry.rotary and not ctx.program.dims.holds(inputs[Slot.COS].shape[0] - lengths.max_tokens):
            raise Mismatch("the context is longer than the rotary tables")
        self._ctx = ctx
        self._geometry = geometry
        self._inputs = inputs
        self._lengths = lengths
        self._queries = self._unpacked(Slot.QUERY, first_packed_head=0)
        self._keys = self._unpacked(Slot.KEY, first_packed_head=geometry.heads)
        self._values = self._unpacked(Slot.VALUE, first_packed_head=geometry.heads + geometry.kv_heads)
        if geometry.has_qk_norm:
            self._queries = self._normalized(
                self._queries,
                heads=geometry.heads,
                gain=Slot.Q_NORM,
                epsilon_name="q_norm_epsilon",
                out=regions[routes.NORMED_QUERY],
            )
        if geometry.has_qk_norm and not geometry.shares_kv:
            self._keys = self._normalized(
                self._keys,
                heads=geometry.kv_heads,
                gain=Slot.K_NORM,
                epsilon_name="k_norm_epsilon",
                out=regions[routes.NORMED_KEY],
            )

    def query(self, b: Dim, s: Dim, head: Dim, d: Dim) -> Scalar:
        return self._rotated(self._queries, (b, s, head, d))

    def key(self, b: Dim, s: Dim, head: Dim, d: Dim) -> Scalar:
        return self._rotated(self._keys, (b, s, head, d))

    def value(self, b: Dim, s: Dim, head: Dim, d: Dim) -> Scalar:
        return self._values((b, s, head, d))

    def _unpacked(self, slot: Slot, *, first_packed_head: int) -> _Reader:
        """Reads the input at `slot` or, if there is none, its heads of the packed query input."""
        if slot != Slot.QUERY and self._geometry.shares_kv:
            return lambda _: scalar.constant(0)
        source = self._inputs.get(slot, self._inputs[Slot.QUERY])
        first_head = 0 if slot in self._inputs else first_packed_head

        def read(at: Index) -> Scalar:
            b, s, head, d = at
            return source.at((b, s, (first_head + head) * self._geometry.head_size + d))

        return read

    def _normalized(self, read: _Reader, *, heads: int, gain: Slot, epsilon_name: str, out: Buffer) -> _Reader:
        op = self._ctx.op
        epsilon = op.attr(epsilon_name, op.attr("qk_norm_epsilon", 1e-6))
        shape = (self._lengths.batch, self._lengths.sequence, heads, self._geometry.head_size)
        return normalized_heads(
            self._ctx.program, read, op_type=OP_TYPE, shape=shape, gain=self._inputs[gain], epsilon=epsilon, out=out
        )

    def _rotated(self, read: _Reader, at: Index) -> Scalar:
        b, s, head, d = at

        def channel(index: Dim) -> Scalar:
            return read((b, s, head, index))

        def cos_and_sin(pair: Dim) -> tuple[Scalar, Scalar]:
            entry = (self._position(b, s), pair)
            return self._inputs[Slot.COS].at(entry), self._inputs[Slot.SIN].at(entry)

        return rotated(channel, cos_and_sin, d, width=self._geometry.rotary, interleaved=self._geometry.interleaved)

    def _position(self, b: Dim, s: Dim) -> Dim:
        """The row of the rotary tables."""
        lengths = self._lengths
        table_rows = self._inputs[Slot.COS].shape[0]
        given = self._inputs.get(Slot.POSITIONS)
        if given is None:
            position = scalar.dim(lengths.num_tokens(b) + s) - lengths.num_new_tokens(b)
            return scalar.as_index(position, table_rows)
        # Without query_seqlens, a first prompt counts on from its very first position id.
        if Slot.QUERY_SEQLENS in self._inputs:
            counts_on = scalar.constant(False, "b")
        else:
            counts_on = apply("Equal", scalar.dim(lengths.max_tokens), scalar.dim(lengths.sequence))
        position = scalar.select(
            counts_on,
            lambda: given.at((0,) * len(given.shape)) + scalar.dim(s),
            lambda: given.broadcast((b, s), (lengths.batch, lengths.sequence)),
        )
        return self._ctx.program.index(position, table_rows, self._ctx.node)
