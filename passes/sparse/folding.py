"""Heads that select different keys, folded into the batch.

The op has one selection for each token of a row. So each group of heads that select alike becomes a row of its own:
row `b * groups + g` has the heads of group `g` of request `b`. Only views are added, and a cache stays where it lies.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.builder import Builder
from passes.sparse.operands import Operands
from runtime.graph.expr import Dim


@dataclass(frozen=True)
class Fold:
    """`groups` are runs of consecutive heads."""

    build: Builder
    batch: Dim
    groups: int

    @property
    def rows(self) -> Dim:
        return self.batch * self.groups

    def by_head(self, value: ir.Value) -> ir.Value:
        """`[batch or 1, n, ...]` as `[rows, m, ...]`. Each of the `n` serves a run of heads, and may be repeated."""
        if self.groups == 1:
            return value
        build = self.build
        requests, count, *rest = build.analysis.shape(value)
        assert isinstance(count, int)
        repeated = math.lcm(count, self.groups)
        if (requests, count) != (self.batch, repeated):
            spread = build.reshape(value, (requests, count, 1, *rest))
            value = build.expand(spread, (self.batch, count, repeated // count, *rest))
        return build.reshape(value, (self.rows, repeated // self.groups, *rest))

    def operands(self, operands: Operands) -> Operands:
        if self.groups == 1:
            return operands
        build = self.build
        shape = build.analysis.shape(operands.query)
        _, sequence, heads, size = shape
        members = heads // self.groups

        def finish(output: ir.Value) -> ir.Value:
            by_group = build.reshape(output, (self.batch, self.groups, sequence, members * size))
            return operands.finish(build.reshape(build.transpose(by_group, (0, 2, 1, 3)), shape))

        by_token = build.reshape(operands.query, (self.batch, sequence, self.groups, members * size))
        return replace(
            operands,
            query=build.reshape(build.transpose(by_token, (0, 2, 1, 3)), (self.rows, sequence, members, size)),
            keys=list(map(self.by_head, operands.keys)),
            values=list(map(self.by_head, operands.values)),
            finish=finish,
        )
