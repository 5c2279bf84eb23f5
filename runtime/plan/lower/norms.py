"""Lowerings of layer, RMS and Lp norms, with their residual and gated forms."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.options import RmsNorm
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows, add_norm, add_reduce


def _stored_type(ctx: LoweringContext) -> ir.DataType:
    """The type to store the result in: its own, or the 16-bit one that its only reader casts it to."""
    output = ctx.node.outputs[0]
    readers = output.consumers()
    if ctx.dtype != ir.DataType.FLOAT or ctx.values.graph.uses[output] != 1:
        return ctx.dtype
    if len(readers) != 1 or readers[0].op_type != "Cast":
        return ctx.dtype
    cast_type = ir.DataType(readers[0].attributes["to"].as_int())
    return cast_type if cast_type in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else ctx.dtype


def _as_prologue(
    program: Program, source: Tensor, *, gain: Tensor, epsilon: float, width: Dim, stored_type: ir.DataType
) -> RmsNorm | None:
    """An RMS norm in the form that a matmul can take over. That needs rows in memory, and a constant gain."""
    buffer = program.existing_buffer(source)
    if buffer is None or buffer.dtype != stored_type or gain.array is None or gain.shape != (width,):
        return None
    is_exact = np.array_equal(gain.array.astype(stored_type.numpy()), gain.array)
    gain_buffer = program.constant_buffer([gain.array], stored_type if is_exact else ir.DataType.FLOAT)
    return RmsNorm(source=buffer, gain=gain_buffer, epsilon=epsilon, width=len(gain.array))


def _normalized_rows(ctx: LoweringContext) -> Rows:
    return Rows(ctx.shape, range(ctx.op.axis(ctx.op.attr("axis", -1)), len(ctx.shape)))


def _normalize(
    ctx: LoweringContext, source: Tensor, *, gain: Tensor, bias: Tensor | None, centered: bool, epsilon: float
) -> Tensor:
    program = ctx.program
    program.inline(source, cheap=True)
    rows = _normalized_rows(ctx)
    result, buffer = program.result(ctx.shape, _stored_type(ctx))
    result.dtype = ctx.dtype

    def affine(index: Index, value: Scalar) -> Scalar:
        value = value * program.inline(gain).broadcast(index, ctx.shape)
        if bias:
            value = value + program.inline(bias).broadcast(index, ctx.shape)
        return value

    # `put` is built first, because inlining the gain or the bias may move part of the source to memory.
    functions = {"put": rows.writer(buffer, affine), "element": rows.reader(source.at)}
    prologue = None
    if not centered and not bias:
        prologue = _as_prologue(program, source, gain=gain, epsilon=epsilon, width=rows.width, stored_type=buffer.dtype)
    add_norm(
        program,
        rows,
        label=ctx.node.op_type,
        functions=functions,
        epsilon=epsilon,
        centered=centered,
        as_prologue=prologue,
    )
    return result


def _statistics(ctx: LoweringContext, source: Tensor, *, centered: bool, epsilon: float) -> list[Tensor | None]:
    """Each row's mean, if `centered`, and the inverse of its deviation."""
    if not ctx.is_used(1) and not ctx.is_used(2):
        return []
    program = ctx.program
    rows = _normalized_rows(ctx)

    def averaged(term: Callable[[Index], Scalar], finish: Callable[[Scalar], Scalar]) -> Tensor:
        def epilogue(total: Scalar) -> Scalar:
            return finish(scalar.apply("Div", total, scalar.convert(scalar.dim(rows.width), "f")))

        result, buffer = program.result(ctx.results[1].shape or (), ir.DataType.FLOAT)
        add_reduce(program, rows, label=ctx.node.op_type, element=rows.reader(term), out=buffer, epilogue=epilogue)
        return result

    def square(index: Index) -> Scalar:
        value = source.at(index) - mean.broadcast(index, ctx.shape) if mean else source.at(index)
        return value * value

    def inverse_root(variance: Scalar) -> Scalar:
        return scalar.apply("Reciprocal", scalar.apply("Sqrt", variance + scalar.constant(epsilon)))

    mean = averaged(source.at, lambda average: average) if centered else None
    inverse_deviation = averaged(square, inverse_root)
    return [mean, inverse_deviation] if centered else [inverse_deviation]


