"""What the lowering of a route of MoE is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runtime.graph.expr import Dim
from runtime.ops.moe import Geometry
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.moe.banks import Bank


@dataclass(frozen=True, kw_only=True)
class ExpertsCall:
    ctx: LoweringContext
    geometry: Geometry
    label: str
    tokens: Dim  # of one request
    stacks_rows: bool  # whether the tokens of all requests are sorted and multiplied together
    all_tokens: Dim  # that are so
    x: Buffer
    up: Sequence[Bank]
    down: Sequence[Bank]
    regions: Mapping[str, Buffer]

    @property
    def program(self) -> Program:
        return self.ctx.program

    @property
    def all_pairs(self) -> Dim:
        return self.all_tokens * self.geometry.top_k

    def add_for_all_tokens(self, kernel: Kernel) -> None:
        self.program.steps.append(replace(kernel, for_all_requests=self.stacks_rows))
