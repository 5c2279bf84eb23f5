"""Find the boundary of what may be a recurrence: a state in, a state and an output out, and per-token tensors in.

Nothing here looks at the arithmetic inside, so a Scan, a Loop, one unrolled step and a thousand nodes of chunked
algebra are found alike. `identify.py` then establishes what the region computes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import onnx_ir as ir

from passes.axes import Place, follow, input_of, variables
from passes.probing import Prober
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import op_name
from runtime.graph.views import VIEWS
from runtime.graph.walk import ancestors, operands, subgraphs

CONTROL_FLOW = ("Scan", "Loop", "If")
_CONTRACTIONS = ("MatMul", "Einsum", "ReduceSum", *CONTROL_FLOW)
_WEIGHTED = ("Gemm", "MatMulNBits", "GroupQueryAttention", "Softmax")
_ENDS = ("Shape", "Size", "LinearAttention", "GatedDeltaNet", "Attention", "MultiHeadAttention")
_CACHE_UPDATES = ("Concat", "ScatterND", "ScatterElements", "TensorScatter")
_OUTPUT_CANDIDATES = 4


@dataclass(frozen=True)
class Region:
    """`inputs` maps each source to a view of it that has one axis for the batch, tokens, heads and channels each."""

    anchor: ir.Node
    past: ir.Value
    present: ir.Value | None
    output: ir.Value
    sequence: Dim
    inputs: dict[ir.Value, ir.Value]

    @property
    def is_carried(self) -> bool:
        return self.past.is_graph_input() and self.present is not None and self.present.is_graph_output()


def _sizes(shape: Shape) -> Counter[Dim]:
    return Counter(dim for dim in shape if dim != 1)


class RegionFinder:
    def __init__(self, prober: Prober) -> None:
        self._prober, self._analysis = prober, prober.analysis
        self._nodes = list(prober.analysis.model.graph)
        self._order = {node: position for position, node in enumerate(self._nodes)}
        self._outermost = {
            each: node
            for node in self._nodes
            for each in (node, *(n for body in subgraphs(node) for n in body.all_nodes()))
        }
        self._constant = set(prober.analysis.model.graph.initializers.values())  # or made from shapes alone
        for node in self._nodes:
            if node.op_type in ("Shape", "Size") or self._constant.issuperset(operands(node)):
                self._constant.update(node.outputs)

    def states(self) -> Iterator[ir.Value]:
        """Values that may hold a recurrence's first state: inputs and zeros of shape `[batch, heads, size, size]`."""
        for value in (
            *self._analysis.model.graph.inputs,
            *self._analysis.model.graph.initializers.values(),
            *(n.outputs[0] for n in self._nodes),
        ):
            fact = self._analysis.facts[value]
            if fact.shape is None or len(fact.shape) != 4 or expr.symbols(*fact.shape[1:]) or 1 in fact.shape[2:]:
                continue
            if (
                fact.dtype is not None
                and fact.dtype.is_floating_point()
                and (value.is_graph_input() or self._is_zero(value))
            ):
                yield value

    def _is_zero(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is not None and op_name(node) == "ConstantOfShape":
            return "value" not in node.attributes or not node.attributes["value"].as_tensor().numpy().any()
        source = input_of(node, 0) if node is not None and op_name(node) == "Expand" else value
        tensor = source.const_value
        return (
            tensor is not None
            and not source.is_graph_input()
            and not tensor.numpy().flat[:1].any()
            and not tensor.numpy().any()
        )

    def _downstream(self, past: ir.Value) -> list[ir.Node]:
        """The nodes that the state's contents reach, in order, up to the next product with a weight."""

        def later(value: ir.Value) -> list[ir.Value]:
            users = (self._outermost[user] for user in value.consumers() if user in self._outermost)
            return [
                out
                for user in users
                if user.op_type not in _ENDS and not self._is_weighted(user, past)
                for out in user.outputs
            ]

        return sorted(
            {node for value in ancestors(past, later) if value is not past and (node := value.producer())},
            key=self._order.__getitem__,
        )

    def _is_weighted(self, node: ir.Node, past: ir.Value | None = None) -> bool:
        return node.op_type in _WEIGHTED or (
            node.op_type == "MatMul" and node.inputs[1] in self._constant and node.inputs[1] is not past
        )

    def _when_short(self, value: ir.Value, batch: Dim, sequence: Dim) -> Shape | None:
        """A shape as it is for a few tokens. An export that unrolls one chunk has the right shapes only for those."""
        shape, plain = self._analysis.facts[value].shape, expr.symbols(batch, sequence)
        if shape is None or not plain >= expr.symbols(*shape):
            return shape
        samples = [{symbol.name: size + 2 * rank for rank, symbol in enumerate(sorted(plain))} for size in (3, 8)]
        return tuple(
            next((same for same in (batch, sequence) if all(expr.evaluate(same - dim, s) == 0 for s in samples)), dim)
            if isinstance(dim, expr.Expr)
            else dim
            for dim in shape
        )

    def regions(self, past: ir.Value) -> Iterator[Region]:
        """The likeliest first. There are none if the value is not contracted with anything."""
        nodes, facts = self._downstream(past), self._analysis.facts
        anchor = next((node for node in nodes if node.op_type in _CONTRACTIONS), None)
        if anchor is None or any(node.op_type in _CACHE_UPDATES for node in nodes[: nodes.index(anchor)]):
            return
        state = self._analysis.shape(past)
        values = [value for node in nodes for value in node.outputs]
        successor = self._prober.interface.state.get(past.name or "")
        present = next((value for value in values if value.name == successor), None)
        if present is None:
            shaped = [
                v
                for v in values
                if facts[v].shape == state and (n := v.producer()) and n.op_type in ("Add", *CONTROL_FLOW)
            ]
            present = shaped[-1] if shaped else None
        before = self._before(present, set(values))
        for sequence in self._lengths(state):
            fits = [_sizes((state[0], sequence, state[1], size)) for size in state[2:]]
            shapes = {
                v: shape for v in values if v not in before and (shape := self._when_short(v, state[0], sequence))
            }
            outputs = [value for value, shape in shapes.items() if len(shape) <= 4 and _sizes(shape) in fits]
            distinct = [v for v in outputs if facts[v].view is None or input_of(v.producer(), 0) not in outputs]  # type: ignore[arg-type]
            for output in distinct[:_OUTPUT_CANDIDATES]:
                facts[output] = replace(facts[output], shape=shapes[output])
                ends = [output, *([present] if present else [])]
                inputs = self._inputs(ends, {past, *values}, [*fits, _sizes((state[0], sequence, state[1]))])
                yield Region(anchor, past, present, output, sequence, inputs or {})

    def _before(self, present: ir.Value | None, inside: set[ir.Value]) -> set[ir.Value]:
        found, pending = set(), [present] if present else []
        while pending:
            if (value := pending.pop()) in inside and value not in found:
                found.add(value)
                pending += operands(node) if (node := value.producer()) else []
        return found

    def _lengths(self, state: Shape) -> list[Dim]:
        """What the number of tokens may be."""
        graph, facts = self._analysis.model.graph, self._analysis.facts
        if tokens := [value for value in graph.inputs if self._prober.role(value) == "tokens"]:
            return list(self._analysis.shape(tokens[0])[-1:])
        given = [facts[value].shape or () for value in graph.inputs]
        return list(
            dict.fromkeys([*(dim for shape in given for dim in _sizes(shape) - _sizes(state) if len(shape) > 2), 1])
        )

    def _root(self, value: ir.Value) -> ir.Value:
        """The earliest tensor of which `value` is only another layout."""
        shape = self._analysis.shape(value)
        chain = follow(self._analysis, Place(value, variables(shape)), {*VIEWS, "Cast"})
        whole = takewhile(lambda place: expr.product(self._analysis.shape(place.value)) == expr.product(shape), chain)
        return list(whole)[-1].value

    def _inputs(
        self, ends: list[ir.Value], stateful: set[ir.Value], fits: list[Counter[Dim]]
    ) -> dict[ir.Value, ir.Value] | None:
        """Walk back to the first per-token tensors that the state does not reach."""
        facts, seen = self._analysis.facts, set(ends)
        found: dict[ir.Value, ir.Value] = {}
        pending = list(ends)
        while pending:
            value = pending.pop()
            fact, node = facts[value], value.producer()
            if value not in stateful and not self._varies(value):
                continue
            if value not in stateful and fact.shape is not None and len(fact.shape) <= 4 and _sizes(fact.shape) in fits:
                found.setdefault(self._root(value), value)
            elif node is not None:
                if value not in stateful and self._is_weighted(node):
                    return None
                pending += [each for each in operands(node) if each not in seen]
                seen.update(operands(node))
        while opened := next((root for root in found if self._is_inside(root, found, fits)), None):
            del found[opened]
            for value in filter(self._varies, operands(opened.producer())):  # type: ignore[arg-type]
                found.setdefault(self._root(value), value)
        return found

    def _varies(self, value: ir.Value) -> bool:
        """Whether a value carries activations, as opposed to constants and what is made from shapes."""
        dtype = self._analysis.facts[value].dtype
        return value not in self._constant and (dtype is None or dtype.is_floating_point())

    def _is_inside(self, root: ir.Value, found: dict[ir.Value, ir.Value], fits: list[Counter[Dim]]) -> bool:
        """Whether a tensor on the boundary is still the rule's own work: `exp(decay)`, `beta * key` and their kin."""
        node = root.producer()
        if node is None or op_name(node) not in ("Exp", "Mul", "CumSum", "Expand"):
            return False
        parts = list(filter(self._varies, operands(node)))
        if not all(_sizes(self._analysis.facts[part].shape or ()) in fits for part in parts):
            return False
        others = [other.producer() for other in found if other is not root]
        shared = {
            *found,
            *(self._root(v) for n in others if n and op_name(n) == "Mul" for v in filter(self._varies, operands(n))),
        }
        return node.op_type != "Mul" or (len(parts) == 2 and any(self._root(part) in shared for part in parts))
