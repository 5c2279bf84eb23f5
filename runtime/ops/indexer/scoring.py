"""Recognise index scores: `scale * sum over heads of weight * relu(query . key)`, however the nodes lay that out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Index, Op, op_name
from runtime.graph.inference import Analysis
from runtime.ops.indexer.elements import fill_of, input_of, made_by, operand_index, readers, summed_extent

NOT_A_HEAD_SUM = "its scores are not a sum over heads of rectified products"
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SCALES = (1e-12, 1e12)  # between which a scale may be applied last with no risk of overflow


class NotScoring(Exception):
    """The message says why."""


class Operand(NamedTuple):
    node: ir.Node
    slot: int

    @property
    def value(self) -> ir.Value:
        return input_of(self.node, self.slot)


class Terms(NamedTuple):
    """The indices, into the three operands, of what one channel of one head adds to a score."""

    query: Index
    key: Index
    weight: Index


@dataclass(frozen=True, kw_only=True)
class Geometry:
    heads: int
    head_size: int
    # The types of which the operands are exact casts.
    query_dtype: ir.DataType
    key_dtype: ir.DataType


@dataclass(frozen=True, kw_only=True)
class Path:
    """The way from the scores, through the sum over heads, back to the product of queries and keys."""

    steps: tuple[Operand, ...] = ()
    weight: Operand | None = None
    scale: float = 1.0
    is_rectified: bool = False

    def through(self, operand: Operand) -> Path:
        return replace(self, steps=(*self.steps, operand))


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The last axis of `result` runs over the keys. Its first `batch_rank` axes say whose keys those are."""

    path: Path
    query: Operand
    key: Operand
    geometry: Geometry
    batch_rank: int = 0

    @property
    def nodes(self) -> list[ir.Node]:
        return [*(step.node for step in self.path.steps), self.query.node]

    @property
    def result(self) -> ir.Value:
        return self.path.steps[0].node.outputs[0]

    def terms(self, view: Callable[[ir.Node], tuple[Op, Fact]], at: Index, head: Dim, channel: Dim) -> Terms:
        """Of the score at `at`. `view` gives a node with the facts of its inputs, and the fact of its result."""
        weight: Index = ()
        for node, slot in self.path.steps:
            if self.path.weight and self.path.weight.node is node:
                weight = operand_index(*view(node), self.path.weight.slot, at, head)
            at = operand_index(*view(node), slot, at, head)
        query, key = (operand_index(*view(node), slot, at, channel) for node, slot in (self.query, self.key))
        return Terms(query, key, weight)


def read_scoring(analysis: Analysis, scores: ir.Value) -> Scoring:
    """`scores` is a sum over heads, or a view of one. Raises `NotScoring`."""
    views = Path()
    head_sum = scores.producer()
    while head_sum and len(head_sum.outputs) == 1 and analysis.facts[head_sum.outputs[0]].view is not None:
        views = views.through(Operand(head_sum, 0))
        head_sum = input_of(head_sum, 0).producer()
    if head_sum is None:
        raise NotScoring(NOT_A_HEAD_SUM)
    path = _from_head_sum(analysis, views, head_sum)
    if path is None:
        raise NotScoring(NOT_A_HEAD_SUM)
    if any(readers(step.value) != {step.node} for step in path.steps):
        raise NotScoring("something else reads the scores of single heads")
    product = path.steps[-1].value.producer()
    assert product is not None
    heads, head_size = (summed_extent(analysis.op(node)) for node in (head_sum, product))
    if not isinstance(heads, int) or not isinstance(head_size, int) or 0 in (heads, head_size):
        raise NotScoring("the number or the size of its heads is not fixed")
    for query, key in ((Operand(product, 0), Operand(product, 1)), (Operand(product, 1), Operand(product, 0))):
        geometry = Geometry(
            heads=heads,
            head_size=head_size,
            query_dtype=_narrowest_type(analysis, query.value),
            key_dtype=_narrowest_type(analysis, key.value),
        )
        if scoring := _with_axes(analysis, Scoring(path=path, query=query, key=key, geometry=geometry)):
            return scoring
    raise NotScoring("its heads and queries do not share one list of keys")


def _is_matrix_product(analysis: Analysis, node: ir.Node) -> bool:
    return op_name(node) == "MatMul" and all(len(analysis.op(node).shape(slot)) > 1 for slot in (0, 1))


