"""Weights quantised in blocks along `k`. They stay as the model has them, and kernels unpack what they read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.plan.ir import scalar
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import LoweringContext

Element = Callable[[Dim, Dim], Scalar]  # at `(column, depth)`


@dataclass(frozen=True)
class QuantizedWeight:
    """`words` holds the levels, if they can be read 16 bytes at a time with one constant scale and zero point."""

    bits: int
    level: Element
    scale: Element
    zero: Element
    words: Buffer | None

    def at(self, index: Index) -> Scalar:
        return self(*index)

    def __call__(self, column: Dim, depth: Dim) -> Scalar:
        return (self.level(column, depth) - self.zero(column, depth)) * self.scale(column, depth)


def constants_of(ctx: LoweringContext, node: ir.Node, slots: Sequence[int]) -> list[np.ndarray | None]:
    return [ctx.values.graph.array(node.inputs[slot]) if slot < len(node.inputs) else None for slot in slots]


def _joined(program: Program, parts: Sequence[np.ndarray], dtype: ir.DataType) -> Tensor:
    flat = [part.reshape(-1) for part in parts]
    if len(flat) == 1:
        return program.constant(flat[0], dtype)
    buffer = program.constant_buffer(flat, dtype)
    return from_buffer(buffer, (buffer.count,), dtype)


def _words(program: Program, parts: Sequence[np.ndarray]) -> Tensor:
    padded = (np.pad(part.reshape(-1), (0, -part.size % 4)) if part.size % 4 else part.reshape(-1) for part in parts)
    return _joined(program, [raw.view(np.int32) for raw in padded], ir.DataType.INT32)


def _field(words: Tensor, index: Dim, width: int) -> Scalar:
    """Unsigned fields of `width` bits, the lowest first."""
    fields = 32 // width
    return scalar.convert(scalar.bits(words.at((index // fields,)), index % fields * width, width), "f")


def quantized(
    ctx: LoweringContext, nodes: Sequence[ir.Node], slots: tuple[int, int, int], n: int, k: int, block: int
) -> QuantizedWeight:
    """The weights of `nodes`, laid end to end in `n` columns. `slots` hold their data, scales and zero points."""
    program, bits, blocks = ctx.program, ctx.op.attr("bits", 4), -(-k // block)
    given = zip(*(constants_of(ctx, node, slots) for node in nodes), strict=True)
    data, scales, zeros = ([part for part in parts if part is not None] for parts in given)
    if not data or data[0].dtype != np.uint8 or bits not in (2, 4, 8) or (ctx.op.has(slots[2]) and not zeros):
        raise Unsupported("its weights are not constant bytes of 2, 4 or 8 bits a value")
    packed = bool(zeros) and zeros[0].dtype == np.uint8
    row, zero_row = sum(part.size for part in data) // n * 8 // bits, -(-blocks * bits // 8) * 8 // bits
    factors = _joined(program, scales, ctx.op.dtype(slots[1])) if scales else ctx.input(slots[1])
    zero_count = n * (zero_row * bits // 8 if packed else blocks) * bool(zeros)
    if row < k or factors.count != n * blocks or sum(part.size for part in zeros) != zero_count:
        raise Mismatch("the sizes of its weights, scales and zero points do not agree")
    words = _words(program, data)
    points = _words(program, zeros) if packed else zeros and _joined(program, zeros, ctx.op.dtype(slots[2]))

    def zero(column: Dim, depth: Dim) -> Scalar:
        if not isinstance(points, Tensor):
            return scalar.constant(1 << (bits - 1))
        return (
            _field(points, column * zero_row + depth // block, bits)
            if packed
            else points.at((column * blocks + depth // block,))
        )

    def scale(column: Dim, depth: Dim) -> Scalar:
        return factors.reshaped((column, depth // block), (n, blocks))

    whole = bits > 2 and row == k and block * bits % 128 == 0 and scales and (packed or not zeros)
    held = program.held(words) if whole and expr.fixed([words.count])[0] * 4 <= program.target.binding_bytes else None
    return QuantizedWeight(bits, lambda column, depth: _field(words, column * row + depth, bits), scale, zero, held)
