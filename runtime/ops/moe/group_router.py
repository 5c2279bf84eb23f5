"""`com.microsoft.MoEGroupRouter`: DeepSeek-V3's router, which picks groups of experts and then experts in them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.facts import Fact, Op, Unknown

OP_TYPE = "MoEGroupRouter"
BIAS = 1
PROJECTION = 2
MIN_WEIGHT = 1e-20  # whose logarithm stands for that of any smaller weight


@dataclass(frozen=True, kw_only=True)
class GroupRouter:
    experts: int
    top_k: int
    groups: int
    top_groups: int
    summed: int  # the best experts of a group, whose scores add up to its own
    sentinel: float = -1e4  # what the experts that are not picked are given

    @property
    def group_size(self) -> int:
        return self.experts // self.groups


def geometry_of(op: Op) -> GroupRouter:
    experts = op.shape(PROJECTION)[0] if op.has(PROJECTION) else op.shape()[-1]
    if not isinstance(experts, int):
        raise Unknown
    groups = op.attr("n_group", 1)
    if groups < 1 or experts % groups:
        raise Mismatch(f"{experts} experts do not make {groups} equal groups")
    router = GroupRouter(
        experts=experts,
        top_k=op.required("top_k"),
        groups=groups,
        top_groups=op.attr("topk_group", 1),
        summed=min(op.attr("group_topk", 2), experts // groups),
        sentinel=op.attr("router_sentinel", -1e4),
    )
    if not 1 <= router.top_groups <= groups or not 1 <= router.top_k <= router.top_groups * router.group_size:
        raise Mismatch(f"{router.top_groups} of {groups} groups cannot give {router.top_k} of {experts} experts")
    return router


def output_facts(op: Op) -> list[Fact]:
    """The scores for MoE, and the two optional outputs of float32. Each has a row for each token."""
    experts = geometry_of(op).experts
    op.require(BIAS, experts)
    shape = (expr.product(op.shape()[:-1]), experts)
    return [Fact(op.dtype(), shape), Fact(ir.DataType.FLOAT, shape), Fact(ir.DataType.FLOAT, shape)]
