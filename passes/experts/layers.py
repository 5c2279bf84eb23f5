"""Reading an expert's two layers and the activation between them, as places in the graph."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from passes.axes import Place, input_of
from passes.experts.choice import Inexpressible, Unreadable
from passes.experts.elements import Elements, unreadable
from passes.experts.products import SUMS, Product, has_bias, multiplied_out, summed_once, varies
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.ops.independence.dependence import describe

_SWISH_ALPHAS = {"Swish": 1.0, f"{MICROSOFT}.QuickGelu": 1.702}  # by default


class NoActivation(Unreadable):
    def __init__(self, place: Place) -> None:
        super().__init__(f"the op has no activation with {describe(place.node)}")


@dataclass(frozen=True)
class Layer:
    """`outside * (inside * sum(weight * prod(inputs)) + bias)`, where the sum runs over `depth`."""

    weight: Place
    bias: Place | None
    depth: Dim
    inputs: list[Place]  # the factors that vary along `depth`
    inside: Product
    outside: Product


@dataclass(frozen=True)
class Signal:
    """`clip(layer, low, high) + shift`. With `alpha`, the sigmoid of that many times as much."""

    layer: Layer
    low: float = -math.inf
    high: float = math.inf
    shift: float = 0.0
    alpha: float | None = None


def read_layer(elements: Elements, product: Product, channel: Dim) -> Layer:
    """`product` is multiplied out along `channel`, which numbers the layer's outputs."""
    carrier, rest = _carrier(elements, product, channel)
    bias = None
    outside = Product()
    if carrier.op == "Add" or has_bias(elements, carrier):
        outside = rest
        bias, inner = _without_bias(elements, carrier, channel)
        product = inner
        carrier, rest = _carrier(elements, inner, channel)
    if carrier.op:
        raise _foreign(carrier)
    weight = next(factor for factor in product.factors if varies(elements, factor, channel))
    offset = expr.ravel(carrier.at, elements.analysis.shape(carrier.value))
    strides = {variable: expr.divide(offset, variable)[0] for variable in rest.summed}
    along = {variable: abs(stride) for variable, stride in strides.items() if isinstance(stride, int) and stride}
    if not along:
        raise unreadable(carrier)
    depth = min(along, key=lambda variable: along[variable])  # another would number the experts
    inputs = [factor for factor in rest.factors if varies(elements, factor, depth)]
    others = [factor for factor in rest.factors if factor not in inputs]
    inside = Product(others, [variable for variable in rest.summed if variable != depth], rest.scale)
    return Layer(weight, bias, depth, inputs, inside, outside)


def _foreign(place: Place) -> Unreadable | Inexpressible:
    is_dequantized = place.op.endswith("DequantizeLinear") and input_of(place.node, 0).is_initializer()
    if is_dequantized and len(place.at) > 1:
        return Inexpressible(f"the weights are quantized, in {describe(place.node)}")
    return unreadable(place)


def _carrier(elements: Elements, product: Product, channel: Dim) -> tuple[Place, Product]:
    """The source of the one factor that varies along `channel`, and the product without it."""
    carriers = [factor for factor in product.factors if varies(elements, factor, channel)]
    if len(carriers) != 1:
        raise Unreadable("an expert's result is not that of one matmul")
    others = [factor for factor in product.factors if factor is not carriers[0]]
    return elements.source(carriers[0]), replace(product, factors=others)


def _without_bias(elements: Elements, place: Place, channel: Dim) -> tuple[Place, Product]:
    if place.op == "Gemm":
        product = summed_once(elements, place)
        if product is None or elements.analysis.op(place.node).attr("beta", 1.0) != 1:
            raise unreadable(place)
        return elements.operand(place, 2), product
    for slot in (1, 0):
        bias = elements.operand(place, slot)
        if elements.source(bias).value.is_initializer():
            return bias, multiplied_out(elements, elements.operand(place, 1 - slot), channel, sums=True)
    raise unreadable(place)


