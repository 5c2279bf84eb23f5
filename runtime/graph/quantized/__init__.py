"""The quantized forms that other tools write, restated in the few ops that have kernels. The CPU runs the originals."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from runtime.graph.facts import op_name
from runtime.graph.quantized import operators, weights
from runtime.graph.writer import Writer

_SIGNS = (*operators.EXPANSIONS, *weights.SIGNS)


def restated(model: ir.Model) -> ir.Model:
    """A copy of a loaded model, or the model itself if it has no such form."""
    if not any(op_name(node) in _SIGNS or weights.has_group_index(node) for node in model.graph.all_nodes()):
        return model
    copy = model.clone()
    copy.meta.update(model.meta)
    writer = Writer(copy, "fusewright.restated.")
    expansions = {**operators.EXPANSIONS, **weights.Repacker().expansions()}
    for node in list(copy.graph.all_nodes()):
        expand = expansions.get(op_name(node))
        if expand is not None and (result := expand(writer, node)) is not None:
            writer.replace(node, result)
    RemoveUnusedNodesPass()(copy)
    return copy
