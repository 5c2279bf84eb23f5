"""What each ONNX value has been lowered to so far."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Shape
from runtime.graph.facts import Fact, Facts, Index
from runtime.graph.levels import LEVEL_TYPES, as_words, unsigned_offset
from runtime.ops.routing import MAX_ELEMENTS
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.kernel import Function
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import STORABLE, Buffer, Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor


class ValueTable:
    def __init__(self, graph: Graph, program: Program) -> None:
        self.graph = graph
        self.program = program
        self.start_over()

    def start_over(self) -> None:
        """Forget all values, so that nodes can be lowered again, at other lengths. The steps so far stay."""
        self.facts: Facts = {}
        # The result of each matmul with a weight. One that is packed with a sibling is here before it is lowered.
        self.projections: dict[ir.Node, Callable[[Index], Scalar]] = {}
        self.words: dict[tuple[ir.Value, int], Tensor] = {}  # packed operands of MatMulInteger, by value and slot
        self.key_counts: dict[Function, Buffer] = {}  # of each request before its padding, by what is counted
        self.together = set(self.graph.nodes)  # the nodes that may share a kernel with the one that is lowered
        self._tensors: dict[ir.Value, Tensor] = {}

    def bind(self, value: ir.Value, tensor: Tensor, fact: Fact | None = None) -> None:
        tensor.uses = self.graph.uses[value]
        self._tensors[value] = tensor
        self.facts[value] = fact or Fact(tensor.dtype, tensor.shape)

    def is_bound(self, value: ir.Value) -> bool:
        return value in self._tensors

    def fact(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            self.facts[value] = self.graph.constant_fact(value)
        return self.facts[value]

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            fact = self.fact(value)
            array = self.graph.array(value) if fact.contents is None else fact.contents
            if array is None or fact.dtype not in STORABLE:
                raise Unsupported(f"no kernel takes {fact.dtype.numpy().name if fact.dtype else 'a sequence'}")
            is_widened = self.program.target.storage(fact.dtype).bitwidth > fact.dtype.bitwidth
            if fact.dtype in LEVEL_TYPES and is_widened and fact.contents is None and 0 < array.size <= MAX_ELEMENTS:
                self._tensors[value] = self._packed(value, array.shape, fact.dtype)
            else:
                self._tensors[value] = self.program.constant(array, fact.dtype)
        return self._tensors[value]

    def _packed(self, value: ir.Value, shape: Shape, dtype: ir.DataType) -> Tensor:
        """A weight of levels that are narrower than anything that the device stores."""
        words = self.program.constant(self.graph.derived(value, as_words), ir.DataType.INT32)
        bits = dtype.bitwidth
        per_word = 32 // bits

        def element(index: Index) -> Scalar:
            offset = expr.ravel(index, shape)
            field = scalar.bits(words.at((offset // per_word,)), offset % per_word * bits, bits)
            return field - scalar.constant(unsigned_offset(dtype), "i")

        return Tensor(shape, dtype, element)

    def pending_readers(self, value: ir.Value) -> list[ir.Node]:
        return [node for node in value.consumers() if node in self.together and node.outputs[0] not in self.facts]
