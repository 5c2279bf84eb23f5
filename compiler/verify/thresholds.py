"""The lengths and the values at which a graph may change what it does, guessed from its constants.

This only chooses inputs. It shares nothing with the compiler's proofs, so it does not repeat their mistakes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from runtime.graph.loading import literal

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_CLAMPS = ("Min", "Max", "Clip")
_MERGING = (*_COMPARISONS, *_CLAMPS, "Add", "Sub", "Mul", "Div", "Mod", "Where", "Range", "Concat")
_SENTINEL = 1 << 30  # from here on a constant stands for infinity
_MOST_ELEMENTS = 256  # of a constant that may hold limits, such as a window for each head


@dataclass
class Thresholds:
    lengths: set[int] = field(default_factory=set)  # in tokens
    magnitudes: set[float] = field(default_factory=set)  # with which activations are compared or clamped
    # For each integer input: the constants that it is compared with, and the ops that take numbers computed from it.
    compared: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    readers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


@dataclass(frozen=True)
class _Index:
    """A value that is computed from lengths, integer inputs and small constants."""

    offset: float = 0  # the size of the constants in it
    stride: float = 1  # the tokens that it takes to rise by 1
    counts: bool = False  # whether it depends on a length, or on an input other than the token ids
    inputs: frozenset[str] = frozenset()

    @property
    def is_constant(self) -> bool:
        return not self.counts and not self.inputs


def find_thresholds(model: ir.Model, token_inputs: list[str]) -> Thresholds:
    found = Thresholds()
    indices: dict[ir.Value, _Index] = {}
    for graph in model.graphs():
        for value in graph.inputs:
            if value.dtype is not None and value.dtype.is_integer():
                indices[value] = _Index(counts=value.name not in token_inputs, inputs=frozenset({value.name or ""}))
        for value in graph.initializers.values():
            if (constant := _constant(value.const_value)) is not None:
                indices[value] = constant
    for node in model.graph.all_nodes():
        operands = [indices.get(value) for value in node.inputs if value is not None]
        _note_thresholds(found, node, operands)
        if (result := _result(node, operands)) is not None:
            indices[node.outputs[-1]] = result
    return found


def _constant(tensor: ir.TensorProtocol | None) -> _Index | None:
    if tensor is None or tensor.size > _MOST_ELEMENTS:
        return None
    if not (tensor.dtype.is_integer() or tensor.dtype.is_floating_point()):
        return _Index()
    sizes = [abs(number) for number in tensor.numpy().astype(float).flat]
    return _Index(offset=max((size for size in sizes if size < _SENTINEL), default=0))


def _result(node: ir.Node, operands: list[_Index | None]) -> _Index | None:
    """The node's last output, or None for an activation."""
    if node.op_type == "Constant":
        return _constant(literal(node))
    if node.op_type in ("Shape", "Size"):
        return _Index(counts=True)
    if node.op_type == "TopK":
        return replace(operands[-1] or _Index(), counts=True)
    known = [operand for operand in operands if operand is not None]
    if not operands or operands[0] is None or (node.op_type in _MERGING and len(known) < len(operands)):
        return None
    if node.op_type in _COMPARISONS:
        return _Index()
    if node.op_type == "CumSum":
        return replace(known[0], counts=True)
    if node.op_type not in _MERGING:
        return known[0]
    merged = _merged(known)
    if node.op_type in ("Add", "Sub"):
        return replace(merged, offset=sum(operand.offset for operand in known))
    if node.op_type in ("Mul", "Div"):
        return _scaled(node.op_type, *known) or merged
    return merged


def _merged(operands: list[_Index]) -> _Index:
    return _Index(
        offset=max(operand.offset for operand in operands),
        stride=max(operand.stride for operand in operands),
        counts=any(operand.counts for operand in operands),
        inputs=frozenset().union(*(operand.inputs for operand in operands)),
    )


def _scaled(op_type: str, left: _Index, right: _Index) -> _Index | None:
    """A product with a constant, or a quotient by one. None for any other."""
    if op_type == "Mul" and left.is_constant and not right.is_constant:
        return _scaled(op_type, right, left)
    if not right.is_constant or not right.offset:
        return None
    factor = right.offset if op_type == "Mul" else 1 / right.offset
    if left.is_constant:
        return replace(left, offset=min(left.offset * factor, _SENTINEL))
    return replace(left, offset=left.offset * min(factor, 1), stride=min(max(left.stride / factor, 1), _SENTINEL))


def _note_thresholds(found: Thresholds, node: ir.Node, operands: list[_Index | None]) -> None:
    if (window := node.attributes.get_int("local_window_size", 0)) > 0:
        found.lengths.add(window)
    known = [operand for operand in operands if operand is not None]
    if not known or node.op_type in ("Shape", "Size"):
        return
    merged = _merged(known)
    for name in merged.inputs:
        found.readers[name].add(node.op_type)
    if node.op_type in (*_COMPARISONS, *_CLAMPS) and len(known) < len(operands):
        found.magnitudes.update(operand.offset for operand in known if operand.is_constant)
    elif node.op_type in (*_COMPARISONS, *_CLAMPS):
        for name in merged.inputs:
            found.compared[name].update(int(operand.offset) for operand in known)
        if merged.counts:
            _add_length(found, (merged.offset + 1) * merged.stride)
    elif node.op_type in ("Trilu", "TopK", "Slice") and len(operands) > 1 and operands[1] is not None:
        _add_length(found, operands[1].offset)


def _add_length(found: Thresholds, length: float) -> None:
    if length < _SENTINEL:
        found.lengths.add(math.ceil(length))
