"""Seeded inputs for a region of a graph, at lengths of the caller's choice."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Symbol
from runtime.graph.facts import Unknown
from runtime.graph.inference import Analysis
from runtime.graph.interface import PAST, Interface
from runtime.graph.walk import cone, operands
from runtime.ops.host import HostError, HostRegion

# Elements in any one tensor of a probe. A long prefill has many tensors that grow with the square of its length.
_MAX_ELEMENTS = 1 << 25
_MAX_LONG_PREFILL_ELEMENTS = 1 << 22
_LONG_PREFILL = 256  # tokens
_ENDLESS = 2**31 - 1  # a bound that means "to the end"
_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits", "Conv")
_PLACE_ROLES = ("past_length", "positions")  # which tell where in a static cache the new tokens go

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Lengths:
    """The batch, query and key lengths of an attention, in the model's symbols."""

    batch: Dim = 1
    sequence: Dim = 1
    keys: Dim = 1
    are_aligned: bool = True  # whether the queries belong to the last keys, as they do not in cross-attention


@dataclass(frozen=True)
class Scenario:
    name: str
    batch: int
    sequence: int
    past: int
    padded: bool = False
    fills: Mapping[ir.Value, Fill] = field(default_factory=dict)  # for values that normal noise does not suit


SCENARIOS = (
    Scenario("prefill", 2, 7, 0),
    Scenario("chunk", 2, 3, 6),
    Scenario("decode", 2, 1, 9),
    Scenario("padded prefill", 4, 10, 0, padded=True),
    Scenario("padded chunk", 4, 4, 7, padded=True),
    Scenario("padded decode", 4, 1, 11, padded=True),
)


@dataclass(frozen=True)
class Probe:
    """One evaluation. `present` marks the keys that are not padding, and `past` counts those before the queries."""

    scenario: Scenario
    sizes: Mapping[str, int]
    past: int
    sequence: int
    present: np.ndarray
    results: Sequence[np.ndarray]

    @property
    def real_queries(self) -> np.ndarray:
        return self.present[:, self.past : self.past + self.sequence]


class TooLarge(Exception):
    """A probe would need too much memory."""


