"""The static description of a MoE or QMoE node, and the shapes that it accepts.

Where onnxruntime's kernels differ, the meaning is that of its CPU kernel.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.facts import Fact, Op, Unknown

# Where a gated expert has its gate rows and its up rows: alternating in fc1, in the halves of fc1, or in fc1 and fc3.
Gating = Literal["interleaved", "halves", "separate"]

OP_TYPE = "MoE"
QUANTIZED_OP_TYPE = "QMoE"
OP_TYPES = (OP_TYPE, QUANTIZED_OP_TYPE)
SCORES = 1  # the input that holds the router's logits
ROUTER_WEIGHTS = 14  # the input of QMoE that, if given, holds the weight of each expert for each token
_ACTIVATIONS = ("relu", "gelu", "silu", "identity", "swiglu")
_EXTRA_SCALES = range(15, 21)  # the inputs of QMoE's floating-point formats


class LayerSlots(NamedTuple):
    """The inputs that describe one of fc1, fc2 and fc3."""

    weight: int
    bias: int
    scales: int | None = None
    zero_points: int | None = None


QUANTIZED_LAYER_SLOTS = (LayerSlots(2, 4, 3, 11), LayerSlots(5, 7, 6, 12), LayerSlots(8, 10, 9, 13))
_LAYER_SLOTS = {
    OP_TYPE: (LayerSlots(2, 3), LayerSlots(4, 5), LayerSlots(6, 7)),
    QUANTIZED_OP_TYPE: QUANTIZED_LAYER_SLOTS,
}


@dataclass(frozen=True, kw_only=True)
class Geometry:
    dtype: ir.DataType
    experts: int
    top_k: int  # the experts that each token goes through
    hidden_size: int
    width: int = 0  # of an expert, between its two matmuls
    activation: str = "relu"
    gating: Gating | None = None
    alpha: float = 1.0  # this and the next two belong to `swiglu`
    beta: float = 0.0
    limit: float | None = None
    normalizes: bool = False  # a token's weights are divided by their sum
    has_router_weights: bool = False  # the scores only select, and the weights are an input of their own
    bits: int = 0  # of a quantized weight, and otherwise 0
    block_size: int = 0  # the weights along a row that share a scale; 0 for the whole row
    unsupported: str | None = None  # what the node has that no kernel takes

    @property
    def parts(self) -> int:
        """The sums that make one of an expert's activations."""
        return 2 if self.gating else 1


def layer_slots(op: Op) -> tuple[LayerSlots, LayerSlots, LayerSlots]:
    return _LAYER_SLOTS[op.node.op_type]


def _fixed(size: expr.Dim) -> int:
    if not isinstance(size, int):
        raise Unknown
    return size


def _count(op: Op, slot: int) -> int:
    return _fixed(expr.product(op.shape(slot)))


def _gating(op: Op) -> Gating | None:
    if op.has(layer_slots(op)[2].weight):
        return "separate"
    if op.attr("activation_type", "relu") != "swiglu":
        return None
    return "halves" if op.attr("swiglu_fusion", 0) == 2 else "interleaved"


def _unsupported(op: Op) -> str | None:
    if (activation := op.attr("activation_type", "relu")) not in _ACTIVATIONS:
        return f"the activation {activation}"
    for name in ("use_sparse_mixer", "swiglu_limit_after_activation"):
        if op.attr(name, 0):
            return name
    if op.node.op_type == OP_TYPE:
        return None
    if op.attr("quant_type", "int") != "int" or any(map(op.has, _EXTRA_SCALES)):
        return "experts in a floating-point format of 4 or 8 bits"
    if op.attr("weights_prepacked", -1) == 1:
        return "prepacked weights"
    bits = op.attr("expert_weight_bits", 4)
    if any(op.attr(f"fc{layer}_expert_weight_bits", bits) != bits for layer in (1, 2, 3)):
        return "experts whose layers differ in their bits"
    fc1, fc2, _ = layer_slots(op)
    hidden_size = op.shape()[-1]
    in_order = op.shape(fc1.weight)[2] * 8 == hidden_size * bits and op.shape(fc2.weight)[1] == hidden_size
    if bits < 8 and not in_order and op.shape(fc1.weight)[1] == hidden_size:
        return "packed weights whose shapes are transposed"
    return None if bits in (2, 4, 8) else f"weights of {bits} bits"


