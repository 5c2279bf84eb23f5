"""Lowerings of softmax and its logarithm."""

from __future__ import annotations

from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows, add_softmax


def _softmax(ctx: LoweringContext) -> Tensor:
    source = ctx.program.inline(ctx.input(0))
    if ctx.op.opset < 13:  # which flattens all the axes from `axis` on
        rows = Rows(ctx.shape, range(ctx.op.axis(ctx.op.attr("axis", 1)), len(ctx.shape)))
    else:
        rows = Rows(ctx.shape, [ctx.op.axis(ctx.op.attr("axis", -1))])
    result, buffer = ctx.program.result(ctx.shape, ctx.dtype)
    add_softmax(
        ctx.program,
        rows,
        label=ctx.node.op_type,
        element=rows.reader(source.at),
        put=rows.writer(buffer),
        log=ctx.node.op_type == "LogSoftmax",
    )
    return result


LOWERINGS: dict[str, Lowering] = {"LogSoftmax": _softmax, "Softmax": _softmax}
