"""Fuse every mixture of experts of a graph: recognise, prove, emit, check, and only then replace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import onnx_ir as ir

from passes.axes import input_of
from passes.builder import Builder, tidy
from passes.check import Checker
from passes.experts import from_operator
from passes.experts.check import ExpertChecker, Trial
from passes.experts.choice import STAYS, Choice, Inexpressible, choice_at
from passes.experts.emit import Emitted, Emitter, reverse_in_weights
from passes.experts.lists import Lists
from passes.experts.mixture import Mixture
from passes.experts.search import Search
from passes.log import Miss, Record
from passes.outcomes import Outcomes, Rewrite
from passes.padding.shapes import is_same
from passes.probing import Prober
from runtime.graph.facts import Unknown, op_name
from runtime.graph.walk import ancestors, operands
from runtime.ops import moe

_PASS = "experts"
_PROVED = (
    "each token's output is the sum, over its own picks and each once, of a weight times that expert's result",
    "every expert is the op's two layers and activation, and reads its own token alone",
)
_PROVED_OF_ROUTER = {
    "softmax": "the picks are the largest logits, with ties to the lower expert, and the weights are their softmax",
    "log-weights": "no weight is negative, and the graph's own picks are used",
    "a row for each pick": "the graph's own picks and weights are used",
}


class ExpertFusion:
    def __init__(self, build: Builder, prober: Prober, checker: Checker) -> None:
        self._build = build
        self._analysis = build.analysis
        self._prober = prober
        self._checker = ExpertChecker(prober, checker)
        self._outcomes = Outcomes(build, _PASS, moe.OP_TYPE, STAYS)
        self._order = {node: number for number, node in enumerate(build.graph)}
        self._loops = [node for node in self._order if op_name(node) == "Loop"]
        self._searched: set[ir.Node] = set()
        self._reversals: list[ir.Node] = []  # the Slice before each node whose experts are reversed

    def run(self, progress: Callable[[list[Any]], Iterable[Any]]) -> Iterator[Record]:
        anchors = [node for node in self._order if node.op_type in ("ArgMax", "TopK", moe.OP_TYPE)]
        for anchor in progress(anchors) if anchors else ():
            try:
                if from_operator.needs_interleaving(anchor):
                    yield self._interleave(anchor)
                elif (choice := choice_at(self._analysis, anchor)) is not None:
                    yield from self._fuse(choice)
            except Miss as miss:
                yield self._outcomes.missed(anchor, miss)
            except Unknown:
                yield self._outcomes.missed(anchor, Miss("a shape is not known", STAYS))
        yield from self._without_choice()
        if self._reversals:
            tidy(self._build.graph)  # only then is it known who else reads the logits
        for reverse in self._reversals:
            reverse_in_weights(self._build, reverse)

    def _without_choice(self) -> Iterator[Record]:
        """A miss for each set of indices that looks up matrices for a MatMul, and comes from no choice."""
        lookups = {}
        for node in self._order:
            if op_name(node) in ("Gather", "GatherND") and node not in self._searched:
                op = self._analysis.op(node)
                is_stack = input_of(node, 0).is_initializer() and len(op.fact(0).shape or ()) == 3
                is_multiplied = any(user.op_type == "MatMul" for user in node.outputs[0].consumers())
                if is_stack and is_multiplied and op.fact(1).contents is None:
                    lookups[node] = input_of(node, 1)
        for indices, count in Counter(lookups.values()).items():
            if count > 1:  # an expert has two layers
                first = next(node for node in lookups if lookups[node] is indices)
                yield self._outcomes.missed(first, Inexpressible("the experts are not picked by a TopK or an ArgMax"))

    def _fuse(self, choice: Choice) -> Iterator[Record]:
        lists = Lists(self._analysis, choice)
        search = Search(self._build, lists, self._order, self._loops)
        try:
            mixture = search.mixture()
        finally:
            self._searched.update(search.visited)
        if mixture is None:
            return
        if not self._build.can_compute(*choice.token_shape):
            raise Inexpressible("the number of tokens does not follow from the shapes of the inputs")
        emitted = Emitter(self._build, lists, mixture).emit()
        old = mixture.output.value
        trial = self._trial(mixture, emitted)
        verdict = self._checker.compare(trial)
        sources = dict.fromkeys(trial.others, "input") | {trial.tokens: "tokens", trial.scores: "scores"}
        proved = (*_PROVED, _PROVED_OF_ROUTER[emitted.router])
        rewrite = Rewrite(emitted.node, {old: emitted.result}, sources, [old], [emitted.result], proved)
        facts = self._facts(emitted.node) | {"form": mixture.form, "router": emitted.router, "top_k": choice.slots}
        reason = f"{choice.slots} of {choice.experts} experts ({mixture.form})"
        if not verdict.failure:
            for output, copy in search.unrolled.items():
                self._build.replace(output, copy)
        yield self._outcomes.conclude(choice.node, rewrite, verdict, reason, facts)
        if not verdict.failure:
            self._infer_after(emitted.result, old)
            reverse = input_of(emitted.node, moe.SCORES).producer()
            self._reversals += [reverse] if emitted.is_reversed and reverse else []

    def _trial(self, mixture: Mixture, emitted: Emitted) -> Trial:
        choice = mixture.choice
        shared = mixture.shared
        factors = [place.value for place in (*shared.weighting.factors, *shared.input_scaling.factors)]
        takes_largest = self._analysis.op(choice.node).attr("largest", 1)
        return Trial(
            old=mixture.output.value,
            new=emitted.result,
            node=emitted.node,
            networks=mixture.networks,
            is_reversed=emitted.is_reversed,
            tokens=shared.tokens.value,
            scores=emitted.scores,
            others=[*(place.value for place in mixture.addends), *self._activations_before(factors, emitted.scores)],
            favoured=(lambda scores: scores + 4) if takes_largest else (lambda scores: scores / 16),
            slots=choice.slots,
            hit_experts=mixture.hit_experts,
        )

    def _activations_before(self, factors: list[ir.Value], scores: ir.Value) -> list[ir.Value]:
        """The activations that the weights of the picks are computed from, and that are there before the scores."""
        maker = scores.producer()
        limit = self._order.get(maker, -1) if maker else -1

        def is_early(value: ir.Value) -> bool:
            node = value.producer()
            dtype = self._analysis.facts[value].dtype
            is_float = dtype is not None and dtype.is_floating_point()
            return node is not None and is_float and self._order.get(node, -1) <= limit

        def earlier(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            return [] if node is None or is_early(value) or node.op_type == "Shape" else operands(node)

        found = [value for factor in factors for value in ancestors(factor, earlier) if is_early(value)]
        return [value for value in found if value is not scores and self._prober.is_activation(value)]

    def _infer_after(self, new: ir.Value, old: ir.Value) -> None:
        """A list of tokens may have obscured the shapes of `old` and of what follows, such as the next layer's."""
        facts = self._analysis.facts
        if facts[new].shape == facts[old].shape:
            return
        changed = {new}
        for node in self._order:
            if not changed.isdisjoint(operands(node)):
                before = {value: facts.get(value) for value in node.outputs}
                self._analysis.add(node)
                changed.update(value for value, fact in before.items() if not is_same(facts[value], fact))

    def _interleave(self, anchor: ir.Node) -> Record:
        op = self._analysis.op(anchor)
        operator = from_operator.read_operator(op)
        tokens, scores = operands(anchor)[:2]
        node = from_operator.interleaved(self._build, anchor, operator)
        old = anchor.outputs[0]
        trial = Trial(
            old=old,
            new=node.outputs[0],
            node=node,
            networks=operator.networks,
            is_reversed=False,
            tokens=tokens,
            scores=scores,
            slots=operator.geometry.top_k,
            reference=partial(from_operator.evaluate, op),
        )
        sources = {tokens: "tokens", scores: "scores"}
        rewrite = Rewrite(node, {old: trial.new}, sources, [old], [trial.new], from_operator.PROVED)
        facts = self._facts(node) | {"form": "operator", "router": "softmax"}
        reason = "a MoE node whose gate rows and up rows were not interleaved"
        return self._outcomes.conclude(anchor, rewrite, self._checker.compare(trial), reason, facts)

    def _facts(self, node: ir.Node) -> Record:
        geometry = moe.geometry_of(self._analysis.op(node))
        return {
            "dtype": geometry.dtype.numpy().name,
            "experts": geometry.experts,
            "top_k": geometry.top_k,
            "hidden_size": geometry.hidden_size,
            "width": geometry.width,
            "activation": geometry.activation,
            "limit": geometry.limit,
            "biases": any(
                self._analysis.op(node).has(slots.bias) for slots in moe.layer_slots(self._analysis.op(node))
            ),
        }
