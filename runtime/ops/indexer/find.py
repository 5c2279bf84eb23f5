"""Find a graph's indexers, and all that may be fused around each one's TopK."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.walk import ancestors, operands
from runtime.ops import dsa
from runtime.ops.indexer.elements import POINTWISE, input_of, made_by, readers
from runtime.ops.indexer.listing import Listing, read_listing
from runtime.ops.indexer.order import Uses, slotwise_uses, tells_scores_apart
from runtime.ops.indexer.scoring import NOT_A_HEAD_SUM, NotScoring, Scoring, read_scoring

_MAX_MASKING_NODES = 12


@dataclass(frozen=True, kw_only=True)
class Indexer:
    top_k: ir.Node
    is_selectable: bool = False  # it takes the largest floats along the last axis
    scoring: Scoring | None = None
    reason: str = ""  # why there is no `scoring`
    masking: tuple[ir.Node, ...] | None = None  # from the scores to the TopK, if nothing else reads what they give
    mask: tuple[ir.Node, ...] = ()  # the last of those that compute what `masking` reads for each key
    uses: Uses | None = None  # if each of its results is read on its own
    is_ordered: bool = True  # the order of its results may matter
    reads_scores: bool = True  # so may the values of those that no mask hides

    @property
    def inlined_nodes(self) -> list[ir.Node]:
        """Those that are computed inside the kernel that selects."""
        return [*(self.masking or ()), *self.mask, *(self.uses.nodes if self.uses else ())]


@dataclass(frozen=True)
class Indexers:
    by_top_k: Mapping[ir.Node, Indexer] = field(default_factory=dict)
    listings: Mapping[ir.Node, Listing] = field(default_factory=dict)  # under each of their nodes


def find_indexers(analysis: Analysis, nodes: Sequence[ir.Node]) -> Indexers:
    """A TopK is an indexer's if its scores are an indexer's, or if it selects the keys of an attention."""
    top_ks = [node for node in nodes if op_name(node) == "TopK" and _ranks_floats(analysis, node)]
    if not top_ks:
        return Indexers()
    scatters = (node for node in nodes if op_name(node) == "ScatterElements")
    found = filter(None, (read_listing(analysis, node) for node in scatters))
    listings = {node: listing for listing in found for node in listing.nodes}
    attentions = (node for node in nodes if op_name(node) == f"{MICROSOFT}.{dsa.OP_TYPE}")
    selecting = _top_ks_behind(analysis, [input_of(node, dsa.Slot.INDICES) for node in attentions])
    indexers = (_read(analysis, node) for node in top_ks)
    kept = [indexer for indexer in indexers if indexer.scoring or indexer.top_k in selecting]
    return Indexers({indexer.top_k: _with_uses(analysis, indexer, listings) for indexer in kept}, listings)


def indexer_facts(analysis: Analysis, indices: ir.Value) -> dict[str, str | int]:
    """For the rewrite log: whether the planner fuses the indexer that decides an attention's indices, if one does."""
    indexers = [_read(analysis, node) for node in _top_ks_behind(analysis, [indices])]
    scorings = [indexer.scoring for indexer in indexers if indexer.scoring]
    if reason := next((indexer.reason for indexer in indexers if not indexer.scoring), None):
        return {"indexer": "unfused", "indexer_unfused_because": reason}
    if not scorings:
        return {}
    geometry = scorings[0].geometry
    return {"indexer": "fused", "index_heads": geometry.heads, "index_head_size": geometry.head_size}


def _ranks_floats(analysis: Analysis, top_k: ir.Node) -> bool:
    dtype = analysis.facts[top_k.outputs[0]].dtype
    return dtype is not None and dtype.is_floating_point()


def _top_ks_behind(analysis: Analysis, values: Iterable[ir.Value]) -> list[ir.Node]:
    """The nearest that rank floats, with no matmul or fused op in between."""

    def ranking(value: ir.Value) -> ir.Node | None:
        node = made_by(value, "TopK")
        return node if node is not None and _ranks_floats(analysis, node) else None

    def earlier(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or node.domain or node.op_type in ("MatMul", "Gemm", "Einsum", "Shape") or ranking(value):
            return []
        return operands(node)

    found = (ranking(each) for value in values for each in ancestors(value, earlier))
    return list(dict.fromkeys(filter(None, found)))


def _read(analysis: Analysis, top_k: ir.Node) -> Indexer:
    op = analysis.op(top_k)
    indexer = Indexer(top_k=top_k, reason="its shapes are not known")
    with suppress(Unknown):
        if op.axis(op.attr("axis", -1)) != len(op.shape()) - 1 or not op.attr("largest", 1):
            return replace(indexer, reason="its TopK does not take the largest along the last axis")
        indexer = replace(indexer, is_selectable=True)
        return _with_scoring(analysis, indexer)
    return indexer


def _with_scoring(analysis: Analysis, indexer: Indexer) -> Indexer:
    """With the nearest head sum behind the masks."""
    reason = NOT_A_HEAD_SUM
    paths = [[input_of(indexer.top_k, 0)]]
    seen = set(paths[0])
    for path in paths:
        node = path[-1].producer()
        if node is None or len(path) > _MAX_MASKING_NODES or analysis.facts[path[-1]].dtype == ir.DataType.BOOL:
            continue
        try:
            scoring = read_scoring(analysis, path[-1])
        except NotScoring as refusal:
            reason = reason if str(refusal) == NOT_A_HEAD_SUM else str(refusal)
        else:
            masking = _masking(indexer.top_k, path)
            return replace(indexer, scoring=scoring, reason="", masking=masking, mask=_mask(analysis, path))
        if op_name(node) in POINTWISE or analysis.facts[path[-1]].view is not None:
            paths += [[*path, value] for value in operands(node) if value not in seen]
            seen.update(operands(node))
    return replace(indexer, reason=reason)


def _masking(top_k: ir.Node, path: list[ir.Value]) -> tuple[ir.Node, ...] | None:
    nodes = [node for value in path[:-1] if (node := value.producer()) is not None]
    is_private = all(readers(value) == {node} for value, node in zip(path, [top_k, *nodes], strict=True))
    return tuple(nodes) if is_private and all(len(node.outputs) == 1 for node in nodes) else None


def _mask(analysis: Analysis, path: list[ir.Value]) -> tuple[ir.Node, ...]:
    """Were their results stored, the planner could not tell which keys they hide."""
    keys = analysis.shape(path[0])[-1:]

    def is_for_each_key(value: ir.Value) -> bool:
        node = value.producer()
        fact = analysis.facts[value]
        if node is None or value is path[-1] or (fact.shape or ())[-1:] != keys:
            return False
        return op_name(node) in POINTWISE or fact.view is not None

    def earlier(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return list(filter(is_for_each_key, operands(node))) if node and value is not path[-1] else []

    values = (value for value in ancestors(path[0], earlier) if value not in path)
    return tuple(node for value in islice(values, _MAX_MASKING_NODES) if (node := value.producer()))


def _with_uses(analysis: Analysis, indexer: Indexer, listings: Mapping[ir.Node, Listing]) -> Indexer:
    if not indexer.is_selectable:
        return indexer
    top_k = indexer.top_k
    uses = slotwise_uses(analysis, top_k, listings)
    reaches_only_sets = uses is not None and all(listing.is_a_set for listing in uses.listings)
    is_ordered = bool(analysis.op(top_k).attr("sorted", 1)) and not reaches_only_sets
    reads_scores = tells_scores_apart(analysis, top_k.outputs[0])
    return replace(indexer, uses=uses, is_ordered=is_ordered, reads_scores=reads_scores)