class Prober:
    def __init__(self, analysis: Analysis, interface: Interface) -> None:
        self.analysis = analysis
        self.interface = interface
        self._activations: dict[ir.Value, bool] = {}

    def role(self, value: ir.Value) -> str:
        return self.interface.inputs[value.name or ""].role if value.is_graph_input() else "activation"

    def all_pasts(self, sequence: Dim) -> tuple[Dim, ...]:
        """The lengths of the caches that keep every token. They are equal in a run that starts with none."""
        facts = self.analysis.facts
        graph = self.analysis.model.graph
        outputs = {value.name: value for value in graph.outputs}
        found = []
        for value in graph.inputs:
            port = self.interface.inputs[value.name or ""]
            if port.output is not None:
                shapes = (facts[value].shape or (), facts[outputs[port.output]].shape or ())
                axes = zip(port.shape, *shapes, strict=False)
                found += [size for name, size, grown in axes if name == PAST and grown == size + sequence]
        return tuple(size for size in dict.fromkeys(found) if expr.as_atom(size) is not None)

    def pasts(self, lengths: Lengths, nodes: Iterable[ir.Node]) -> tuple[Dim, ...]:
        """The length of the keys' past, then those of the other caches that the `nodes` of a mask use.

        Exporters give each cache a length of its own, and compute one mask for all layers from the first.
        """
        facts = self.analysis.facts
        pasts = self.all_pasts(lengths.sequence)
        own = lengths.keys - lengths.sequence
        if own not in pasts:
            return ()
        sizes = [size for node in nodes for size in facts[node.outputs[0]].shape or ()]
        used = [expr.of_atom(symbol) for symbol in sorted(expr.symbols(*sizes))]
        return tuple(past for past in dict.fromkeys([own, *used]) if past in pasts)

    def is_activation(self, value: ir.Value) -> bool:
        """Whether a value comes out of the network, unlike masks and rotary tables, which are cheap to evaluate."""
        for node in cone([value], self._activations)[0]:
            found = node.op_type == "Softmax" or self._is_projection(node)
            found = found or any(self._activations.get(operand) for operand in operands(node))
            self._activations.update(dict.fromkeys(node.outputs, found))
        return self._activations.get(value, False)

    def _is_projection(self, node: ir.Node) -> bool:
        """Whether it multiplies by a weight matrix. An outer product with a vector, as of frequencies, is none."""
        weight = node.inputs[1] if node.op_type in _PRODUCTS else None
        if weight is None or not weight.is_initializer():
            return False
        return min(expr.fixed(self.analysis.shape(weight)), default=1) > 1

    def region(self, outputs: Sequence[ir.Value], boundary: Collection[ir.Value] = ()) -> HostRegion:
        inputs = {value: self.analysis.facts[value].dtype for value in (*self.analysis.model.graph.inputs, *boundary)}
        for value in boundary:  # onnxruntime needs ranks to expand an op that is defined as a function
            shape = self.analysis.facts[value].shape
            if shape and value.producer() is not None and not value.is_graph_output():
                value.shape = ir.Shape([None] * len(shape))
        return HostRegion(self.analysis.model, inputs, outputs, widen=True)

    def run_accepted(self, region: HostRegion, lengths: Lengths, scenario: Scenario) -> tuple[Scenario, Probe]:
        """Run a scenario, or else its single request: some graphs declare a batch and take only one row."""
        try:
            return scenario, self.run(region, lengths, scenario)
        except HostError:
            if scenario.batch == 1:
                raise
        return self.run_accepted(region, lengths, replace(scenario, batch=1))

    def run(self, region: HostRegion, lengths: Lengths, scenario: Scenario) -> Probe:
        sizes = self._sizes(lengths, scenario)
        self._require_small(region, sizes, scenario)
        batch, sequence, keys = (int(expr.evaluate(d, sizes)) for d in (lengths.batch, lengths.sequence, lengths.keys))
        if sequence > keys and lengths.are_aligned:
            raise HostError(ValueError("more queries than the cache has room for"))
        past = keys - sequence
        has_static_cache = isinstance(lengths.keys, int) and any(map(self.interface.named, _PLACE_ROLES))
        if has_static_cache and lengths.are_aligned:
            past = min(scenario.past, past)
        probe = Probe(scenario, sizes, past, sequence, _padding(batch, keys, past + sequence, scenario.padded), ())
        return replace(probe, results=region.run(self._feeds(region, probe)))

    def _require_small(self, region: HostRegion, sizes: Mapping[str, int], scenario: Scenario) -> None:
        limit = _MAX_LONG_PREFILL_ELEMENTS if scenario.sequence > _LONG_PREFILL else _MAX_ELEMENTS
        for value in (value for node in region.nodes for value in node.outputs):
            shape = self.analysis.facts[value].shape
            if shape is not None and expr.evaluate(expr.product(shape), sizes) > limit:
                raise TooLarge

    def _sizes(self, lengths: Lengths, scenario: Scenario) -> dict[str, int]:
        """A size for each symbol: from `lengths` if it is one of them, or else by the role of an input that has it."""
        sizes: dict[str, int] = _Sizes()
        wanted = (
            (lengths.batch, scenario.batch),
            (lengths.sequence, scenario.sequence),
            (lengths.keys - lengths.sequence, scenario.past),
            (lengths.keys, scenario.past + scenario.sequence),
        )
        for dim, size in wanted:
            if isinstance(atom := expr.as_atom(dim), Symbol):
                sizes.setdefault(atom.name, size)
        for symbol in () if lengths.are_aligned else expr.symbols(lengths.keys):  # such as frames before a convolution
            sizes.setdefault(symbol.name, 2 * (scenario.past + scenario.sequence))

        def size_inputs(roles: Collection[str], length: int) -> None:
            inputs = [value for value in self.analysis.model.graph.inputs if self.role(value) in roles]
            for value in inputs:
                for axis, dim in enumerate(self.analysis.facts[value].shape or ()):
                    for symbol in sorted(expr.symbols(dim)):
                        sizes.setdefault(symbol.name, length if axis else int(expr.evaluate(lengths.batch, sizes)))

        size_inputs(("state",), scenario.past)
        size_inputs(("tokens", "positions", "segments"), scenario.sequence)
        size_inputs(("mask", "past_length", "unknown"), int(expr.evaluate(lengths.keys, sizes)))
        return sizes

    def _feeds(self, region: HostRegion, probe: Probe) -> dict[ir.Value, np.ndarray]:
        """An input of which only the shape is read stays zero, which takes no memory."""
        read = {value for node in region.nodes if node.op_type not in ("Shape", "Size") for value in operands(node)}
        thresholds = self._thresholds(region)
        feeds = {}
        for value in region.inputs:
            fact = self.analysis.facts[value]
            if fact.dtype is None or fact.shape is None:
                raise Unknown
            shape = tuple(int(expr.evaluate(dim, probe.sizes)) for dim in fact.shape)
            is_narrow_float = fact.dtype.is_floating_point() and fact.dtype.bitwidth <= 16
            feeds[value] = np.zeros(shape, np.float32 if is_narrow_float else fact.dtype.numpy())
            if value in read or not region.nodes:
                feeds[value][...] = self._contents(value, shape, probe, thresholds)
        for seed, (value, fill) in enumerate(probe.scenario.fills.items()):
            if value in feeds:
                feeds[value][...] = fill(np.random.default_rng(seed), feeds[value].shape)
        return feeds

    def _contents(self, value: ir.Value, shape: tuple[int, ...], probe: Probe, thresholds: list[int]) -> Any:
        """Numbers that suit the role of `value`, and broadcast to `shape`."""
        role = self.role(value)
        if role == "mask":
            extra_keys = max(shape[1] - probe.present.shape[1], 0)
            return np.pad(probe.present, ((0, 0), (0, extra_keys)), constant_values=1)[: shape[0], : shape[1]]
        if role == "positions" and len(shape) == 1:
            return probe.past + np.arange(shape[0])
        if role == "positions":
            positions = np.maximum(probe.present.cumsum(1) - 1, 0)
            return positions[: shape[-2], probe.past : probe.past + shape[-1]]
        if role == "past_length":
            return probe.past
        name = value.name or ""
        random = np.random.default_rng([len(name), *name.encode()[-16:]])
        dtype = self.analysis.facts[value].dtype
        if dtype is not None and dtype.is_floating_point():
            return random.standard_normal(shape, np.float32)
        draws = random.choice([0, 1] if role == "segments" else [0, 1, 2, 3, 4, *thresholds], shape)
        return np.repeat(draws, 2, -1)[..., : shape[-1]] if shape else draws  # in runs, as of segments

    def _thresholds(self, region: HostRegion) -> list[int]:
        """The numbers above 4 with which a region might compare an integer input."""
        found: set[float] = set()
        for value in {value for node in region.nodes for value in operands(node) if value.is_initializer()}:
            fact = self.analysis.facts[value]
            found.update(expr.fixed(fact.shape or ()))
            if fact.constant is not None and fact.constant.size <= 8:
                numbers = fact.constant.astype(np.float64).reshape(-1)
                if fact.constant.dtype.kind != "i":  # leave out fills, and what float32 cannot count up to
                    numbers = numbers[(numbers > -1e4) & (numbers < 2**24)]
                found.update(np.abs(numbers))
        return sorted({int(number) for number in found if 4 < number < _ENDLESS})


class _Sizes(dict[str, int]):
    """Sizes by symbol. One that no input has, because an op's shape is not known, counts as 1."""

    def __missing__(self, _name: str) -> int:
        return 1


def _padding(batch: int, keys: int, used: int, padded: bool) -> np.ndarray:
    """Rows from the last: padded on the left, with holes, padded on the right, and not at all."""
    present = np.tile(np.arange(keys) < used, (batch, 1))
    if padded and used > 3:
        present[-1, : min(3, used - 2)] = False
        if batch > 2:
            present[-2, 1 : used - 1 : 3] = False
            present[-3, used - 2 :] = False
    return present
