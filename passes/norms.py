"""Fuse RMS and layer norms over the last axis.

Takes the square as Pow or Mul, the root as Sqrt with Reciprocal or Div or as Pow, a float32 island around it, and a
constant gain and bias. A norm over other axes stays.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.axes import input_of, scalar_of
from passes.builder import Builder
from passes.check import Checker, replace_if_equal
from passes.log import Record
from runtime.graph.facts import Unknown, op_name
from runtime.graph.inference import Analysis


@dataclass(frozen=True)
class Norm:
    source: ir.Value
    result: ir.Value
    epsilon: float
    centred: bool
    gain: ir.Value | None
    bias: ir.Value | None


def fuse_norms(build: Builder, checker: Checker) -> Iterator[Record]:
    for anchor in [node for node in build.graph if op_name(node) == "ReduceMean"]:
        try:
            norm = _recognise(build.analysis, anchor)
        except Unknown:
            continue
        if norm is None:
            continue
        fused = _emit(build, norm)
        swaps, facts = {norm.result: fused.outputs[0]}, {"epsilon": norm.epsilon}
        yield replace_if_equal(build, checker, "norms", anchor, fused, swaps, [norm.source], facts)


def only_user(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only reader of `value`, if it is one of these ops."""
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() and op_name(users[0]) in op_types else None


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return input_of(node, 1 if node.inputs[0] is value else 0)


def _mean_of(analysis: Analysis, node: ir.Node | None) -> ir.Value | None:
    if node is None or op_name(node) != "ReduceMean":
        return None
    op = analysis.op(node)
    return node.inputs[0] if op.reduced_axes() == [len(op.shape()) - 1] and op.attr("keepdims", 1) else None


def _base_of_square(analysis: Analysis, value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    if node is None or op_name(node) not in ("Pow", "Mul"):
        return None
    squares = scalar_of(analysis, node.inputs[1]) == 2 if node.op_type == "Pow" else node.inputs[0] is node.inputs[1]
    return node.inputs[0] if squares else None


def _divided_by_root(analysis: Analysis, x: ir.Value, variance: ir.Value) -> ir.Value | None:
    """The value `x / sqrt(variance)`."""
    power, value = 1.0, variance
    while node := only_user(value, "Sqrt", "Pow", "Reciprocal", "Div", "Mul"):
        if node.op_type in ("Mul", "Div") and other_input(node, value) is x:
            done = power == -0.5 if node.op_type == "Mul" else power == 0.5 and node.inputs[0] is x
            return node.outputs[0] if done else None
        if node.op_type == "Pow":
            power *= scalar_of(analysis, node.inputs[1]) or np.nan
        elif node.op_type == "Sqrt":
            power /= 2
        elif node.op_type == "Reciprocal" or (node.op_type == "Div" and scalar_of(analysis, node.inputs[0]) == 1):
            power = -power
        else:
            return None
        value = node.outputs[0]
    return None


def _affine(analysis: Analysis, value: ir.Value, op_type: str) -> tuple[ir.Value, ir.Value | None]:
    """Step over a Mul or Add by one constant per channel."""
    node = only_user(value, op_type)
    if node is None or not (constant := other_input(node, value)).is_initializer():
        return value, None
    return (node.outputs[0], constant) if analysis.shape(constant) == analysis.shape(value)[-1:] else (value, None)


def _recognise(analysis: Analysis, anchor: ir.Node) -> Norm | None:
    x = _base_of_square(analysis, _mean_of(analysis, anchor))
    add = only_user(anchor.outputs[0], "Add")
    epsilon = None if add is None else scalar_of(analysis, other_input(add, anchor.outputs[0]))
    if x is None or add is None or epsilon is None or not isinstance(analysis.shape(x)[-1], int):
        return None
    result = _divided_by_root(analysis, x, add.outputs[0])
    if result is None or analysis.shape(result) != analysis.shape(x):
        return None
    sub = x.producer()
    centred = (
        sub is not None and op_name(sub) == "Sub" and _mean_of(analysis, input_of(sub, 1).producer()) is sub.inputs[0]
    )
    source = input_of(sub, 0) if sub is not None and centred else x
    up, down = source.producer(), only_user(result, "Cast")
    if up is not None and down is not None and op_name(up) == "Cast":
        narrow = analysis.facts[input_of(up, 0)].dtype
        if narrow == analysis.facts[down.outputs[0]].dtype and narrow in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            source, result = input_of(up, 0), down.outputs[0]
    result, gain = _affine(analysis, result, "Mul")
    result, bias = _affine(analysis, result, "Add") if centred else (result, None)
    return (
        Norm(source, result, epsilon, centred, gain, bias)
        if analysis.facts[source].dtype != ir.DataType.DOUBLE
        else None
    )


def _emit(build: Builder, norm: Norm) -> ir.Node:
    fact = build.facts[norm.source]
    assert fact.dtype is not None and fact.shape is not None
    gain = norm.gain or build.constant(np.ones(fact.shape[-1]), fact.dtype)  # type: ignore[arg-type]
    rms = "RMSNormalization" if build.opset >= 23 else "SimplifiedLayerNormalization"
    inputs = [norm.source, gain, *([norm.bias] if norm.bias else [])]
    return build.node(
        "LayerNormalization" if norm.centred else rms, inputs, axis=-1, epsilon=norm.epsilon, stash_type=1
    )
