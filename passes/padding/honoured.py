"""Decide whether the fused ops keep padding away from real tokens. When in doubt, they do not."""

from __future__ import annotations

import onnx_ir as ir

from passes.attention.core import Axes
from passes.attention.mask import MaskReader
from passes.axes import Place, extent, input_of
from passes.builder import Builder
from passes.probing import Prober
from runtime.graph.views import broadcast_index
from runtime.graph.walk import subgraphs
from runtime.ops import dsa, gdn
from runtime.ops.gqa import OP_TYPE, Slot, geometry_of

_CARRY_PADDING = (dsa.OP_TYPE, gdn.OP_TYPE, "CausalConvWithState", "LinearAttention")


def hides_padding(build: Builder, prober: Prober) -> bool:
    """True if every fused op is a GroupQueryAttention that hides padded keys and is given its positions."""
    nodes = [node for node in build.graph if node.op_type == OP_TYPE]
    if not nodes or not prober.interface.named("mask"):
        return False
    if any(node.op_type in _CARRY_PADDING or subgraphs(node) for node in build.graph):
        return False
    masks = MaskReader(build, prober)
    return all(_hides_padded_keys(build, masks, node) for node in nodes)


def _hides_padded_keys(build: Builder, masks: MaskReader, node: ir.Node) -> bool:
    op = build.analysis.op(node)
    if not op.has(Slot.BIAS) or (op.attr("do_rotary", 0) and not op.has(Slot.POSITIONS)):
        return False
    geometry = geometry_of(op)
    axes = Axes.of(op.shape()[0], geometry.heads, op.shape()[1], op.shape(Slot.BIAS)[3], geometry.head_size)
    at = (axes.b, axes.h, axes.s, axes.t)
    bias = Place(input_of(node, Slot.BIAS), broadcast_index(at, tuple(map(extent, at)), op.shape(Slot.BIAS)))
    return masks.is_key_padding(axes, bias)
