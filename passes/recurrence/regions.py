"""Find the boundary of what may be a recurrence: a state in, a state and an output out, and per-token tensors in.

Nothing here looks at the arithmetic inside, so a Scan, a Loop, one unrolled step and a thousand nodes of chunked
algebra are found alike. `identify.py` then guesses what the region computes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

import onnx_ir as ir

from passes.axes import Place, follow, input_of, variables
from passes.probing import Prober
from passes.recurrence.excerpt import named
from runtime.graph import expr
from runtime.graph.defaults import constant_tensor
from runtime.graph.dims import is_resolved
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import op_name
from runtime.graph.views import VIEWS
from runtime.graph.walk import ancestors, operands, subgraphs

CONTROL_FLOW = ("Scan", "Loop", "If")
_CONTRACTIONS = ("MatMul", "Einsum", "ReduceSum", *CONTROL_FLOW)
_WEIGHTED = ("Gemm", "MatMulNBits", "GroupQueryAttention", "Softmax")
_ENDS = ("Shape", "Size", "LinearAttention", "GatedDeltaNet", "Attention", "MultiHeadAttention")
_ATTENTIONS = ("Softmax", "Attention", "MultiHeadAttention", "GroupQueryAttention")
_CACHE_UPDATES = ("Concat", "ScatterND", "ScatterElements", "TensorScatter")
_OUTPUT_CANDIDATES = 4
_SHORT_LENGTHS = (3, 8)

Sizes: TypeAlias = Counter[Dim]  # the lengths of a tensor's axes, in any order and without the ones


@dataclass(frozen=True)
class Region:
    """`inputs` maps each source to a view of it that has one axis for the batch, tokens, heads and channels each."""

    anchor: ir.Node
    past: ir.Value
    present: ir.Value | None
    output: ir.Value
    output_shape: Shape  # for a few tokens: an export that unrolls one chunk has the right shapes only for those
    sequence: Dim
    inputs: dict[ir.Value, ir.Value]

    @property
    def is_fed(self) -> bool:
        """Whether the first state is given, and not zeros."""
        return self.past.is_graph_input()


def _sizes(shape: Shape) -> Sizes:
    return Counter(dim for dim in shape if dim != 1)


def _fits(shape: Shape | None, allowed: Sequence[Sizes]) -> bool:
    return shape is not None and len(shape) <= 4 and _sizes(shape) in allowed


def _producer_type(value: ir.Value) -> str:
    node = value.producer()
    return "" if node is None else op_name(node)


def _operands_of(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [] if node is None else operands(node)


def _is_zero(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and op_name(node) == "ConstantOfShape":
        return "value" not in node.attributes or not node.attributes["value"].as_tensor().numpy().any()
    source = input_of(node, 0) if node is not None and op_name(node) == "Expand" else value
    tensor = constant_tensor(source)
    if tensor is None:
        return False
    array = tensor.numpy()
    return not array.flat[:1].any() and not array.any()  # the first test spares reading a whole weight


def _when_short(shape: Shape | None, batch: Dim, sequence: Dim) -> Shape | None:
    """A shape as it is for a few tokens."""
    plain = sorted(expr.symbols(batch, sequence))
    if shape is None or not expr.symbols(*shape).issubset(plain):
        return shape
    samples = [{symbol.name: size + 2 * rank for rank, symbol in enumerate(plain)} for size in _SHORT_LENGTHS]

    def short(dim: Dim) -> Dim:
        for same in (batch, sequence) if isinstance(dim, expr.Expr) else ():
            if all(expr.evaluate(same - dim, sample) == 0 for sample in samples):
                return same
        return dim

    return tuple(map(short, shape))


class RegionFinder:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._analysis = prober.analysis
        self._facts = prober.analysis.facts
        self._graph = prober.analysis.model.graph
        self._order = {node: position for position, node in enumerate(self._graph)}
        self._outermost = {node: node for node in self._graph}
        self._constant = set(self._graph.initializers.values())  # or made from shapes alone
        for node in self._graph:
            self._outermost.update((inner, node) for body in subgraphs(node) for inner in body.all_nodes())
            if node.op_type in ("Shape", "Size") or self._constant.issuperset(operands(node)):
                self._constant.update(node.outputs)

    def states(self) -> Iterator[ir.Value]:
        """Values that may hold a recurrence's first state: inputs and zeros of shape `[batch, heads, size, size]`."""
        computed = (node.outputs[0] for node in self._order)
        for value in dict.fromkeys((*self._graph.inputs, *self._graph.initializers.values(), *computed)):
            fact = self._facts[value]
            if fact.shape is None or len(fact.shape) != 4 or expr.symbols(*fact.shape[1:]) or 1 in fact.shape[2:]:
                continue
            if fact.dtype is None or not fact.dtype.is_floating_point():
                continue
            if value.is_graph_input() or _is_zero(value):
                yield value

    def anchor(self, past: ir.Value) -> ir.Node | None:
        """The first node that contracts a state with something, unless the state is a cache of keys or values."""
        for node in self._downstream(past):
            inner = (each for body in subgraphs(node) for each in body.all_nodes())
            if node.op_type in _CACHE_UPDATES or any(each.op_type in _ATTENTIONS for each in inner):
                return None
            if node.op_type in _CONTRACTIONS:
                return node
        return None

    def is_carried(self, past: ir.Value) -> bool:
        """Whether the model takes a state and gives the next, which is not a mere copy."""
        outputs = [value for value in self._reached(past) if value.is_graph_output()]
        alike = [value for value in outputs if self._facts[value].shape == self._facts[past].shape]
        return past.is_graph_input() and any(self._root(value) is not past for value in alike)

    def obstacle(self, past: ir.Value) -> str:
        """Why a state has no regions."""
        for node in self._downstream(past):
            facts = [self._facts[value] for value in node.outputs if value.name]
            if not all(fact.items is not None or is_resolved(fact.shape) for fact in facts):
                return f"the shapes of the results of {named(node)} are not known"
        return "nothing that is computed from the state has a row for each request, token and head"

    def regions(self, past: ir.Value) -> Iterator[Region]:
        """The likeliest first. There are none if the value is not contracted with anything."""
        anchor = self.anchor(past)
        if anchor is None:
            return
        batch, heads, rows, columns = self._analysis.shape(past)
        reached = self._reached(past)
        stateful = {past, *reached}
        present = self._next_state(past, reached)
        ends = [present] if present else []
        before = set(ancestors(present, lambda value: stateful.intersection(_operands_of(value)))) if present else ()
        for sequence in self._lengths(past):
            vectors = [_sizes((batch, sequence, heads, size)) for size in (rows, columns)]
            shapes = {value: _when_short(self._facts[value].shape, batch, sequence) for value in reached}
            outputs = [value for value in reached if value not in before and _fits(shapes[value], vectors)]
            distinct = [value for value in outputs if not self._is_view_of(value, outputs)]
            for output in distinct[:_OUTPUT_CANDIDATES]:
                allowed = [*vectors, _sizes((batch, sequence, heads))]
                nearest = self._inputs([output, *ends], stateful, allowed)
                widest = self._widened(nearest, allowed)
                # A shared factor need not be the rule's: Mamba-2 scales both value and decay by its step size.
                for inputs in [widest] if widest == nearest else [widest, nearest]:
                    yield Region(anchor, past, present, output, shapes[output] or (), sequence, inputs)

    def _downstream(self, past: ir.Value) -> list[ir.Node]:
        """The nodes that the state's contents reach, in order, up to the next product with a weight."""
        nodes = set()

        def later(value: ir.Value) -> Iterator[ir.Value]:
            for user in filter(None, map(self._outermost.get, value.consumers())):
                if user.op_type not in _ENDS and not self._is_weighted(user, past):
                    nodes.add(user)
                    yield from user.outputs

        list(ancestors(past, later))
        return sorted(nodes, key=self._order.__getitem__)

    def _reached(self, past: ir.Value) -> list[ir.Value]:
        return [value for node in self._downstream(past) for value in node.outputs]

    def _is_weighted(self, node: ir.Node, past: ir.Value | None = None) -> bool:
        if node.op_type == "MatMul":
            return node.inputs[1] in self._constant and node.inputs[1] is not past
        return node.op_type in _WEIGHTED

    def _is_view_of(self, value: ir.Value, others: Collection[ir.Value]) -> bool:
        return self._facts[value].view is not None and _operands_of(value)[0] in others

    def _next_state(self, past: ir.Value, reached: Sequence[ir.Value]) -> ir.Value | None:
        successor = self._prober.interface.state.get(past.name or "")
        for value in reached:
            if value.name == successor:
                return value
        for value in reversed(reached):
            if self._facts[value].shape == self._facts[past].shape and _producer_type(value) in ("Add", *CONTROL_FLOW):
                return value
        return None

    def _lengths(self, past: ir.Value) -> list[Dim]:
        """What the number of tokens may be."""
        for value in self._graph.inputs:
            if self._prober.role(value) == "tokens":
                return list(self._analysis.shape(value)[-1:])
        shapes = [self._facts[value].shape or () for value in self._graph.inputs]
        of_state = _sizes(self._analysis.shape(past))
        others = [dim for shape in shapes if len(shape) > 2 for dim in _sizes(shape) - of_state]
        return list(dict.fromkeys([*others, 1]))

    def _root(self, value: ir.Value) -> ir.Value:
        """The earliest tensor of which `value` is only another layout."""
        shape = self._analysis.shape(value)
        chain = follow(self._analysis, Place(value, variables(shape)), {*VIEWS, "Cast"})
        whole = takewhile(lambda place: expr.product(self._analysis.shape(place.value)) == expr.product(shape), chain)
        return list(whole)[-1].value

    def _inputs(
        self, ends: Sequence[ir.Value], stateful: Collection[ir.Value], allowed: Sequence[Sizes]
    ) -> dict[ir.Value, ir.Value]:
        """Walk back to the first per-token tensors that the state does not reach. None may lie behind a weight."""
        found: dict[ir.Value, ir.Value] = {}
        seen = set(ends)
        pending = list(ends)
        while pending:
            value = pending.pop()
            node = value.producer()
            if value not in stateful:
                if not self._varies(value):
                    continue
                if _fits(self._facts[value].shape, allowed):
                    found.setdefault(self._root(value), value)
                    continue
                if node is not None and self._is_weighted(node):
                    return {}
            pending += [each for each in _operands_of(value) if each not in seen]
            seen.update(pending)
        return found

    def _widened(self, inputs: dict[ir.Value, ir.Value], allowed: Sequence[Sizes]) -> dict[ir.Value, ir.Value]:
        """The boundary, moved back over what is still the rule's own work."""
        found = dict(inputs)
        while opened := next((root for root in found if self._is_inside(root, found, allowed)), None):
            del found[opened]
            for value in self._varying_operands(opened):
                found.setdefault(self._root(value), value)
        return found

    def _varies(self, value: ir.Value) -> bool:
        """Whether a value carries activations, as opposed to constants and what is made from shapes."""
        dtype = self._facts[value].dtype
        return value not in self._constant and (dtype is None or dtype.is_floating_point())

    def _varying_operands(self, value: ir.Value) -> list[ir.Value]:
        return list(filter(self._varies, _operands_of(value)))

    def _is_inside(self, root: ir.Value, found: Collection[ir.Value], allowed: Sequence[Sizes]) -> bool:
        """Whether a tensor on the boundary is still the rule's own work, such as `exp(decay)` or `beta * key`."""
        if _producer_type(root) not in ("Exp", "Mul", "CumSum", "Expand"):
            return False
        parts = self._varying_operands(root)
        if not all(_sizes(self._facts[part].shape or ()) in allowed for part in parts):
            return False
        if _producer_type(root) != "Mul":
            return True
        products = [other for other in found if other is not root and _producer_type(other) == "Mul"]
        shared = {*found, *(self._root(factor) for other in products for factor in self._varying_operands(other))}
        return len(parts) == 2 and any(self._root(part) in shared for part in parts)
