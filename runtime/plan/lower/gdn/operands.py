"""A GatedDeltaNet node's inputs, in the one layout in which every template reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.gdn import Geometry, Slot, requests_of
from runtime.ops.gdn.geometry import token_axes
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, reader
from runtime.plan.ir.program import RangeCheck
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext


class Operands:
    """The inputs as lazy tensors with their activations applied, under the names by which templates call them.

    `query`, `key`, `value`, `decay` (a logarithm) and `beta` are `[token, head, channel]`, with the requests' tokens
    laid end to end. `cu_seqlens` and `capture_count` are vectors. Those that the node does not have are absent.
    """

    def __init__(self, ctx: LoweringContext, geometry: Geometry) -> None:
        self._ctx = ctx
        self._program = ctx.program
        self._geometry = geometry
        self.tokens = expr.product(token_axes(ctx.op))
        self.requests = requests_of(ctx.op)
        self.ragged = ctx.op.has(Slot.CU_SEQLENS)  # whether requests may differ in length
        self.max_length = self.tokens if self.ragged else self.tokens // self.requests

        self._tensors = {
            "query": self._by_head(Slot.QUERY, geometry.key_heads, geometry.key_size),
            "key": self._by_head(Slot.KEY, geometry.key_heads, geometry.key_size),
            "value": self._by_head(Slot.VALUE, geometry.heads, geometry.value_size),
        }
        if geometry.gated:
            self._tensors["decay"] = self._gate(Slot.DECAY, geometry.decays_per_head, self._activate_decay)
        if geometry.delta:
            self._tensors["beta"] = self._gate(Slot.BETA, 1, self._activate_beta)
        if self.ragged:
            self._tensors["cu_seqlens"] = self._checked_offsets()
        if geometry.capture_capacity:
            self._tensors["capture_count"] = self._capture_count()

    def readers(self, *names: str) -> dict[str, Function]:
        """`first(b)`, which gives the first token of request `b`, and a function for each named operand that exists."""
        functions = {"first": reader({"b": self.requests + 1}, self._first_token)}
        for name, tensor in self._tensors.items():
            if name in names:
                functions[name] = _element_reader(tensor)
        return functions

    def all_readers(self) -> dict[str, Function]:
        return self.readers("query", "key", "value", "decay", "beta", "capture_count")

    def capture_all(self) -> None:
        self._tensors["capture_count"] = Tensor(
            (self.requests,), ir.DataType.INT32, lambda _: scalar.dim(self.max_length)
        )

    def compute_once(self, *names: str) -> None:
        """For operands that several workgroups read."""
        for name in names:
            self._program.inline(self._tensors[name], cheap=True)

    def materialize(self, name: str) -> Buffer:
        """An operand in memory, for a template that addresses it itself."""
        return self._program.materialize(self._tensors[name])

    def pack(self, names: Sequence[str], dtype: ir.DataType) -> None:
        """Copy some operands into one buffer, so that readers made after this need one binding for them."""
        tensors = {name: self._tensors[name] for name in names if name in self._tensors}
        buffer = self._program.scratch(dtype, sum(tensor.count for tensor in tensors.values()))
        start: Dim = 0
        for name, tensor in tensors.items():
            leading_zeros = [0] * (len(tensor.shape) - 1)
            self._program.copy(tensor, buffer, corner=(*leading_zeros, start))
            self._tensors[name] = _stored_at(buffer, start, like=tensor)
            start = start + tensor.count

    def _by_head(self, slot: Slot, heads: int, head_size: int) -> Tensor:
        """The queries, the keys or the values. Where they are packed, they follow one another in each token's row."""
        if self._ctx.op.has(Slot.KEY):
            source = self._input(slot)
            first_column = 0
        else:
            source = self._input(Slot.QUERY)
            first_column = slot * self._geometry.key_heads * self._geometry.key_size
        rows = (self.tokens, source.count // self.tokens)

        def element(index: Index) -> Scalar:
            token, head, channel = index
            return source.reshaped((token, first_column + head * head_size + channel), rows)

        return Tensor((self.tokens, heads, head_size), source.dtype, element, sources=(source,))

    def _gate(self, slot: Slot, channels: int, activate: Callable[[Scalar, Index], Scalar]) -> Tensor:
        source = self._input(slot)
        shape = (self.tokens, self._geometry.heads, channels)

        def element(index: Index) -> Scalar:
            return activate(source.reshaped(index, shape), index)

        return Tensor(shape, ir.DataType.FLOAT, element, sources=(source,))

    def _activate_decay(self, raw: Scalar, index: Index) -> Scalar:
        geometry = self._geometry
        if geometry.gate_activation is None:
            return raw
        _, head, channel = index
        dt_bias = self._ctx.input(Slot.DT_BIAS)
        biases_per_head = dt_bias.count // geometry.heads
        bias_channel = 0 if biases_per_head == 1 else channel
        biased = raw + dt_bias.reshaped((head, bias_channel), (geometry.heads, biases_per_head))
        rate = scalar.apply("Exp", self._ctx.input(Slot.A_LOG).at((head,)))
        if geometry.gate_activation == "softplus":
            return scalar.apply("Neg", rate) * scalar.apply("Softplus", biased)
        lower_bound = scalar.constant(self._ctx.op.attr("gate_lower_bound", -5.0))
        return lower_bound * scalar.apply("Sigmoid", rate * biased)

    def _activate_beta(self, raw: Scalar, _index: Index) -> Scalar:
        if self._ctx.op.attr("beta_activation", "none") == "sigmoid":
            return scalar.apply("Sigmoid", raw)
        return raw

    def _checked_offsets(self) -> Tensor:
        offsets = self._input(Slot.CU_SEQLENS)
        if buffer := self._program.existing_buffer(offsets):
            self._program.checks.append(RangeCheck(buffer, self.tokens + 1, self._ctx.node.name or "", offsets=True))
        return offsets

    def _capture_count(self) -> Tensor:
        """The tokens to capture for each request: no more than there is room for, and none while capture is off."""
        active = self._ctx.optional(Slot.CAPTURE_ACTIVE)
        counts = self._input(Slot.CAPTURE_COUNT)
        zero = scalar.dim(0)

        def element(index: Index) -> Scalar:
            count = scalar.apply("Min", counts.at(index), scalar.dim(self._geometry.capture_capacity))
            if active is None:
                return count
            is_off = scalar.apply("Equal", active.at((0,)), zero)
            return scalar.apply("Where", is_off, zero, count)

        return Tensor((self.requests,), ir.DataType.INT32, element, sources=(counts,))

    def _first_token(self, request: Dim) -> Scalar:
        if not self.ragged:
            return scalar.dim(request * self.max_length)
        offset = self._tensors["cu_seqlens"].at((request,))
        return scalar.dim(scalar.as_index(offset, self.tokens + 1))

    def _input(self, slot: Slot) -> Tensor:
        return self._program.inline(self._ctx.input(slot))


def _element_reader(tensor: Tensor) -> Function:
    """Its indices are token `n`, head `h` and channel `d`, or as many of those as the tensor has axes."""
    return reader(dict(zip("nhd", tensor.shape, strict=False)), lambda *index: tensor.at(index))


def _stored_at(buffer: Buffer, start: Dim, *, like: Tensor) -> Tensor:
    return Tensor(like.shape, like.dtype, lambda index: scalar.load(buffer, start + expr.ravel(index, like.shape)))
