"""Shape inference with the rules of the fused ops, besides those of ONNX's own."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, Rules
from runtime.graph.inference import Analysis, Folder, infer_shapes
from runtime.graph.rules import RULES
from runtime.ops import dsa, gdn, gqa, moe
from runtime.ops.moe import group_router

SHAPE_RULES: Rules = {
    **RULES,
    f"{MICROSOFT}.{dsa.OP_TYPE}": dsa.output_facts,
    f"{MICROSOFT}.{gdn.OP_TYPE}": gdn.output_facts,
    f"{MICROSOFT}.{gqa.OP_TYPE}": gqa.output_facts,
    f"{MICROSOFT}.{moe.OP_TYPE}": moe.output_facts,
    f"{MICROSOFT}.{moe.QUANTIZED_OP_TYPE}": moe.output_facts,
    f"{MICROSOFT}.{group_router.OP_TYPE}": group_router.output_facts,
}


def analyse(model: ir.Model, fold: Folder | None = None) -> Analysis:
    return infer_shapes(model, SHAPE_RULES, fold)
