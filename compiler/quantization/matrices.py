"""The matrices of a model that can be quantized, each with the nodes that read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.roles import lookups
from runtime.graph.facts import op_name
from runtime.graph.interface import Interface
from runtime.graph.walk import ancestors

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_PIECE_WEIGHTS = 1 << 22
_VIEWS = ("Cast", "Identity", "Transpose")
_WEIGHT_SLOTS = {"Gather": (0,), "GatherND": (0,), "Gemm": (1,), "MatMul": (1,), "MoE": (2, 4, 6)}


class Stored(NamedTuple):
    """An operand as a view of an initializer."""

    value: ir.Value
    is_transposed: bool
    dtype: ir.DataType  # after any casts


@dataclass(eq=False)
class Matrix:
    """`[rows, depth]`: a row for each output of a matmul, and for each token of an embedding."""

    stored: Stored
    matmuls: list[ir.Node] = field(default_factory=list)
    gathers: list[ir.Node] = field(default_factory=list)

    @property
    def readers(self) -> list[ir.Node]:
        return [*self.matmuls, *self.gathers]

    @property
    def depth(self) -> int:
        return self.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        rows, depth = tensor_of(self.stored.value).shape.numpy()
        return (depth, rows) if self.stored.is_transposed else (rows, depth)

    def array(self) -> np.ndarray:
        array = tensor_of(self.stored.value).numpy()
        return array.T if self.stored.is_transposed else array


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def row_pieces(array: np.ndarray) -> list[np.ndarray]:
    """Views of a few million elements each."""
    step = max(1, _PIECE_WEIGHTS * len(array) // max(array.size, 1))
    return [array[start : start + step] for start in range(0, len(array), step)]


def stored_matrix(value: ir.Value | None) -> Stored | None:
    """The float matrix that `value` is, through transposes and casts."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        tensor = value.const_value if value.is_initializer() else None
        is_matrix = tensor is not None and len(tensor.shape) == 2 and tensor.size > 0 and tensor.dtype in FLOATS
        return Stored(value, False, tensor_of(value).dtype) if is_matrix else None
    source = stored_matrix(node.inputs[0]) if op_name(node) in _VIEWS else None
    if source is None or node.op_type == "Identity":
        return source
    if node.op_type == "Cast":
        dtype = ir.DataType(node.attributes["to"].as_int())
        return source._replace(dtype=dtype) if dtype in FLOATS else None
    swaps = list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]
    return source._replace(is_transposed=source.is_transposed != swaps)


def matmul_weight(node: ir.Node) -> Stored | None:
    """The right operand of a MatMul or a Gemm, as `[rows, depth]`, if it is a stored matrix."""
    stored = stored_matrix(node.inputs[1]) if op_name(node) in ("Gemm", "MatMul") else None
    if stored is None or node.attributes.get_int("transB"):
        return stored
    return stored._replace(is_transposed=not stored.is_transposed)


def uses_of(weight: ir.Value) -> list[tuple[ir.Node, int]]:
    """Through transposes and casts."""

    def views(value: ir.Value) -> list[ir.Value]:
        return [node.outputs[0] for node in value.consumers() if node.op_type in _VIEWS]

    return [use for value in ancestors(weight, views) for use in value.uses()]


def is_matrix_or_stack(weight: ir.Value) -> bool:
    """Whether it is the weight of a matmul, a table, or the weights of experts."""
    tensor = tensor_of(weight)
    is_read = any(slot in _WEIGHT_SLOTS.get(node.op_type, ()) for node, slot in uses_of(weight))
    return is_read and tensor.dtype in FLOATS and len(tensor.shape) in (2, 3)


def _embeddings(model: ir.Model, interface: Interface) -> Iterator[tuple[ir.Node, Stored]]:
    """Lookups of token ids. Tables of positions and of rotary angles are not among them."""
    for value in model.graph.inputs:
        for node in lookups(value) if value.name in interface.named("tokens") else ():
            stored = stored_matrix(node.inputs[0])
            if stored is not None and node.attributes.get_int("axis", 0) in (0, -2):
                yield node, stored


def find_matrices(model: ir.Model, interface: Interface) -> list[Matrix]:
    found: dict[Stored, Matrix] = {}
    for node, table in _embeddings(model, interface):
        found.setdefault(table, Matrix(table)).gathers.append(node)
    tables = list(found.values())
    for node in model.graph.all_nodes():
        stored = matmul_weight(node)
        if stored is None:
            continue
        if stored not in found:
            matrix = Matrix(stored)
            found[stored] = next((table for table in tables if _is_copy(matrix, table)), matrix)
        found[stored].matmuls.append(node)
    return list(dict.fromkeys(found.values()))


def _is_copy(matrix: Matrix, table: Matrix) -> bool:
    """Some exporters store a tied table twice, once transposed."""
    owner = table.stored.value.graph
    is_visible = owner is matrix.stored.value.graph
    if not is_visible or matrix.shape != table.shape or matrix.stored.dtype != table.stored.dtype:
        return False
    return all(map(np.array_equal, row_pieces(matrix.array()), row_pieces(table.array())))
