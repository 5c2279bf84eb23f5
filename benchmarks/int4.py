"""Seeded 4-bit weights for `MatMulNBits`, in blocks of 32 with no zero points."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from runtime.graph.facts import MICROSOFT

BLOCK = 32
BYTES_PER_WEIGHT = 0.5 + 2 / BLOCK
_SPREAD = 4.32  # of levels from -7 to 7


@cache
def _pool() -> np.ndarray:
    low, high = np.random.default_rng(0).integers(1, 16, (2, 4_000_037), np.uint8)
    return low | high << 4


def seeded(seed: int, n: int, k: int) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Levels, scales that keep activations near unit size, and the node's attributes."""
    levels = np.resize(np.roll(_pool(), 7919 * seed), (n, k // BLOCK, BLOCK // 2))
    scales = np.random.default_rng(seed).uniform(0.8, 1.2, n * k // BLOCK) * k**-0.5 / _SPREAD
    return levels, scales.astype(np.float16), {"K": k, "N": n, "bits": 4, "block_size": BLOCK}


def with_int4_weights(source: Path, target: Path) -> Path:
    """Write a float16 export again, with such weights in each product that has a constant matrix."""
    model = ir.load(source)
    graph, model.opset_imports[MICROSOFT] = model.graph, 1
    for seed, node in enumerate(list(graph)):
        if node.op_type != "MatMul" or (weight := node.inputs[1]) is None or weight.shape is None:
            continue
        before = weight.producer()
        stored = before.inputs[0] if before and before.op_type == "Transpose" else weight
        if stored is None or not stored.is_initializer() or len(weight.shape) != 2:
            continue
        k, n = weight.shape.numpy()
        *arrays, attributes = seeded(seed, n, k)
        values = [ir.val(f"int4.{seed}.{slot}", const_value=ir.tensor(array)) for slot, array in enumerate(arrays)]
        for value in values:
            graph.register_initializer(value)
        new = ir.node("MatMulNBits", [node.inputs[0], *values], attributes, domain=MICROSOFT, name=node.name)
        ir.convenience.replace_nodes_and_values(graph, node, [node], [new], node.outputs, new.outputs)
    RemoveUnusedNodesPass()(model)
    ir.save(model, target, external_data=f"{target.name}.data")
    return target
