"""Lowerings of the ops that surround a recurrence: short convolutions, gates and gated norms."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.plan import scalar
from runtime.plan.lower_rows import Rows
from runtime.plan.scalar import Scalar, Unsupported
from runtime.plan.site import Lowering, Site
from runtime.plan.tensor import Tensor, pick

_MAX_TAPS = 32  # products for each output, which are written out one by one
TAKE_NO_TOKENS = ("CausalConvWithState", f"{MICROSOFT}.CausalConvWithState")  # and still hand on their state


def _conv(site: Site) -> Tensor:
    source, weight, bias = site.program.inline(site.input(0), cheap=True), site.input(1), site.optional(2)
    if (
        len(site.shape) != 3
        or expr.symbols(*weight.shape)
        or expr.product(weight.shape[1:]) not in range(_MAX_TAPS + 1)
    ):
        raise Unsupported("only short convolutions along one axis have a kernel")
    (outputs, inputs, taps), attr = expr.fixed(weight.shape), site.op.attr
    before, (stride,), (gap,) = attr("pads", [0, 0])[0], attr("strides", [1]), attr("dilations", [1])

    def at(index: Index) -> Scalar:
        b, channel, position = index
        first, total = (
            channel // (outputs // attr("group", 1)) * inputs,
            bias.at((channel,)) if bias else scalar.constant(0),
        )
        for tap in range(taps):
            t = position * stride + tap * gap - before
            inside = scalar.apply("And", scalar.less(-1, t), scalar.less(t, source.shape[2]))
            for c in range(inputs):
                x = source.at((b, first + c, expr.clamp(t, source.shape[2])))
                total = total + scalar.apply("Where", inside, x, scalar.constant(0)) * weight.at((channel, c, tap))
        return total

    return site.computed(at, [source, weight, bias])


def _causal_conv(site: Site) -> list[Tensor | None]:
    source, weight, bias, past = (
        site.program.inline(site.input(0), cheap=True),
        site.input(1),
        site.optional(2),
        site.optional(3),
    )
    taps, state, gap = weight.shape[2], site.results[1].shape or (), site.op.attr("dilation", 1)
    if not isinstance(taps, int) or taps > _MAX_TAPS:
        raise Unsupported("only short convolutions have a kernel")

    def joined(b: Dim, channel: Dim, t: Dim) -> Scalar:
        old = (state[2], lambda i: past.at((b, channel, i)) if past else scalar.constant(0))
        new = (source.shape[2], lambda i: source.at((b, channel, i)))
        pieces = [piece for piece in (old, new) if piece[0] != 0]
        return pick(t, pieces) if pieces and 0 not in state[:2] else scalar.constant(0)

    def at(index: Index) -> Scalar:
        b, channel, t = index
        products = (joined(b, channel, t + tap * gap) * weight.at((channel, 0, tap)) for tap in range(taps))
        total = sum(products, bias.at((channel,)) if bias else scalar.constant(0))
        return total if site.op.attr("activation", "none") == "none" else total * scalar.apply("Sigmoid", total)

    held = [tensor for tensor in (source, past) if tensor]
    present = site.program.lazy(
        state, site.dtype, lambda i: joined(i[0], i[1], i[2] + source.shape[2]), held, computes=False
    )
    return [site.computed(at, [*held, weight, bias]), present]


def _gate(site: Site) -> list[Tensor | None]:
    raw, shift, rate, beta = site.input(0), site.input(1), site.input(2), site.optional(3)
    decay = site.computed(
        lambda at: rate.at(at[-1:]) * scalar.apply("Softplus", raw.at(at) + shift.at(at[-1:])), [raw, shift, rate]
    )
    return [decay, site.computed(lambda at: scalar.apply("Sigmoid", beta.at(at)), [beta]) if beta else None]


def _gated_norm(site: Site) -> Tensor:
    program, gain = site.program, site.input(1)
    source, gate = program.inline(site.input(0), cheap=True), program.inline(site.input(2))
    shape = (*site.shape[:-1], site.shape[-1] // gain.shape[0], gain.shape[0])
    rows, (result, buffer) = Rows(shape, [len(shape) - 1]), program.result(site.shape, site.dtype)

    def finish(at: Index, value: Scalar) -> Scalar:
        z = gate.reshaped(at, shape)
        opened = scalar.apply("Sigmoid", z)
        return value * gain.at(at[-1:]) * (opened if site.op.attr("activation", "silu") == "sigmoid" else z * opened)

    functions = {"element": rows.reader(lambda at: source.reshaped(at, shape)), "put": rows.writer(buffer, finish)}
    rows.kernel(program, "norm", site.node.op_type, functions, centred=False, epsilon=site.op.attr("epsilon", 1e-5))
    return result


def _lp_norm(site: Site) -> Tensor:
    program, axis, squares = site.program, site.op.axis(site.op.attr("axis", -1)), site.op.attr("p", 2) == 2
    source = program.inline(site.input(0), cheap=True)
    rows = Rows(site.shape, [axis])
    sizes, buffer = program.result((*site.shape[:axis], 1, *site.shape[axis + 1 :]), ir.DataType.FLOAT)
    element = rows.reader(lambda at: source.at(at) * source.at(at) if squares else scalar.apply("Abs", source.at(at)))
    rows.reduce(
        program, "LpNormalization", element, buffer, lambda total: scalar.apply("Sqrt", total) if squares else total
    )

    def at(index: Index) -> Scalar:
        size, zero = sizes.broadcast(index, site.shape), scalar.constant(0)
        return scalar.apply(
            "Where", scalar.apply("Equal", size, zero), zero, scalar.apply("Div", source.at(index), size)
        )

    return site.computed(at, [source, sizes])


LOWERINGS: dict[str, Lowering] = {
    "CausalConvWithState": _causal_conv,
    "Conv": _conv,
    "LpNormalization": _lp_norm,
    f"{MICROSOFT}.CausalConvWithState": _causal_conv,
    f"{MICROSOFT}.GatedRMSNorm": _gated_norm,
    f"{MICROSOFT}.LinearAttentionGate": _gate,
}
