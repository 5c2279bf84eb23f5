"""Reading an element of a MatMul or an Einsum as a sum over one axis."""

from __future__ import annotations

import onnx_ir as ir

from passes.attention.core import REEXPORT
from passes.axes import Place, input_of
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis
from runtime.graph.walk import operands

CONTRACTIONS = ("MatMul", "Einsum")


def factors_of(analysis: Analysis, product: Place, name: str) -> tuple[Place, Place, Dim]:
    """The two factors of an element, and the variable, called `name`, over which their products are summed."""
    node = product.node
    *letters, result = subscripts(analysis, node)
    known = dict(zip(result, product.at, strict=True))
    letter = only_new_letter(node, letters[0], known)
    known[letter] = expr.index(name, analysis.shape(input_of(node, 0))[letters[0].index(letter)])
    left, right = (element_at(analysis, input_of(node, slot), letters[slot], known) for slot in (0, 1))
    return left, right, known[letter]


def subscripts(analysis: Analysis, node: ir.Node) -> list[str]:
    """A letter for each axis of a contraction's two operands and its result."""
    ranks = [len(analysis.shape(value)) for value in (*operands(node), node.outputs[0])]
    if node.op_type == "MatMul":
        parts = ["...ik", "...kj", "...ij"]
    else:
        parts = analysis.op(node).attr("equation").replace(" ", "").replace("->", ",").split(",")
    if len(parts) != 3 or len(ranks) != 3 or min(ranks) < 2:
        raise Miss(f"{node.op_type} node {node.name!r} is not a product of two matrices", REEXPORT)
    digits = "0123456789"
    return [
        part.replace("...", digits[len(digits) - (rank - len(part) + 3) :])
        for part, rank in zip(parts, ranks, strict=True)
    ]


def element_at(analysis: Analysis, value: ir.Value, letters: str, known: dict[str, Dim]) -> Place:
    sizes = analysis.shape(value)
    if any(size != 1 and letter not in known for letter, size in zip(letters, sizes, strict=True)):
        raise Miss(f"a product sums {value.name!r} over more than one axis", REEXPORT)
    return Place(value, tuple(0 if size == 1 else known[letter] for letter, size in zip(letters, sizes, strict=True)))


def only_new_letter(node: ir.Node, letters: str, known: dict[str, Dim]) -> str:
    new = [letter for letter in letters if letter not in known]
    if len(new) != 1:
        raise Miss(f"{node.op_type} node {node.name!r} does not contract over one axis", REEXPORT)
    return new[0]
