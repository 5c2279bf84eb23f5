"""Write a mixture as a MoE node, in the form that onnxruntime's CPU kernel runs, with the router that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.axes import Place, gather_axes, input_of
from passes.builder import Builder, by_slot
from passes.experts.lists import Lists
from passes.experts.mixture import Activation, Mixture, Network, Scaling, channel
from passes.experts.router import Softmax, is_never_negative, softmax_router, sums_to_one
from passes.experts.weights import Parts, StackedTensor, as_stored
from runtime.graph import expr
from runtime.graph.defaults import constant_tensor
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.ops import moe

_FLOAT = ir.DataType.FLOAT
_UNPICKED = -1e4  # a logit whose softmax is exactly 0 beside that of any weight
_MIN_WEIGHT = 1e-30  # keeps the logarithm finite where a weight underflows
_BEFORE_FIRST = -(2**63) + 1


@dataclass(frozen=True)
class Emitted:
    node: ir.Node
    result: ir.Value  # in the place of the mixture's output
    router: str  # its form, for the log
    scores: ir.Value  # the graph's own value that decides the picks on both sides
    is_reversed: bool = False  # the node has the experts in reverse order


def experts_node(
    build: Builder,
    inputs: Sequence[ir.Value],
    networks: Sequence[Network],
    activation: Activation,
    *,
    top_k: int,
    normalizes: bool,
) -> ir.Node:
    """`inputs` are the tokens and their logits."""
    dtype = build.facts[inputs[0]].dtype
    assert dtype is not None

    def stacked(experts: Sequence[Parts], *, is_bias: bool) -> ir.Value | None:
        if not any(map(any, experts)):
            return None
        tensor = StackedTensor(experts, dtype, is_bias=is_bias)
        return as_stored(experts, tensor) or build.weight(tensor)

    slots: dict[int, ir.Value | None] = dict(enumerate(inputs))
    for layers in ([network.first_layers() for network in networks], [[network.down] for network in networks]):
        slots[len(slots)] = stacked([[linear.weight for linear in parts] for parts in layers], is_bias=False)
        slots[len(slots)] = stacked([[linear.bias for linear in parts] for parts in layers], is_bias=True)
    attributes: dict[str, Any] = {"activation_type": activation.name}
    if activation.name == "swiglu":
        attributes |= {"swiglu_fusion": 1, "activation_alpha": activation.alpha, "activation_beta": activation.beta}
    if activation.limit is not None:
        attributes["swiglu_limit"] = activation.limit
    attributes |= {"k": top_k, "normalize_routing_weights": int(normalizes)}
    return build.node(moe.OP_TYPE, by_slot(slots), domain=MICROSOFT, **attributes)


class Emitter:
    def __init__(self, build: Builder, lists: Lists, mixture: Mixture) -> None:
        self._build = build
        self._lists = lists
        self._mixture = mixture
        self._choice = mixture.choice
        self._shared = mixture.shared
        self._channel = channel(mixture.shared.hidden_size)

    def emit(self) -> Emitted:
        shared = self._shared
        tokens = self._laid_out(shared.tokens, self._channel)
        if (router := softmax_router(self._lists, self._mixture)) is not None:
            return self._with_logits(tokens, router)
        is_positive = all(is_never_negative(self._build.analysis, each.value) for each in shared.weighting.factors)
        if is_positive and self._choice.slots > 1 and shared.input_scaling == Scaling():
            return self._with_log_weights(tokens)
        return self._pick_by_pick(tokens)

    def _with_logits(self, tokens: ir.Value, router: Softmax) -> Emitted:
        """The op sends ties to the higher expert and TopK to the lower, so the experts are stored in reverse."""
        build = self._build
        logits = self._laid_out(router.logits, self._choice.expert)
        reverse = build.op("Slice", logits, *(build.constant([each]) for each in (-1, _BEFORE_FIRST, 1, -1)))
        node = self._node(tokens, reverse, self._choice.slots, normalizes=router.normalizes, step=-1)
        result = self._finish(self._times(node.outputs[0], self._shared.weighting.constant))
        return Emitted(node, result, "softmax", router.logits.value, is_reversed=True)

    def _with_log_weights(self, tokens: ir.Value) -> Emitted:
        """The graph's own picks. The op's softmax turns the logarithms back into each weight's share of their sum."""
        build = self._build
        weighting = self._shared.weighting
        weights = self._per_pick(weighting.factors)
        positive = build.op("Max", weights, build.constant(_MIN_WEIGHT, _FLOAT))
        if self._shared.dtype != _FLOAT:  # the logarithms of the weights that matter are then near 0, and round least
            positive = build.op("Div", positive, self._reduce("ReduceMax", positive, keepdims=1))
        logits = self._scattered(self._picks(), build.cast(build.op("Log", positive), self._shared.dtype))
        node = self._node(tokens, logits, self._choice.slots, normalizes=True)
        result = node.outputs[0]
        if not sums_to_one(self._lists, weighting.factors):
            result = build.op("Mul", build.cast(result, _FLOAT), self._reduce("ReduceSum", weights, keepdims=1))
        return Emitted(node, self._finish(self._times(result, weighting.constant)), "log-weights", self._choice.scores)

    def _pick_by_pick(self, tokens: ir.Value) -> Emitted:
        """Each pick is a row with one expert. All scaling stays outside, so a weight may have any sign."""
        build = self._build
        choice = self._choice
        shared = self._shared
        slot_axis = (choice.slots,) if choice.slots > 1 else ()
        by_pick = (choice.tokens, *slot_axis, shared.hidden_size)

        def scaled(rows: ir.Value, scaling: Scaling) -> ir.Value:
            if scaling.factors:
                factor = build.reshape(self._per_pick(scaling.factors), (*by_pick[:-1], 1))
                rows = build.op("Mul", build.cast(rows, _FLOAT), factor)
            return self._times(rows, scaling.constant)

        rows = tokens if choice.slots == 1 else build.reshape(tokens, (choice.tokens, 1, shared.hidden_size))
        rows = build.cast(scaled(build.expand(rows, by_pick), shared.input_scaling), shared.dtype)
        picks = build.reshape(self._picks(), (choice.pairs, 1))
        logits = self._scattered(picks, build.expand(build.constant(0, shared.dtype), (choice.pairs, 1)))
        node = self._node(build.reshape(rows, (choice.pairs, shared.hidden_size)), logits, 1, normalizes=True)
        result = scaled(build.reshape(node.outputs[0], by_pick), shared.weighting)
        if choice.slots > 1:
            result = self._reduce("ReduceSum", build.cast(result, _FLOAT), keepdims=0)
        return Emitted(node, self._finish(result), "a row for each pick", choice.scores)

    def _node(self, tokens: ir.Value, logits: ir.Value, top_k: int, *, normalizes: bool, step: int = 1) -> ir.Node:
        networks = self._mixture.networks[::step]
        activation = self._shared.activation
        return experts_node(self._build, (tokens, logits), networks, activation, top_k=top_k, normalizes=normalizes)

    def _laid_out(self, place: Place, *columns: Dim) -> ir.Value:
        """With a row for each token, and an axis for each of `columns`."""
        value = gather_axes(self._build, place, [[self._choice.token], *([each] for each in columns)])
        assert value is not None
        return value

    def _picks(self) -> ir.Value:
        return self._build.reshape(self._choice.picks, (self._choice.tokens, self._choice.slots))

    def _per_pick(self, factors: Sequence[Place]) -> ir.Value:
        """Their product in float32, as `[tokens, slots]`."""
        build = self._build
        choice = self._choice
        shape = (choice.tokens, choice.slots)
        product = None if factors else build.constant(1, _FLOAT)
        for factor in factors:
            if not expr.mentions(factor.at, choice.expert):
                value = self._laid_out(factor, choice.slot)
            elif not expr.mentions(factor.at, choice.slot):
                table = build.expand(self._laid_out(factor, choice.expert), (choice.tokens, choice.experts))
                value = build.op("GatherElements", table, self._picks(), axis=1)
            else:
                table = build.expand(self._laid_out(factor, choice.slot, choice.expert), (*shape, choice.experts))
                picked = build.op("GatherElements", table, build.reshape(self._picks(), (*shape, 1)), axis=2)
                value = build.reshape(picked, shape)
            value = build.cast(value, _FLOAT)
            product = value if product is None else build.op("Mul", product, value)
        assert product is not None
        return build.expand(product, shape)

    def _scattered(self, picks: ir.Value, logits: ir.Value) -> ir.Value:
        build = self._build
        shape = (build.analysis.shape(picks)[0], self._choice.experts)
        unpicked = build.expand(build.constant(_UNPICKED, self._shared.dtype), shape)
        return build.op("ScatterElements", unpicked, picks, logits, axis=1)

    def _reduce(self, op_type: str, value: ir.Value, *, keepdims: int) -> ir.Value:
        """Over the slots."""
        build = self._build
        if build.opset >= (13 if op_type == "ReduceSum" else 18):
            return build.op(op_type, value, build.constant([1]), keepdims=keepdims)
        return build.op(op_type, value, axes=[1], keepdims=keepdims)

    def _times(self, value: ir.Value, number: float) -> ir.Value:
        build = self._build
        return value if number == 1 else build.op("Mul", build.cast(value, _FLOAT), build.constant(number, _FLOAT))

    def _finish(self, result: ir.Value) -> ir.Value:
        """With the addends, and shaped and typed as the old output."""
        build = self._build
        fact = self._lists.analysis.facts[self._mixture.output.value]
        assert fact.dtype is not None and fact.shape is not None
        result = build.cast(result, fact.dtype)
        for addend in self._mixture.addends:
            result = build.op("Add", result, build.cast(self._laid_out(addend, self._channel), fact.dtype))
        return build.reshape(result, fact.shape)


