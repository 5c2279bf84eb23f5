"""A node being lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from runtime.graph.expr import Shape
from runtime.graph.facts import Fact, Index, Op
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.values import ValueTable


@dataclass
class LoweringContext:
    """What a lowering is given: the node, its inputs as tensors, and the inferred type and shape of each result."""

    values: ValueTable
    op: Op
    results: list[Fact]
    may_store_inputs: bool = True  # of a lazy result, if its expression would grow large

    @property
    def program(self) -> Program:
        return self.values.program

    @property
    def node(self) -> ir.Node:
        return self.op.node

    @property
    def shape(self) -> Shape:
        assert self.results[0].shape is not None
        return self.results[0].shape

    @property
    def dtype(self) -> ir.DataType:
        assert self.results[0].dtype is not None
        return self.results[0].dtype

    def input(self, slot: int) -> Tensor:
        self.op.fact(slot)
        value = self.node.inputs[slot]
        assert value is not None
        return self.values.tensor(value)

    def optional(self, slot: int) -> Tensor | None:
        return self.input(slot) if self.op.has(slot) else None

    def inputs(self) -> list[Tensor]:
        return [self.input(slot) for slot in range(len(self.node.inputs))]

    def is_used(self, slot: int) -> bool:
        return slot < len(self.node.outputs) and self.values.graph.uses[self.node.outputs[slot]] > 0

    def refuse_outputs(self, *slots: int) -> None:
        if any(map(self.is_used, slots)):
            raise Unsupported("no kernel gives its optional outputs")

    def computed(self, at: Callable[[Index], Scalar], sources: Iterable[Tensor | None]) -> Tensor:
        """The node's result as a lazy tensor that does arithmetic on `sources`."""
        return self.lazy(self.shape, at, sources, computes=True)

    def moved(self, at: Callable[[Index], Scalar], sources: Iterable[Tensor | None]) -> Tensor:
        """The node's result as a lazy tensor that only moves elements of `sources`."""
        return self.lazy(self.shape, at, sources, computes=False)

    def lazy(
        self, shape: Shape, at: Callable[[Index], Scalar], sources: Iterable[Tensor | None], *, computes: bool
    ) -> Tensor:
        if self.may_store_inputs:
            return self.program.lazy(shape, self.dtype, at, filter(None, sources), computes=computes)
        return Tensor(shape, self.dtype, cache(at), tuple(filter(None, sources)), computes)


Lowering = Callable[[LoweringContext], Tensor | list[Tensor | None]]
