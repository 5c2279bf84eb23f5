"""The queries, keys and values of a call's new tokens: unpacked, normalized, rotated and rounded as they are stored."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.ops.dsa import KEYS, NORM_GAINS, OP_TYPE, VALUES, KvSlots, Slot
from runtime.ops.gqa.routes import NORMED
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Store, reader
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.rotary import rotated
from runtime.plan.lower.rows import normalized_heads

_Read = Callable[[Index], Scalar]  # takes `(token, head, channel)`
_SCALES = {kv.new: kv.scale for kv in (KEYS, VALUES)}


class NewTokens:
    """The new tokens, and with them the cache scales and the sinks.

    If they are `prepared`, kernels load them from the region of that name, where they lie end to end. Otherwise each
    kernel computes what it needs.
    """

    def __init__(self, call: SparseCall, *, prepared: bool) -> None:
        self.prepared = prepared
        self._call = call
        self.tensors = {slot: _new_tensor(call, slot) for slot in (Slot.QUERY, Slot.KEY, Slot.VALUE)}
        for slot in (Slot.K_SCALE, Slot.V_SCALE, Slot.SINK):
            if slot in call.inputs:
                self.tensors[slot] = call.inputs[slot]
        self._starts: dict[Slot, Dim] = {}
        start: Dim = 0
        for slot, tensor in self.tensors.items():
            self._starts[slot] = start
            start += tensor.count

    @property
    def buffer(self) -> Buffer:
        return self._call.regions["prepared"]

    def read(self, slot: Slot, *at: Dim) -> Scalar:
        tensor = self.tensors[slot]
        if not self.prepared:
            return tensor.at(at)
        return scalar.load(self.buffer, self._starts[slot] + expr.ravel(at, tensor.shape))

    def reader(self, slot: Slot) -> Function:
        """The kernel function that reads the queries, the keys or the values."""
        extents = dict(zip("bhd", self.tensors[slot].shape, strict=True))
        return reader(extents, partial(self.read, slot))

    def cache_scale(self, kv: KvSlots, head: Dim, d: Dim) -> Scalar:
        """What a cached key's or value's channel is multiplied by."""
        geometry = self._call.geometry
        if not geometry.quantized:
            return scalar.constant(1)
        return self.read(kv.scale, head * geometry.head_size + d)

    def sink(self, head: Dim) -> Scalar:
        """The extra logit of a head's softmax. That of `smooth_softmax` is 0."""
        return self.read(Slot.SINK, head) if Slot.SINK in self.tensors else scalar.constant(0)

    def stores(self, i: Dim) -> list[Store]:
        """Fill the region from one kernel, whose invocation `i` stores element `i` of each tensor."""
        stores = []
        for slot, tensor in self.tensors.items():
            element = tensor.at(expr.unravel(expr.index("i", tensor.count), tensor.shape))
            stores.append(Store(self.buffer, self._starts[slot] + i, element, scalar.less(i, tensor.count)))
        return stores

    def add_copies(self) -> None:
        """Fill the region with a launch for each tensor."""
        for slot, tensor in self.tensors.items():
            outer_axes = (0,) * (len(tensor.shape) - 1)
            self._call.program.copy(tensor, self.buffer, corner=(*outer_axes, self._starts[slot]))


def _new_tensor(call: SparseCall, slot: Slot) -> Tensor:
    """Queries, keys or values over `(token, head, channel)`, as they read once they are stored."""
    shape = (call.tokens, call.geometry.heads_of(slot), call.geometry.head_size)
    read = _normalized(call, slot, shape, partial(_unpacked, call, slot))

    def element(at: Index) -> Scalar:
        x = read(at) if slot == Slot.VALUE else _rotated(call, read, at)
        return _as_stored(call, slot, x, at)

    return Tensor(shape, ir.DataType.FLOAT, element, label=f"{OP_TYPE} (prepare)")


def _unpacked(call: SparseCall, slot: Slot, at: Index) -> Scalar:
    token, head, d = at
    if slot in call.inputs:
        source = call.inputs[slot]
    else:
        source = call.inputs[Slot.QUERY]
        head = call.geometry.first_packed_head(slot) + head
    return source.reshaped((token, head * call.geometry.head_size + d), (call.tokens, source.shape[2]))


def _normalized(call: SparseCall, slot: Slot, shape: Shape, read: _Read) -> _Read:
    if slot not in NORM_GAINS or NORM_GAINS[slot] not in call.inputs:
        return read
    return normalized_heads(
        call.program,
        read,
        op_type=OP_TYPE,
        shape=shape,
        gain=call.inputs[NORM_GAINS[slot]],
        epsilon=call.geometry.epsilon,
        out=call.regions[NORMED[slot]],
    )


def _rotated(call: SparseCall, read: _Read, at: Index) -> Scalar:
    token, head, d = at
    geometry = call.geometry
    offset = geometry.rotary_offset

    def cos_and_sin(pair: Dim) -> tuple[Scalar, Scalar]:
        row = scalar.as_index(call.rotary_position(token), call.inputs[Slot.COS].shape[0])
        return call.inputs[Slot.COS].at((row, pair)), call.inputs[Slot.SIN].at((row, pair))

    def read_from_offset(channel: Dim) -> Scalar:
        return read((token, head, channel + offset))

    def rotated_channel() -> Scalar:
        channel = expr.maximum(d - offset, 0)
        return rotated(read_from_offset, cos_and_sin, channel, width=geometry.rotary, interleaved=geometry.interleaved)

    return scalar.select(scalar.less(d, offset), lambda: read(at), rotated_channel)


def _as_stored(call: SparseCall, slot: Slot, x: Scalar, at: Index) -> Scalar:
    """`x` after a round trip through the type that holds it."""
    geometry = call.geometry
    if slot == Slot.QUERY:
        return scalar.cast(x, geometry.dtype)
    if not geometry.quantized:
        return scalar.cast(x, geometry.cache_dtype)
    _, head, d = at
    scale = call.inputs[_SCALES[slot]].at((head * geometry.head_size + d,))
    level = apply("Min", apply("Round", apply("Div", x, scale)), scalar.constant(127))
    return apply("Max", level, scalar.constant(-128)) * scale