def geometry_of(op: Op) -> Geometry:
    if len(op.shape()) not in (2, 3) or len(op.shape(SCORES)) != 2:
        raise Mismatch("the input must have rank 2 or 3, and router_probs rank 2")
    fc1, fc2, _ = layer_slots(op)
    if len(op.shape(fc1.weight)) != 3 or len(op.shape(fc2.weight)) != 3:
        raise Mismatch("the weights must have rank 3")
    if op.dtype(SCORES) != op.dtype():
        raise Mismatch("router_probs must have the type of the input")
    is_quantized = op.node.op_type == QUANTIZED_OP_TYPE
    has_router_weights = op.has(ROUTER_WEIGHTS)
    geometry = Geometry(
        dtype=op.dtype(),
        experts=_fixed(op.shape(fc1.weight)[0]),
        top_k=op.attr("k", 1),
        hidden_size=_fixed(op.shape()[-1]),
        activation=op.attr("activation_type", "relu"),
        gating=_gating(op),
        alpha=op.attr("activation_alpha", 1.0),
        beta=op.attr("activation_beta", 0.0),
        limit=op.attr("swiglu_limit"),
        normalizes=bool(op.attr("normalize_routing_weights", 0)) or (is_quantized and not has_router_weights),
        has_router_weights=has_router_weights,
        bits=op.attr("expert_weight_bits", 4) if is_quantized else 0,
        unsupported=_unsupported(op),
    )
    if not 1 <= geometry.top_k <= geometry.experts:
        raise Mismatch(f"k is {geometry.top_k}, and there are {geometry.experts} experts")
    if geometry.unsupported:
        return geometry
    geometry = replace(geometry, width=_width(op, geometry))
    geometry = replace(geometry, block_size=_block_size(op, geometry))
    _check_layers(op, geometry)
    return geometry


def _width(op: Op, geometry: Geometry) -> int:
    """From the size of fc2. Its shape may be transposed, which does not change how its bytes are read."""
    numbers = _count(op, layer_slots(op)[1].weight) * 8 // (geometry.bits or 8)
    width = numbers // max(geometry.experts * geometry.hidden_size, 1)
    if not width or not geometry.hidden_size:
        raise Mismatch(f"fc2 is too small for {geometry.experts} experts and a hidden size of {geometry.hidden_size}")
    return width


def _block_size(op: Op, geometry: Geometry) -> int:
    scales = layer_slots(op)[0].scales
    if scales is None or len(op.shape(scales)) < 3:
        return 0
    block_size: int = op.attr("block_size", 0) or geometry.hidden_size // max(_fixed(op.shape(scales)[2]), 1)
    if block_size == geometry.hidden_size and not op.attr("block_size", 0):
        return 0
    if block_size < 1 or geometry.hidden_size % block_size or geometry.width % block_size:
        raise Mismatch(f"blocks of {block_size} do not divide both {geometry.hidden_size} and {geometry.width}")
    return block_size


def _check_layers(op: Op, geometry: Geometry) -> None:
    fc1, fc2, fc3 = layer_slots(op)
    fc1_rows = geometry.width * (1 if geometry.gating == "separate" else geometry.parts)
    _check_layer(op, geometry, "fc1", fc1, rows=fc1_rows, depth=geometry.hidden_size)
    _check_layer(op, geometry, "fc2", fc2, rows=geometry.hidden_size, depth=geometry.width)
    if geometry.gating == "separate":
        _check_layer(op, geometry, "fc3", fc3, rows=geometry.width, depth=geometry.hidden_size)


def _check_layer(op: Op, geometry: Geometry, name: str, slots: LayerSlots, *, rows: int, depth: int) -> None:
    """Each of the layer's inputs must have the right number of elements for `rows` of `depth` in each expert."""
    per_byte = 8 // (geometry.bits or 8)
    blocks = depth // (geometry.block_size or depth)
    zero_point_bytes = rows * -(-blocks // per_byte) if geometry.block_size else -(-rows // per_byte)
    wanted = {
        "weights": (slots.weight, rows * depth // per_byte),
        "bias": (slots.bias, rows),
        "scales": (slots.scales, rows * blocks),
        "zero points": (slots.zero_points, zero_point_bytes),
    }
    if depth % per_byte or (slots.scales is not None and not op.has(slots.scales)):
        raise Mismatch(f"{name} needs scales, and rows that fill whole bytes")
    for what, (slot, count) in wanted.items():
        if slot is not None and op.has(slot) and _count(op, slot) != geometry.experts * count:
            raise Mismatch(f"the {what} of {name} must have {count} elements for each of {geometry.experts} experts")


def output_facts(op: Op) -> list[Fact]:
    """Checks the inputs' shapes, as far as they are known. The output is shaped like the input."""
    with suppress(Unknown):
        experts = geometry_of(op).experts
        tokens = expr.product(op.shape()[:-1])
        op.require(SCORES, tokens, experts)
        op.require(ROUTER_WEIGHTS, tokens, experts)
    return [Fact(op.dtype(), op.shape())]
