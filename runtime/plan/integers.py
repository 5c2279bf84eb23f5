"""Whether a graph's integers can outgrow 32 bits. WebGPU computes in 64 only then, as adapters emulate them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from runtime.graph.bodies import BODY_RULES
from runtime.graph.interface import Interface
from runtime.ops.routing import Target
from runtime.plan.ir.graph import Graph

_LENGTH = 2.0**24  # stands for a size, an index or a token id
_INDICES = ("ArgMax", "ArgMin", "NonZero", "Shape", "Size", "TopK")
_TOTALS = ("CumSum", "ReduceL1", "ReduceSum")
_SELECTIONS = ("Abs", "Cast", "CastLike", "Clip", "Concat", "Div", "Max", "Min", "Mod", "Neg", "Pad", "Range", "Where")
_MOVES = (
    *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "ReduceMax", "ReduceMin", "Relu"),
    *("Reshape", "Sign", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
)


def magnitude(array: np.ndarray) -> float:
    return max(-float(array.min(initial=0)), float(array.max(initial=0)))


def _bound(node: ir.Node, operands: Sequence[float]) -> float:
    op = node.op_type
    if op in _MOVES:
        return operands[0]
    if op in _SELECTIONS or (op.startswith("Scatter") and node.attributes.get_string("reduction", "none") == "none"):
        return max(operands)
    if op in _INDICES:
        return _LENGTH
    if op in _TOTALS:
        return operands[0] * _LENGTH
    if op == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return magnitude(fill.numpy()) if fill else 0
    if op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        return 2 * max(operands)
    if op in ("Add", "Sub", "Sum"):
        return sum(operands)
    return math.prod(operands) if op == "Mul" else math.inf


def may_be_wide(graph: Graph, feeds: Mapping[ir.Value, float]) -> bool:
    """`feeds` has the greatest magnitude in each integer input."""
    bounds = dict(feeds)
    facts = graph.analysis.facts

    def bound(value: ir.Value | None) -> float:
        if value is None:
            return 0
        if value in bounds:
            return bounds[value]
        dtype = facts[value].dtype
        array = graph.array(value) if dtype is not None and dtype.is_integer() else None
        if array is not None:
            return magnitude(array)
        return 1 if dtype == ir.DataType.BOOL else math.inf

    for node in graph.nodes:
        if node.op_type in (*BODY_RULES, "ConcatFromSequence"):
            return True
        for slot, value in enumerate(node.outputs):
            fact = facts.get(value)
            if fact is None or fact.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
                continue
            if fact.contents is not None:  # a size, which the host computes
                bounds[value] = _LENGTH if fact.constant is None else magnitude(fact.constant)
            elif node.op_type == "TopK" and slot == 0:
                bounds[value] = bound(node.inputs[0])
            else:
                bounds[value] = _bound(node, [bound(operand) for operand in node.inputs])
            if fact.dtype == ir.DataType.INT32:
                bounds[value] = min(bounds[value], 2.0**31 - 1)
            elif fact.contents is None and not bounds[value] < 2**31:
                return True
    return max(feeds.values(), default=0) >= 2**31


def for_generation(graph: Graph, interface: Interface, target: Target) -> Target:
    """`target`, without its 64-bit integers unless the inputs of a generation step call for them."""
    if target.backend == "cuda" or not target.int64:
        return target
    small = {*interface.named("mask"), *interface.named("segments")}
    integers = [value for value in graph.model.graph.inputs if value.dtype and value.dtype.is_integer()]
    magnitudes = {value: 1 if value.name in small else _LENGTH for value in integers}
    return replace(target, int64=may_be_wide(graph, magnitudes))
