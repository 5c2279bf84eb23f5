"""From a choice of experts onward, find the first value that is the sum of each token's picks."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import onnx_ir as ir

from passes.axes import Place, input_of
from passes.builder import Builder
from passes.experts.choice import Inexpressible, Unreadable, choice_at
from passes.experts.layers import NoActivation
from passes.experts.lists import Lists
from passes.experts.loops import unrolled
from passes.experts.mixture import Mixture
from passes.experts.sums import Incomplete, Sums
from passes.log import Miss
from runtime.errors import ModelError
from runtime.graph import expr
from runtime.graph.facts import Unknown, op_name
from runtime.graph.walk import ancestors, operands, subgraphs
from runtime.ops.independence.dependence import describe

_PRODUCTS = ("Einsum", "Gemm", "MatMul", "MatMulNBits")
_NEAR = 40  # values searched between a choice and its router's matmul


class Search:
    """`order` numbers the graph's nodes as they run, and `loops` are those among them that are a Loop."""

    def __init__(self, build: Builder, lists: Lists, order: Mapping[ir.Node, int], loops: Sequence[ir.Node]) -> None:
        self.unrolled: dict[ir.Value, ir.Value] = {}  # outputs of a Loop, and the copies that were read in their place
        self.visited: list[ir.Node] = []
        self._build = build
        self._loops = loops
        self._lists = lists
        self._analysis = lists.analysis
        self._choice = lists.choice
        self._order = order

    def mixture(self) -> Mixture | None:
        """None if the choice is not one of experts. Raises the `Miss` that says most."""
        misses: list[Miss] = []
        with suppress(ModelError, Unknown):  # the shapes of the lists are lost, or do not fit a later node
            if (mixture := self._first_sum(misses)) is not None:
                return mixture
        definite = [miss for miss in misses if type(miss) is Inexpressible]
        has_some_experts = any(isinstance(miss, Incomplete) for miss in misses)
        if not has_some_experts and not (self._steers_experts() and (definite or self._has_router())):
            return None
        if definite:
            raise definite[0]
        if loops := [node for node in self.visited if node in self._loops]:
            raise Unreadable(f"{describe(loops[0])} is not shown to take one step for each expert")
        activations = [miss for miss in misses if isinstance(miss, NoActivation)]
        raise (*activations, *_telling(misses), Unreadable("no value is a sum over each token's picks"))[0]

    def _first_sum(self, misses: list[Miss]) -> Mixture | None:
        """Why each earlier value is none is added to `misses`."""
        sums = Sums(self._lists)
        for node in self._later_nodes():
            for value in filter(self._is_candidate, node.outputs):
                try:
                    mixture = sums.mixture(value)
                except Miss as miss:
                    is_of_router = self._analysis.shape(value)[-1] in (self._choice.experts, self._choice.slots)
                    if not is_of_router or not isinstance(miss, Unreadable):
                        misses.append(miss)
                    continue
                if len(set(mixture.networks)) > 1:  # or else the picks only scale one network
                    return self._through_casts(mixture)
        return None

    def _later_nodes(self) -> Iterator[ir.Node]:
        """Those that depend on the picks, as they run, up to the next choice or the next norm of the tokens."""
        pending: list[tuple[int, ir.Node]] = []
        seen = set()
        values = [self._choice.picks]
        while True:
            loops = [loop for loop in self._loops if not set(values).isdisjoint(operands(loop))]
            for user in (*loops, *(user for value in values for user in value.consumers())):
                if user in self._order and user not in seen:
                    seen.add(user)
                    heapq.heappush(pending, (self._order[user], user))
            if not pending:
                return
            _, node = heapq.heappop(pending)
            values = []
            if self._ends_layer(node):
                continue
            for step in self._steps(node) if node in self._loops else [node]:
                if not self._lists.routed.isdisjoint(operands(step)):
                    self._lists.visit(step)
                    self.visited.append(step)
                    yield step
            values = [value for value in node.outputs if value in self._lists.routed]

    def _steps(self, loop: ir.Node) -> list[ir.Node]:
        """The copies of a Loop's body, if it has a step for each expert."""
        copies = unrolled(self._build, loop, self._choice.experts)
        if copies is None:
            return [loop]
        self.unrolled |= copies.results
        return copies.nodes

    def _ends_layer(self, node: ir.Node) -> bool:
        if "Normalization" in node.op_type or node.op_type == "ReduceMean":
            return self._has_token_rows(input_of(node, 0))
        return choice_at(self._analysis, node) is not None

    def _has_token_rows(self, value: ir.Value) -> bool:
        fact = self._analysis.facts.get(value)
        if fact is None or not fact.shape or fact.dtype is None or not fact.dtype.is_floating_point():
            return False
        width = fact.shape[-1]
        return isinstance(width, int) and width > 1 and expr.product(fact.shape[:-1]) == self._choice.tokens

    def _is_candidate(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None or not self._has_token_rows(value):
            return False
        return op_name(node) not in ("Cast", "Reshape") or not self._has_token_rows(input_of(node, 0))

    def _through_casts(self, mixture: Mixture) -> Mixture:
        """A sum in float32 that is only cast back to the model's type."""
        value = mixture.output.value
        users = list(value.consumers())
        if len(users) == 1 and op_name(users[0]) == "Cast" and not value.is_graph_output() and users[0] in self._order:
            self._lists.visit(users[0])
            if self._analysis.facts[users[0].outputs[0]].dtype == mixture.shared.dtype:
                return replace(mixture, output=Place(users[0].outputs[0], mixture.output.at))
        return mixture

    def _has_router(self) -> bool:
        """Whether the scores come from a matmul with weights."""

        def earlier(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            return [] if node is None or node.op_type in _PRODUCTS else operands(node)

        makers = [value.producer() for value in islice(ancestors(self._choice.scores, earlier), _NEAR)]
        routers = [node for node in makers if node is not None and node.op_type in _PRODUCTS]
        return any(_is_weight(value) for node in routers for value in operands(node))

    def _steers_experts(self) -> bool:
        """Whether the picks decide which tokens meet which matrices."""
        bodies = [subgraphs(node)[0] for node in self.visited if node in self._loops]
        if any(node.op_type in _PRODUCTS for body in bodies for node in body):
            return True
        has_products = any(node.op_type in _PRODUCTS for node in self.visited)
        return (has_products and any(map(self._steers, self.visited))) or any(map(self._mixes_stack, self.visited))

    def _steers(self, node: ir.Node) -> bool:
        """Whether a node lists tokens, or looks up matrices."""
        if op_name(node) in ("Gather", "GatherND"):
            return self._is_stack(input_of(node, 0))
        return op_name(node) == "NonZero" or node in self._lists.sorts

    def _is_stack(self, value: ir.Value) -> bool:
        """Whether a value is a matrix of weights for each expert."""
        shape = self._analysis.facts[value].shape or ()
        return len(shape) == 3 and shape[0] == self._choice.experts and _is_weight(value)

    def _mixes_stack(self, node: ir.Node) -> bool:
        """Whether a node reads the results of all experts."""
        makers = [node, *(maker for near in node.predecessors() for maker in (near, *near.predecessors()))]
        return any(self._is_stack(value) for each in makers if each.op_type in _PRODUCTS for value in operands(each))


def _is_weight(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type in ("Cast", "DequantizeLinear", "Transpose"):
        value = input_of(node, 0)
    return value.is_initializer()


def _telling(misses: list[Miss]) -> list[Miss]:
    """What stopped the longest partial sum from growing."""
    last = max((index for index, miss in enumerate(misses) if isinstance(miss, Incomplete)), default=0)
    later = misses[last + 1 :] if misses and isinstance(misses[last], Incomplete) else misses
    return [*later[:1], *misses[last : last + 1]]
