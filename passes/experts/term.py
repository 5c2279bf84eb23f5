"""One term of a sum of experts, restated in the variables of the `Choice` and with its weights located."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from passes.axes import Place, extent, holds, storage_order
from passes.experts.choice import Inexpressible
from passes.experts.elements import Elements, Hit, unreadable
from passes.experts.gates import Guard, length_of_hits, runs_over_slots, without_gates, zero_guards
from passes.experts.layers import Layer, Signal, read_hidden, read_layer
from passes.experts.mixture import SHARP, Activation, Linear, Matrix, Network, Scaling, Shared, Strided, channel
from passes.experts.products import Product, multiplied_out
from runtime.graph import expr
from runtime.graph.defaults import constant_tensor
from runtime.graph.dims import is_resolved
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_NO_ACTIVATION = "the op has no such activation: it takes `g * sigmoid(alpha * g) * (u + beta)` and ReLU"


@dataclass(frozen=True)
class Term:
    """The sum over those picks of a token that name `expert`, or over all of them if that is None."""

    expert: int | Hit | None
    shared: Shared
    network: Network
    form: str
    slot: int | None = None  # the only one that it covers, where the graph has nodes for each slot
    hit_experts: int | None = None  # the length of the list of which `expert` is a `Hit`


class _Part(NamedTuple):
    """A `Signal` whose layer is located."""

    linear: Linear
    low: float
    high: float
    shift: float


def read_term(elements: Elements, place: Place, output: Dim, summed: list[Dim], guards: list[Guard]) -> Term:
    """The sum of `place` over `summed`, where the guards hold. `output` numbers the channels."""
    down = read_layer(elements, multiplied_out(elements, place, output, sums=True), output)
    signals, inside = read_hidden(elements, down)
    if not signals:
        raise unreadable(place)
    inside.include(down.inside)
    if down.bias is not None and inside != Product():
        raise Inexpressible("an expert's last matmul is scaled, and its bias is not")
    inside.include(down.outside)
    weighting, gates = without_gates(elements, inside.factors)
    weighting.scale *= inside.scale
    weighting.summed += [*summed, *inside.summed]
    guards = guards + gates
    if not guards and not any(layer.bias for layer in (down, *(signal.layer for signal in signals))):
        guards = zero_guards(elements, signals[0].layer.inside.factors)  # without biases, an expert of 0 is 0
    return _Restater(elements, guards, weighting.summed).term(down, signals, weighting, output)


class _Restater:
    def __init__(self, elements: Elements, guards: list[Guard], summed: list[Dim]) -> None:
        self._elements = elements
        self._analysis = elements.analysis
        self._choice = elements.choice
        self._expert: int | Hit | None = elements.case
        self._form = "grouped" if elements.lists.sorts else "gathered"
        self._renamed: dict[object, Dim] = {}
        summed = list(summed)
        slots = {guard.slot for guard in guards if guard.slot is not None}
        if guards:
            self._take_expert({guard.expert for guard in guards}, summed)
        elif summed or self._choice.slots == 1:
            slots = {summed[0] if summed else 0}
        else:
            slots = set(elements.picked.values())
        self._slots = slots
        slot = next(iter(slots), None)
        self._slot = slot if isinstance(slot, int) and self._choice.slots > 1 else None
        is_once = not summed if slot is None or isinstance(slot, int) else runs_over_slots(elements, summed, slot)
        if len(slots) > 1 or not (guards or slots) or not is_once:
            raise Inexpressible("the sum does not run over a token's picks")
        for slot in slots:
            self._renamed[expr.as_atom(slot)] = self._choice.slot
            pick = expr.index(f"pick {slot}", self._choice.experts)
            self._renamed[expr.as_atom(pick)] = self._choice.expert

    def _take_expert(self, experts: set[Dim], summed: list[Dim]) -> None:
        """The one expert that the guards name. A variable that runs over all experts leaves `summed`."""
        expert = experts.pop()
        self._form = "masked"
        if experts or self._elements.case is not None:
            raise Inexpressible("a term is tied to several experts")
        if isinstance(expert, int):
            self._expert = expert
            return
        if expert in self._elements.hits:
            self._expert = self._elements.hits[expert]
        elif expert in summed and extent(expert) == self._choice.experts:
            summed.remove(expert)
        else:
            raise Inexpressible("the sum does not run over all experts")
        self._renamed[expr.as_atom(expert)] = self._choice.expert

    def term(self, down: Layer, signals: list[Signal], weighting: Product, output: Dim) -> Term:
        elements = self._elements
        dtype = self._analysis.facts[down.weight.value].dtype
        layers = [signal.layer for signal in signals]
        if dtype not in _TYPES or any(self._analysis.facts[layer.weight.value].dtype != dtype for layer in layers):
            raise Inexpressible("the matmuls are not all in one type of 16 or 32 bits")
        assert dtype is not None
        inputs = {self._input(layer, dtype) for layer in layers}
        if len(inputs) != 1:
            raise Inexpressible("an expert's gate and its up projection read different inputs")
        ((tokens, input_scaling),) = inputs
        hidden_size, width = expr.fixed([extent(output), extent(down.depth)])
        if any(extent(layer.depth) != hidden_size for layer in layers):
            raise Inexpressible("an expert's output is not as wide as its input")
        parts = [_Part(self._linear(each.layer, down.depth), each.low, each.high, each.shift) for each in signals]
        activation, gate, up = _activation(parts, [signal.alpha for signal in signals])
        network = Network(gate, up, self._linear(down, output))
        shared = Shared(tokens, dtype, hidden_size, width, activation, self._scaling(weighting), input_scaling)
        if narrower := [each for each in elements.types if not holds(each, dtype)]:
            raise Inexpressible(f"a value is rounded to {min(narrower).name.lower()}, which the op would not do")
        if not elements.case_slots <= self._slots:
            raise Inexpressible("a term reads the picks of several slots")
        hit_experts = length_of_hits(elements, self._expert) if isinstance(self._expert, Hit) else None
        return Term(self._expert, shared, network, self._form, self._slot, hit_experts)

    def _restated(self, place: Place) -> Place:
        return Place(place.value, tuple(expr.substitute(position, self._renamed) for position in place.at))

    def _input(self, layer: Layer, dtype: ir.DataType) -> tuple[Place, Scaling]:
        """The tokens that a first layer reads, and what they are multiplied by."""
        if len(layer.inputs) != 1 or layer.inside.summed or layer.outside != Product():
            raise Inexpressible("an expert's first layer is not one matmul and a bias")
        axes = [self._choice.token, channel(extent(layer.depth))]
        for each in reversed(self._elements.chain(layer.inputs[0])):
            place = each.where(layer.depth, axes[1])
            is_typed = self._analysis.facts[place.value].dtype == dtype
            if is_typed and self._order(place, axes) == [axis for axis in axes if axis != 0]:
                scaling = Product(scale=layer.inside.scale)
                for factor in layer.inside.factors:
                    scaling.include(multiplied_out(self._elements, factor))
                return place, self._scaling(scaling)
        raise Inexpressible("an expert does not read its own token's row, or each reads another tensor")

    def _order(self, place: Place, axes: list[Dim]) -> list[Dim] | None:
        is_known = is_resolved(self._analysis.facts[place.value].shape)
        return storage_order(self._analysis, place, axes) if is_known else None

    def _scaling(self, product: Product) -> Scaling:
        if not math.isfinite(product.scale):
            raise Inexpressible("the experts are scaled by a number that is not finite")
        return Scaling(product.scale, tuple(map(self._factor, product.factors)))

    def _factor(self, factor: Place) -> Place:
        """The earliest tensor that has the factor for each token, slot or expert, and nothing else."""
        choice = self._choice
        for each in reversed(self._elements.chain(factor)):
            place = self._restated(each)
            shape = self._analysis.facts[place.value].shape or ()
            options = [place]
            for number, variable in ((self._expert, choice.expert), (self._slot, choice.slot)):
                axes = [axis for axis, size in enumerate(shape) if (size, place.at[axis]) == (extent(variable), number)]
                options += [Place(place.value, with_axis(place.at, axis, variable)) for axis in axes]
            for option in options:
                if self._order(option, [choice.token, choice.slot, choice.expert]) is not None:
                    return option
        raise Inexpressible(f"the weight of a pick depends on more than its token: {unreadable(factor).reason}")

    def _linear(self, layer: Layer, row: Dim) -> Linear:
        bias = None if layer.bias is None else self._matrix(layer.bias, row, 0)
        return Linear(self._matrix(layer.weight, row, layer.depth), bias)

    def _matrix(self, place: Place, row: Dim, column: Dim) -> Matrix:
        chain = self._elements.chain(place)
        name = chain[-1].value.name
        if constant_tensor(chain[-1].value) is None:
            raise Inexpressible(f"the weights {name!r} can be fed, and the op needs them in another order")
        strided = [self._strided(self._restated(each), row, column) for each in chain]
        stored = strided[-1]
        if stored is None:
            raise Inexpressible(f"the experts do not lie at even steps in the weights {name!r}")
        pairs = zip(chain, strided, strict=True)
        read = next(found for each, found in pairs if found and each.value not in self._elements.lists.routed)
        rows, columns = expr.fixed([extent(row), extent(column)])
        return Matrix(rows, columns, stored, read)

    def _strided(self, place: Place, row: Dim, column: Dim) -> Strided | None:
        shape = self._analysis.shape(place.value)
        for position, size in zip(place.at, shape, strict=True):
            if not isinstance(size, int) or not expr.nonnegative(position) or not expr.nonnegative(size - 1 - position):
                return None
        rest = expr.ravel(place.at, shape)
        strides = []
        for variable in (self._choice.expert, row, column):
            stride, rest = (0, rest) if variable == 0 else expr.divide(rest, variable)
            strides.append(stride)
        if not all(isinstance(number, int) for number in (rest, *strides)):
            return None
        return Strided(place.value, *expr.fixed([rest, *strides]))


def _activation(parts: list[_Part], alphas: list[float | None]) -> tuple[Activation, Linear, Linear | None]:
    """The op's activation that is the product of `parts`, with its gate and its up projection."""
    plain = [part for part, alpha in zip(parts, alphas, strict=True) if alpha is None]
    sigmoids = [(part, alpha) for part, alpha in zip(parts, alphas, strict=True) if alpha is not None]
    rectified = [part for part in plain if part[1:] == (0, math.inf, 0)]
    if len(sigmoids) == 1 and sigmoids[0][0] in plain:
        gate, alpha = sigmoids[0]
        plain.remove(gate)
    elif not sigmoids and rectified:
        plain.remove(rectified[0])
        gate = rectified[0]._replace(low=-math.inf)
        alpha = SHARP
        plain = [gate if part == rectified[0] else part for part in plain]  # `relu(g) * relu(g)` is `relu(g) * g`
    else:
        raise Inexpressible(_NO_ACTIVATION)
    if len(plain) > 1 or gate.low != -math.inf or gate.shift or not math.isfinite(alpha):
        raise Inexpressible(_NO_ACTIVATION)
    if not plain:
        if alpha not in (1, SHARP) or gate.high != math.inf:
            raise Inexpressible(_NO_ACTIVATION)
        return Activation("silu" if alpha == 1 else "relu"), gate.linear, None
    (up,) = plain
    if (up.low, up.high) != (-gate.high, gate.high):
        raise Inexpressible("the op has one limit: it clamps the gate from above, and the up projection on both sides")
    limit = None if gate.high == math.inf else gate.high
    return Activation("swiglu", alpha, up.shift, limit), gate.linear, up.linear