def reverse_in_weights(build: Builder, reverse: ir.Node) -> None:
    """Move the Slice that reverses the logits into the router's weights, if nothing else reads those logits."""
    flips: list[tuple[ir.Node, int, int]] = []  # a node, its input that is a weight, and that weight's axis of experts
    value = input_of(reverse, 0)
    experts = build.analysis.shape(value)[-1]
    while (node := value.producer()) is not None and len(value.uses()) == 1 and not value.is_graph_output():
        constants = [slot for slot, each in enumerate(node.inputs) if each and constant_tensor(each) is not None]
        if node.domain or (build.facts[value].shape or (0,))[-1] != experts:
            return
        if node.op_type in ("Gemm", "MatMul"):
            if constants != list(range(1, len(node.inputs))) or len(build.analysis.shape(input_of(node, 1))) != 2:
                return
            flips += [(node, slot, -1) for slot in constants[1:]]
            flips.append((node, 1, 0 if node.attributes.get_int("transB", 0) else 1))
            _flip(build, flips)
            build.replace(reverse.outputs[0], input_of(reverse, 0))
            return
        if node.op_type == "Add" and len(constants) == 1:
            flips.append((node, constants[0], -1))
            value = input_of(node, 1 - constants[0])
        elif node.op_type in ("Cast", "Flatten", "Reshape"):
            value = input_of(node, 0)
        else:
            return


def _flip(build: Builder, flips: Sequence[tuple[ir.Node, int, int]]) -> None:
    for node, slot, axis in flips:
        tensor = input_of(node, slot).const_value
        if tensor is not None and len(tensor.shape):
            node.replace_input_with(slot, build.constant(np.flip(tensor.numpy(), axis), tensor.dtype))
