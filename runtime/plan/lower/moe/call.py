"""What the lowering of a route of MoE is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runtime.graph.expr import Dim
from runtime.ops.moe import Geometry
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, reader, writer
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.moe.banks import Bank


@dataclass(frozen=True, kw_only=True)
class Matmul:
    """One launch's matmul of pairs with a bank. `out` has a row for each pair, at its position in the sorted order."""

    label: str
    bank: Bank
    x: Buffer
    x_row: Function  # from a position to its row of `x`
    out: Buffer
    put: Function  # stores a result, given its position and its column in the bank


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

    @property
    def mean_rows(self) -> float:
        """An expert's share of the most pairs that a call has."""
        return self.program.bound(self.all_pairs) / self.geometry.experts

    def matmuls(self) -> list[Matmul]:
        """From the tokens to the region `activations`, and from there to `results`."""
        order = self.regions.get("order")  # the pairs of a single token are not sorted
        positions = {"position": self.all_pairs}
        token_row = reader(positions, lambda position: scalar.load(order, position) if order else scalar.dim(0))
        own_row = reader(positions, scalar.dim)
        activations = self.regions["activations"]
        results = self.regions["results"]
        geometry = self.geometry
        up = [self._matmul("up", bank, self.x, token_row, activations, geometry.width) for bank in self.up]
        down = [self._matmul("down", bank, activations, own_row, results, geometry.hidden_size) for bank in self.down]
        return up + down

    def _matmul(self, name: str, bank: Bank, x: Buffer, x_row: Function, out: Buffer, stride: int) -> Matmul:
        def stores(position: Dim, column: Dim, value: Scalar) -> list[Store]:
            return [Store(out, position * stride + bank.columns.start + column, value)]

        put = writer({"position": self.all_pairs, "column": len(bank.columns)}, stores)
        return Matmul(label=f"{self.label} {name}", bank=bank, x=x, x_row=x_row, out=out, put=put)

    def add_for_all_tokens(self, kernel: Kernel) -> None:
        self.program.steps.append(replace(kernel, for_all_requests=self.stacks_rows))