def _from_head_sum(analysis: Analysis, path: Path, node: ir.Node) -> Path | None:
    if op_name(node) == "ReduceSum" and len(analysis.op(node).reduced_axes()) == 1:
        return _back(analysis, path.through(Operand(node, 0)))
    return _weighted(analysis, path, node) if _is_matrix_product(analysis, node) else None


def _weighted(analysis: Analysis, path: Path, node: ir.Node) -> Path | None:
    """Past a node of which either operand may be the weights."""
    tries = (replace(path.through(Operand(node, slot)), weight=Operand(node, 1 - slot)) for slot in (0, 1))
    return next(filter(None, (_back(analysis, each) for each in tries)), None)


def _back(analysis: Analysis, path: Path) -> Path | None:
    """The path, continued up to the product."""
    value = path.steps[-1].value
    node = value.producer()
    if node is None or not analysis.op(node).dtype().is_floating_point():
        return None
    if op_name(node) == "MatMul":
        return path if path.is_rectified and _is_matrix_product(analysis, node) else None
    if _keeps_numbers(analysis, value) and len(node.outputs) == 1:
        return _back(analysis, path.through(Operand(node, 0)))
    if (rectified := _rectified(analysis, node)) is not None:
        return _back(analysis, replace(path.through(rectified), is_rectified=True))
    for slot in {"Mul": (0, 1), "Div": (0,)}.get(op_name(node), ()):
        factor = fill_of(analysis, node.inputs[1 - slot])
        if isinstance(factor, int | expr.Expr) or factor is None or not 0 < factor < math.inf:
            continue
        scale = path.scale * float(factor) if node.op_type == "Mul" else path.scale / float(factor)
        if _SCALES[0] < scale < _SCALES[1]:
            return _back(analysis, replace(path.through(Operand(node, slot)), scale=scale))
    if op_name(node) == "Mul" and path.weight is None and not path.is_rectified:
        return _weighted(analysis, path, node)
    return None


def _rectified(analysis: Analysis, node: ir.Node) -> Operand | None:
    """The operand of a Relu, or of a Max or a Clip that is one."""
    given = [value for value in node.inputs if value is not None]
    if op_name(node) == "Relu":
        return Operand(node, 0)
    for slot in {"Max": (0, 1), "Clip": (0,)}.get(op_name(node), ()):
        if len(given) == 2 and fill_of(analysis, node.inputs[1 - slot]) == 0:
            return Operand(node, slot)
    return None


def _keeps_numbers(analysis: Analysis, value: ir.Value) -> bool:
    """Whether it is a view, or a float that is cast to float32."""
    cast = made_by(value, "Cast")
    fact = analysis.facts[value]
    if cast is None:
        return fact.view is not None
    return fact.dtype == ir.DataType.FLOAT and analysis.op(cast).dtype() in _FLOATS


def _origin(analysis: Analysis, value: ir.Value, at: Index) -> tuple[ir.Value, Index]:
    """The earliest element that holds the same number."""
    while _keeps_numbers(analysis, value) and (node := value.producer()) is not None:
        at = operand_index(analysis.op(node), analysis.facts[value], 0, at)
        value = input_of(node, 0)
    return value, at


def _narrowest_type(analysis: Analysis, value: ir.Value) -> ir.DataType:
    origin, _ = _origin(analysis, value, (0,) * len(analysis.shape(value)))
    dtype = analysis.facts[origin].dtype
    assert dtype is not None
    return dtype


def _with_axes(analysis: Analysis, scoring: Scoring) -> Scoring | None:
    """With its batch rank, if each operand depends only on the axes that it should."""
    at = tuple(expr.index(f"i{axis}", extent) for axis, extent in enumerate(analysis.shape(scoring.result)))
    if not at or at[-1] == 0:
        return None
    head = expr.index("h", scoring.geometry.heads)
    channel = expr.index("d", scoring.geometry.head_size)
    terms = scoring.terms(lambda node: (analysis.op(node), analysis.facts[node.outputs[0]]), at, head, channel)
    _, query = _origin(analysis, scoring.query.value, terms.query)
    _, key = _origin(analysis, scoring.key.value, terms.key)
    weight = _origin(analysis, scoring.path.weight.value, terms.weight)[1] if scoring.path.weight else ()
    if expr.mentions([*query, *weight], at[-1]) or expr.mentions(key, head):
        return None
    batch_axes = [axis for axis, variable in enumerate(at[:-1]) if expr.mentions(key, variable)]
    return replace(scoring, batch_rank=max(batch_axes, default=-1) + 1)
