"""The weights that stay as they are, because they are small and an error in them does much harm."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from compiler.quantization.blocks import BLOCKS, Format
from compiler.quantization.matrices import Matrix, matmul_weight
from passes.axes import input_of
from runtime.graph.views import VIEWS
from runtime.graph.walk import ancestors, operands
from runtime.ops import gdn, moe

_CHOOSES = "it is a router or an indexer, whose small errors change a choice"
_GATES = "it is a gate, whose errors add up over the tokens"
# For each op, what a matmul is if its result reaches these inputs.
_SINKS = {
    "ArgMax": (_CHOOSES, (0,)),
    "TopK": (_CHOOSES, (0,)),
    moe.OP_TYPE: (_CHOOSES, (moe.SCORES,)),
    "MoEGroupRouter": (_CHOOSES, (0,)),
    "LinearAttentionGate": (_GATES, range(4)),
    "Softplus": (_GATES, (0,)),
    gdn.OP_TYPE: (_GATES, (gdn.Slot.DECAY, gdn.Slot.BETA)),
}
_OPAQUE = ("Einsum", "Gather", "Gemm", "MatMul", "MoEGroupRouter", moe.OP_TYPE)  # if they read a weight
_FEW_OUTPUTS = 128
_NARROW = 8  # inputs for each output


class Sensitivity:
    def __init__(self, model: ir.Model) -> None:
        self._reasons: dict[ir.Node, str] = {}
        for node in model.graph.all_nodes():
            reason, slots = _SINKS.get(node.op_type, ("", ()))
            for slot, value in enumerate(node.inputs):
                if value is not None and slot in slots:
                    self._reasons |= dict.fromkeys(_last_matmuls(value), reason)

    def reason_to_keep(self, matrix: Matrix, form: Format) -> str | None:
        if matrix.gathers:
            return None if matrix.shape[1] >= BLOCKS[0] else "its rows are shorter than any block"
        rows, depth = matrix.shape
        for node in matrix.matmuls:
            if node in self._reasons:
                return self._reasons[node]
            if _expands_cache(node):
                return "it expands a latent cache, and `optimize` turns such a weight into float ones by head"
        if rows < _FEW_OUTPUTS and rows * _NARROW <= depth:
            return f"it has only {rows} outputs, as a gate or a router has"
        padded_bytes = form.blocks(depth) * form.block_bytes
        if depth < BLOCKS[0] or padded_bytes >= depth * matrix.stored.dtype.itemsize:
            return f"its {depth} inputs are too few for blocks of {form.block}"
        return None


def _expands_cache(matmul: ir.Node) -> bool:
    """Whether its input is one of the model's, with new rows joined to it."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return operands(node)[:1] if node is not None and node.op_type in (*VIEWS, "Cast", "Concat") else []

    path = list(ancestors(input_of(matmul, 0), sources))
    joins = [value for value in path if (node := value.producer()) is not None and node.op_type == "Concat"]
    return path[-1].is_graph_input() and any(user.is_graph_output() for join in joins for user in _views_of(join))


def _views_of(value: ir.Value) -> Iterator[ir.Value]:
    return ancestors(value, lambda each: [node.outputs[0] for node in each.consumers() if node.op_type in VIEWS])


def _last_matmuls(value: ir.Value) -> Iterator[ir.Node]:
    """The matmuls with a weight whose results reach `value` without passing through another."""
    for each in ancestors(value, _float_sources):
        node = each.producer()
        if node is not None and matmul_weight(node) is not None:
            yield node


def _float_sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None or node.op_type in ("Shape", "Size") or matmul_weight(node) is not None:
        return []
    sources = operands(node)
    if node.op_type in _OPAQUE and any(map(_is_weight, sources)):
        return []
    return sources[:1] if node.op_type == "CastLike" else sources


def _is_weight(value: ir.Value) -> bool:
    return value.const_value is not None and len(value.const_value.shape) > 1
