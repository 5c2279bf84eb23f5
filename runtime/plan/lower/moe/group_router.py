"""The lowering of MoEGroupRouter."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.ops.moe.group_router import BIAS, MIN_WEIGHT, OP_TYPE, PROJECTION, GroupRouter, geometry_of
from runtime.ops.moe.routes import MAX_EXPERTS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.moe.pairs import ranking_threads


@dataclass(frozen=True, kw_only=True)
class GroupRouterOptions(Options):
    template = "portable/experts_group_router.wgsl"

    router: GroupRouter


def _lower(ctx: LoweringContext) -> Tensor:
    ctx.refuse_outputs(1, 2)
    router = geometry_of(ctx.op)
    if ctx.op.has(PROJECTION) or router.experts > MAX_EXPERTS:
        raise Unsupported(f"no kernel takes a projection, or more than {MAX_EXPERTS} experts")
    logits = ctx.program.inline(ctx.input(0))
    bias = ctx.optional(BIAS)
    result, buffer = ctx.program.result(ctx.shape, ctx.dtype)

    def weight(token: Dim, expert: Dim) -> Scalar:
        return scalar.apply("Sigmoid", logits.reshaped((token, expert), ctx.shape))

    def score(token: Dim, expert: Dim) -> Scalar:
        return weight(token, expert) + bias.at((expert,)) if bias else weight(token, expert)

    def stores(token: Dim, expert: Dim, is_picked: Scalar) -> list[Store]:
        logarithm = scalar.apply("Log", scalar.apply("Max", weight(token, expert), scalar.constant(MIN_WEIGHT)))
        value = scalar.apply("Where", is_picked, logarithm, scalar.constant(router.sentinel))
        return [Store(buffer, token * router.experts + expert, value)]

    tokens = ctx.shape[0]
    extents = {"token": tokens, "expert": router.experts}
    kernel = Kernel(
        label=OP_TYPE,
        options=GroupRouterOptions(router=router),
        groups=tokens,
        threads=ranking_threads(router.experts),
        functions={"score": reader(extents, score), "put": writer(extents, stores, "b")},
        sizes={"ROWS": tokens, "WIDTH": router.experts},
    )
    ctx.program.steps.append(kernel)
    return result


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