def _norm(ctx: LoweringContext) -> list[Tensor | None]:
    source = ctx.input(0)
    centered = ctx.node.op_type == "LayerNormalization"
    epsilon = ctx.op.attr("epsilon", 1e-5)
    if ctx.op.attr("stash_type", ir.DataType.FLOAT) != ir.DataType.FLOAT:
        ctx.refuse_outputs(1, 2)
    normalized = _normalize(ctx, source, gain=ctx.input(1), bias=ctx.optional(2), centered=centered, epsilon=epsilon)
    return [normalized, *_statistics(ctx, source, centered=centered, epsilon=epsilon)]


def _skip_norm(ctx: LoweringContext) -> list[Tensor | None]:
    """The norm of input + skip + an optional bias. That sum is the fourth output."""
    ctx.refuse_outputs(1, 2)
    centered = ctx.node.op_type == "SkipLayerNormalization"
    source = ctx.input(0)
    skip = ctx.input(1)
    input_bias = ctx.optional(4 if centered else 3)

    def residual_at(index: Index) -> Scalar:
        value = source.at(index) + skip.broadcast(index, ctx.shape)
        if input_bias:
            value = value + input_bias.broadcast(index, ctx.shape)
        return value

    residual = ctx.computed(residual_at, [source, skip, input_bias])
    bias = ctx.optional(3) if centered else None
    epsilon = ctx.op.attr("epsilon", 1e-12)
    normalized = _normalize(ctx, residual, gain=ctx.input(2), bias=bias, centered=centered, epsilon=epsilon)
    return [normalized, None, None, residual]


def _gated_norm(ctx: LoweringContext) -> Tensor:
    """The RMS norm of each head, times the SiLU or the sigmoid of a gate."""
    program = ctx.program
    gain = ctx.input(1)
    source = program.inline(ctx.input(0), cheap=True)
    gate = program.inline(ctx.input(2))
    head_size = gain.shape[0]
    shape = (*ctx.shape[:-1], ctx.shape[-1] // head_size, head_size)
    rows = Rows(shape, [len(shape) - 1])
    result, buffer = program.result(ctx.shape, ctx.dtype)

    def epilogue(index: Index, value: Scalar) -> Scalar:
        gate_value = gate.reshaped(index, shape)
        activation = scalar.apply("Sigmoid", gate_value)
        if ctx.op.attr("activation", "silu") != "sigmoid":
            activation = gate_value * activation
        return value * gain.at(index[-1:]) * activation

    functions = {
        "element": rows.reader(lambda index: source.reshaped(index, shape)),
        "put": rows.writer(buffer, epilogue),
    }
    add_norm(program, rows, label=ctx.node.op_type, functions=functions, epsilon=ctx.op.attr("epsilon", 1e-5))
    return result


def _lp_norm(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    axis = ctx.op.axis(ctx.op.attr("axis", -1))
    is_l2 = ctx.op.attr("p", 2) == 2
    source = program.inline(ctx.input(0), cheap=True)
    rows = Rows(ctx.shape, [axis])
    norms, buffer = program.result(with_axis(ctx.shape, axis, 1), ir.DataType.FLOAT)

    def term(index: Index) -> Scalar:
        value = source.at(index)
        return value * value if is_l2 else scalar.apply("Abs", value)

    def epilogue(total: Scalar) -> Scalar:
        return scalar.apply("Sqrt", total) if is_l2 else total

    def at(index: Index) -> Scalar:
        norm = norms.broadcast(index, ctx.shape)
        zero = scalar.constant(0)
        is_zero = scalar.apply("Equal", norm, zero)
        return scalar.apply("Where", is_zero, zero, scalar.apply("Div", source.at(index), norm))

    add_reduce(program, rows, label="LpNormalization", element=rows.reader(term), out=buffer, epilogue=epilogue)
    return ctx.computed(at, [source, norms])


LOWERINGS: dict[str, Lowering] = {
    "LayerNormalization": _norm,
    "LpNormalization": _lp_norm,
    "RMSNormalization": _norm,
    "SimplifiedLayerNormalization": _norm,
    f"{MICROSOFT}.GatedRMSNorm": _gated_norm,
    f"{MICROSOFT}.SkipLayerNormalization": _skip_norm,
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_norm,
}
