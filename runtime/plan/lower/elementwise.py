"""Lowerings of ops that compute each element from the same element of their inputs."""

from __future__ import annotations

from functools import partial, reduce

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.op_table import ELEMENTWISE
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext

_MAY_OVERFLOW = ("Abs", "Add", "Mul", "Neg", "Sub")


def lower_table_op(ctx: LoweringContext, name: str) -> Tensor:
    """Lower a node as the entry `name` of `ELEMENTWISE`."""
    inputs = ctx.inputs()
    entry = ELEMENTWISE[name]
    typed_input = inputs[-1] if name == "Where" else inputs[0]
    if entry.snippet(scalar.kind_of(typed_input.dtype)) is None:
        raise Unsupported(f"no kernel takes {inputs[0].dtype.numpy().name}")
    attributes = [scalar.constant(ctx.op.attr(*attribute)) for attribute in entry.attributes]

    def wrapped(value: Scalar) -> Scalar:
        """Kernels compute int32 in 64 bits, and whether it overflows must not depend on what is fused."""
        return scalar.cast(value, ctx.dtype) if ctx.dtype == ir.DataType.INT32 and name in _MAY_OVERFLOW else value

    def at(index: Index) -> Scalar:
        operands = [tensor.broadcast(index, ctx.shape) for tensor in inputs]
        if gelu := _short_gelu(ctx, name, operands):
            return gelu
        if name in ("Add", "Min", "Max"):  # of any number of inputs
            return wrapped(reduce(partial(scalar.apply, name), operands))
        if name == "Pow":
            operands[1] = scalar.convert(operands[1], "f")
        return wrapped(scalar.apply(name, *operands, *attributes))

    return ctx.computed(at, inputs)


def _short_gelu(ctx: LoweringContext, name: str, operands: list[Scalar]) -> Scalar | None:
    """A 16-bit Gelu on CUDA, or the `erf(x) + 1` of one, in so few instructions that a matmul's epilogue hides them."""
    if ctx.program.target.backend != "cuda" or ctx.dtype.bitwidth != 16:
        return None
    if name == "Gelu":
        (x,) = operands
        return scalar.constant(0.5) * x * scalar.one_plus_erf(x * scalar.constant(0.5**0.5))
    erf = next((operand for operand in operands if operand.op == "Erf"), None)
    if name != "Add" or erf is None or len(operands) != 2 or scalar.constant(1) not in operands:
        return None
    (x,) = erf.args
    if x.op == "Div" and x.args[1].op == "constant" and 1 <= x.args[1].data <= 2:
        x = x.args[0] * scalar.constant(1 / x.args[1].data)
    return scalar.one_plus_erf(x)


def _cast(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    if source.dtype == ctx.dtype:
        return ctx.moved(lambda index: source.at(index), [source])
    return ctx.computed(lambda index: scalar.cast(source.at(index), ctx.dtype), [source])


def _clip(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    lower = ctx.optional(1)
    upper = ctx.optional(2)

    def limited(value: Scalar, op_type: str, limit: Tensor | None, attribute: str) -> Scalar:
        if limit:
            return scalar.apply(op_type, value, limit.reshaped((), ()))
        constant = ctx.op.attr(attribute)  # where the limits were before opset 11
        return value if constant is None else scalar.apply(op_type, value, scalar.constant(constant))

    def at(index: Index) -> Scalar:
        raised = limited(source.at(index), "Max", lower, "min")
        return limited(raised, "Min", upper, "max")

    return ctx.computed(at, [source, lower, upper])


def _biased_activation(ctx: LoweringContext, activation: str, *attributes: float) -> Tensor:
    source = ctx.input(0)
    bias = ctx.optional(1)

    def at(index: Index) -> Scalar:
        value = source.at(index)
        if bias:
            value = value + bias.broadcast(index, ctx.shape)
        return _short_gelu(ctx, activation, [value]) or scalar.apply(
            activation, value, *map(scalar.constant, attributes)
        )

    return ctx.computed(at, [source, bias])


def _linear_attention_gate(ctx: LoweringContext) -> list[Tensor | None]:
    """The gates of a delta rule: `decay = scale * softplus(source + bias)`, and `beta = sigmoid(beta_logits)`."""
    source = ctx.input(0)
    bias = ctx.input(1)
    scale = ctx.input(2)
    beta_logits = ctx.optional(3)

    def decay_at(index: Index) -> Scalar:
        head = index[-1:]
        return scale.at(head) * scalar.apply("Softplus", source.at(index) + bias.at(head))

    decay = ctx.computed(decay_at, [source, bias, scale])
    if beta_logits is None:
        return [decay, None]
    beta = ctx.computed(lambda index: scalar.apply("Sigmoid", beta_logits.at(index)), [beta_logits])
    return [decay, beta]


LOWERINGS: dict[str, Lowering] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    f"{MICROSOFT}.BiasGelu": lambda ctx: _biased_activation(ctx, "Gelu"),
    f"{MICROSOFT}.FastGelu": lambda ctx: _biased_activation(ctx, "GeluTanh"),
    f"{MICROSOFT}.LinearAttentionGate": _linear_attention_gate,
    f"{MICROSOFT}.QuickGelu": lambda ctx: _biased_activation(ctx, "Swish", ctx.op.attr("alpha", 1.702)),
}