def read_hidden(elements: Elements, layer: Layer) -> tuple[list[Signal], Product]:
    """The input of an expert's last layer: the signals whose product it is, and the factors that all channels share."""
    product = Product()
    for factor in layer.inputs:
        product.include(multiplied_out(elements, factor, layer.depth))
    varying = [factor for factor in product.factors if varies(elements, factor, layer.depth)]
    signals = [signal for factor in varying for signal in _signals(elements, elements.source(factor), layer.depth)]
    return signals, replace(product, factors=[factor for factor in product.factors if factor not in varying])


def _signals(elements: Elements, place: Place, channel: Dim) -> list[Signal]:
    if place.op in _SWISH_ALPHAS:
        gate = _clipped(elements, elements.operand(place, 0), channel)
        return [gate, replace(gate, alpha=elements.analysis.op(place.node).attr("alpha", _SWISH_ALPHAS[place.op]))]
    if place.op == "Sigmoid":
        argument = multiplied_out(elements, elements.operand(place, 0), channel)
        if len(argument.factors) != 1:
            raise NoActivation(place)
        return [replace(_clipped(elements, argument.factors[0], channel), alpha=argument.scale)]
    if place.op == "Add" and (found := _with_number(elements, place)) is not None:
        return [replace(_clipped(elements, found[0], channel), shift=found[1])]
    return [_clipped(elements, place, channel)]


def _with_number(elements: Elements, place: Place) -> tuple[Place, float] | None:
    """The two operands of an op, if one is a number."""
    for slot in (1, 0) if len(place.node.inputs) == 2 else ():
        if (number := elements.number(elements.operand(place, slot))) is not None:
            return elements.operand(place, 1 - slot), number
    return None


def _clipped(elements: Elements, place: Place, channel: Dim) -> Signal:
    place = elements.source(place)
    low: float | None = -math.inf
    high: float | None = math.inf
    if place.op == "Relu":
        inner = elements.operand(place, 0)
        low = 0.0
    elif place.op == "Clip":
        inner = elements.operand(place, 0)
        op = elements.analysis.op(place.node)
        low = elements.number(elements.operand(place, 1)) if op.has(1) else low
        high = elements.number(elements.operand(place, 2)) if op.has(2) else high
    elif place.op in ("Max", "Min") and (found := _with_number(elements, place)) is not None:
        inner = found[0]
        low = found[1] if place.op == "Max" else low
        high = found[1] if place.op == "Min" else high
    else:
        return Signal(_first_layer(elements, place, channel))
    signal = _clipped(elements, inner, channel)
    if low is None or high is None or not max(low, signal.low) <= min(high, signal.high):
        raise NoActivation(place)
    return replace(signal, low=max(low, signal.low), high=min(high, signal.high))


def _first_layer(elements: Elements, place: Place, channel: Dim) -> Layer:
    if place.op and place.op not in (*SUMS, "Add"):
        raise NoActivation(place)
    layer = read_layer(elements, multiplied_out(elements, place, channel, sums=True), channel)
    inputs = Product()
    for factor in layer.inputs:
        inputs.include(_scaled_by_router(elements, factor, layer.depth))
    varying = [factor for factor in inputs.factors if varies(elements, factor, layer.depth)]
    inside = replace(inputs, factors=[factor for factor in inputs.factors if factor not in varying])
    inside.include(layer.inside)
    return replace(layer, inputs=varying, inside=inside)


def _scaled_by_router(elements: Elements, place: Place, channel: Dim) -> Product:
    """Only a product that depends on the picks is taken apart: the token itself may be one, as at the end of a norm."""
    source = elements.source(place)
    if source.op != "Mul" or source.value not in elements.lists.routed or not expr.mentions(source.at, channel):
        return Product([place])
    product = Product()
    for slot in (0, 1):
        product.include(_scaled_by_router(elements, elements.operand(source, slot), channel))
    return product
