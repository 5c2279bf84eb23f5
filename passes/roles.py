"""Find what an input that is not state is for, from the ops that read it. Names only break ties."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from passes.state_pairs import PAST_SLOTS
from runtime.graph.facts import op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS
from runtime.graph.walk import ancestors, operands
from runtime.ops import dsa, gqa

_LOOKUPS = ("Gather", "GatherBlockQuantized")
_ATTENTION = ("Softmax", *PAST_SLOTS)
_MIXING = ("MatMul", "Gemm", "MatMulNBits", *_ATTENTION)
_MAX_SEGMENTS = 16  # a longer table is one of positions


def name_has(value: ir.Value, word: str) -> bool:
    return word in (value.name or "").lower()


def table_rows(analysis: Analysis, value: ir.Value) -> int | None:
    """The rows of the weight table that `value` indexes, directly or with an offset."""
    dtype = analysis.facts[value].dtype
    if dtype is None or not dtype.is_integer():
        return None
    for node in lookups(value):
        shape = _stored_shape(node.inputs[0])
        if len(shape) > 1:
            return shape[0]
    return None


def lookups(value: ir.Value) -> list[ir.Node]:
    """The gathers that `value` indexes, directly or with an offset."""
    uses = (use for indices in ancestors(value, _adjusted) for use in indices.uses())
    return [node for node, slot in uses if slot == 1 and node.op_type in _LOOKUPS]


def _stored_shape(table: ir.Value | None) -> tuple[int, ...]:
    """Empty unless it is a weight. The table may belong to a branch, of which there are no facts."""
    node = table.producer() if table else None
    if node is not None and node.op_type == "DequantizeLinear":
        return _stored_shape(node.inputs[0])
    if node is not None and op_name(node) == "Reshape" and _stored_shape(node.inputs[0]):  # as a tied table is
        target = node.inputs[1].const_value if node.inputs[1] else None
        shape = () if target is None else tuple(target.numpy().tolist())
        return shape if shape and shape[0] > 0 else ()
    if table is None or not table.is_initializer() or table.const_value is None:
        return ()
    return tuple(table.const_value.shape.numpy())


def _adjusted(indices: ir.Value) -> list[ir.Value]:
    """The values that are these indices in another layout, type or range."""
    return [
        node.outputs[0]
        for node, slot in indices.uses()
        if node.op_type in ("Add", "Where") or (slot == 0 and node.op_type in (*VIEWS, "Cast", "Clip"))
    ]


def role_of(analysis: Analysis, value: ir.Value, rows: int | None) -> str:
    """Of an input that holds no token ids. `rows` are its `table_rows`."""
    fact = analysis.facts[value]
    if fact.shape is None or fact.dtype is None:
        return "unknown"
    rank = len(fact.shape)
    if fact.dtype.is_floating_point():
        return "mask" if rank == 2 and name_has(value, "mask") else "unknown"
    if fact.dtype == ir.DataType.BOOL and rank < 2:
        return "past_length" if _chooses_the_past(value) else "unknown"
    lengths = _sparse_inputs_fed(value)
    if dsa.Slot.COMMITTED in lengths:
        return "past_length"
    if lengths & {dsa.Slot.SEQLENS_K, dsa.Slot.TOTAL}:  # these count the new tokens too
        return "unknown"
    if fact.shape in ((), (1,)):
        return "past_length"
    if rank < 2:
        return "positions" if name_has(value, "pos") else "unknown"
    if rows is not None:
        return "segments" if rows <= _MAX_SEGMENTS and not name_has(value, "pos") else "positions"
    if not name_has(value, "mask") and (name_has(value, "pos") or _feeds_rotary(value)):
        return "positions"
    return "mask" if rank == 2 and _is_mask(analysis, value) else "unknown"


def _sparse_inputs_fed(value: ir.Value) -> set[int]:
    """The slots in which a DynamicSparseAttention gets these very numbers."""

    def copies(current: ir.Value) -> list[ir.Value]:
        return [node.outputs[0] for node, slot in current.uses() if slot == 0 and node.op_type in (*VIEWS, "Cast")]

    return {slot for copy in ancestors(value, copies) for node, slot in copy.uses() if node.op_type == dsa.OP_TYPE}


def _readers(value: ir.Value, stop: Iterable[str]) -> list[tuple[ir.Node, int]]:
    """The uses of `value` and of what is computed from it, up to the ops in `stop`."""
    ends = {*stop, "Shape", "Size"}

    def later(current: ir.Value) -> list[ir.Value]:
        return [result for user in current.consumers() if user.op_type not in ends for result in user.outputs]

    return [use for current in ancestors(value, later) for use in current.uses()]


def _feeds_rotary(value: ir.Value) -> bool:
    for node, slot in _readers(value, ("CumSum", "ReduceSum", "Gemm", "Cos", "Sin", *_ATTENTION)):
        if node.op_type in ("Cos", "Sin") or "RotaryEmbedding" in node.op_type:
            return True
        if node.op_type == gqa.OP_TYPE and slot == gqa.Slot.POSITIONS:
            return True
    return False


def _is_mask(analysis: Analysis, value: ir.Value) -> bool:
    if name_has(value, "mask"):
        return True
    if any(name_has(other, "mask") for other in analysis.model.graph.inputs):
        return False
    return any(node.op_type in _ATTENTION for node, _ in _readers(value, _MIXING))


def _chooses_the_past(flag: ir.Value) -> bool:
    """Whether it is a merged decoder's switch: true takes the branch that reads more inputs."""
    return all(
        op_name(node) == "If" and _inputs_read(node, "then_branch") > _inputs_read(node, "else_branch")
        for node in flag.consumers()
    )


def _inputs_read(node: ir.Node, branch: str) -> int:
    read = {value for inner in node.attributes[branch].as_graph() for value in operands(inner)}
    return sum(value.is_graph_input() for value in read)
