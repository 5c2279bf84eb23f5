"""A MoE node whose gate and up projection are apart, which onnxruntime's CPU kernel refuses."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.axes import input_of
from passes.builder import Builder
from passes.experts.choice import Inexpressible
from passes.experts.emit import experts_node
from passes.experts.mixture import SHARP, Activation, Linear, Matrix, Network, Strided
from runtime.graph.defaults import constant_tensor
from runtime.graph.facts import MICROSOFT, Op
from runtime.graph.walk import operands
from runtime.ops import moe
from runtime.ops.moe import reference

PROVED = ("the node computes the same with its gate rows and its up rows interleaved",)


class Operator(NamedTuple):
    geometry: moe.Geometry
    activation: Activation
    networks: list[Network]


def needs_interleaving(node: ir.Node) -> bool:
    if (node.domain, node.op_type) != (MICROSOFT, moe.OP_TYPE):
        return False
    is_swiglu = node.attributes.get_string("activation_type", "") == "swiglu"
    has_fc3 = len(node.inputs) > 6 and node.inputs[6] is not None
    return has_fc3 or (is_swiglu and node.attributes.get_int("swiglu_fusion", 0) != 1)


def read_operator(op: Op) -> Operator:
    geometry = moe.geometry_of(op)
    activations = {
        "swiglu": Activation("swiglu", geometry.alpha, geometry.beta, geometry.limit),
        "silu": Activation("swiglu"),
        "relu": Activation("swiglu", SHARP),
    }
    if geometry.unsupported or geometry.activation not in activations:
        what = geometry.unsupported or f"a gate with the activation {geometry.activation}"
        raise Inexpressible(f"onnxruntime's CPU kernel has no form for {what}")

    def linear(slots: moe.LayerSlots, rows: int, columns: int, parts: int = 1, start: int = 0, step: int = 1) -> Linear:
        """`rows` of a layer that has `parts` times as many."""

        def matrix(slot: int, width: int) -> Matrix:
            value = input_of(op.node, slot)
            if constant_tensor(value) is None:
                raise Inexpressible(f"the weights {value.name!r} are not constant, so they cannot be interleaved")
            where = Strided(value, start * width, parts * rows * width, step * width, 1 if width > 1 else 0)
            return Matrix(rows, width, where, where)

        return Linear(matrix(slots.weight, columns), matrix(slots.bias, 1) if op.has(slots.bias) else None)

    fc1, fc2, fc3 = moe.layer_slots(op)
    sizes = (geometry.width, geometry.hidden_size)
    if geometry.gating == "separate":
        gate = linear(fc1, *sizes)
        up = linear(fc3, *sizes)
    else:
        step = 1 if geometry.gating == "halves" else 2
        gate = linear(fc1, *sizes, 2, 0, step)
        up = linear(fc1, *sizes, 2, geometry.width if step == 1 else 1, step)
    network = Network(gate, up, linear(fc2, *sizes[::-1]))
    return Operator(geometry, activations[geometry.activation], list(map(network.of, range(geometry.experts))))


def interleaved(build: Builder, node: ir.Node, operator: Operator) -> ir.Node:
    """A new node that computes what `node` does."""
    top_k = operator.geometry.top_k
    normalizes = operator.geometry.normalizes
    inputs = operands(node)[:2]
    return experts_node(build, inputs, operator.networks, operator.activation, top_k=top_k, normalizes=normalizes)


def evaluate(op: Op, feeds: dict[ir.Value, np.ndarray]) -> np.ndarray:
    """The node's output by the float64 reference. A weight that is not among `feeds` is read."""
    geometry = moe.geometry_of(op)

    def array(slot: int) -> np.ndarray:
        value = input_of(op.node, slot)
        return feeds[value] if value in feeds or value.const_value is None else value.const_value.numpy()

    def layer(slots: moe.LayerSlots, depth: int) -> reference.Layer:
        bias = array(slots.bias).reshape(geometry.experts, -1) if op.has(slots.bias) else None
        return reference.Layer(array(slots.weight).reshape(geometry.experts, -1, depth), bias)

    fc1, fc2, fc3 = moe.layer_slots(op)
    return reference.mix(
        geometry,
        array(0).reshape(-1, geometry.hidden_size),
        reference.route(geometry, array(moe.SCORES)),
        fc1=layer(fc1, geometry.hidden_size),
        fc2=layer(fc2, geometry.width),
        fc3=layer(fc3, geometry.hidden_size) if op.has(fc3.weight) else None,
    ).reshape(array(0).shape)
