"""Seeded inputs for a region of a graph, at lengths of the caller's choice."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Symbol
from runtime.graph.facts import Unknown
from runtime.graph.inference import Analysis
from runtime.graph.interface import Interface
from runtime.graph.walk import cone, operands
from runtime.ops.host import HostError, HostRegion

# Elements in any one tensor of a probe. A long prefill has many tensors that grow with the square of its length.
_MAX_ELEMENTS = 1 << 25
_MAX_LONG_PREFILL_ELEMENTS = 1 << 22
_LONG_PREFILL = 256  # tokens
_FAR = 70_001
_ENDLESS = 2**31 - 1
_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits", "Conv")

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Lengths:
    """The batch, query and key lengths of an attention, in the model's symbols."""

    batch: Dim = 1
    sequence: Dim = 1
    keys: Dim = 1


@dataclass(frozen=True)
class Scenario:
    name: str
    batch: int
    sequence: int
    past: int
    padded: bool = False
    unusual: bool = False  # a mask longer than the keys, and positions that run ahead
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
        self.analysis, self.interface = analysis, interface
        self._activations: dict[ir.Value, bool] = {}

    def role(self, value: ir.Value) -> str:
        return self.interface.inputs[value.name or ""].role if value.is_graph_input() else "activation"

    def is_activation(self, value: ir.Value) -> bool:
        """Whether a value comes out of the network, unlike masks and rotary tables, which are cheap to evaluate."""
        for node in cone([value], self._activations)[0]:
            weighted = node.op_type in _PRODUCTS and (right := node.inputs[1]) is not None and right.is_initializer()
            weighted = weighted and min(self.analysis.facts[operands(node)[1]].shape or (1,)) > 1  # type: ignore[operator, type-var]
            found = weighted or node.op_type == "Softmax" or any(self._activations.get(v) for v in operands(node))
            self._activations.update(dict.fromkeys(node.outputs, found))
        return self._activations.get(value, False)

    def region(self, outputs: Sequence[ir.Value], boundary: Collection[ir.Value] = ()) -> HostRegion:
        inputs = {value: self.analysis.facts[value].dtype for value in (*self.analysis.model.graph.inputs, *boundary)}
        for value in boundary:  # onnxruntime needs ranks to expand an op that is defined as a function
            shape = self.analysis.facts[value].shape
            if shape and value.producer() is not None and not value.is_graph_output():
                value.shape = ir.Shape([None] * len(shape))
        return HostRegion(self.analysis.model, inputs, outputs, widen=True)

    def data_inputs(self, region: HostRegion) -> list[ir.Value]:
        """The graph inputs whose contents, not only whose shapes, a region reads."""
        read = {value for node in region.nodes if node.op_type not in ("Shape", "Size") for value in operands(node)}
        return [value for value in region.inputs if value in read or not region.nodes]

    def constants(self, region: HostRegion) -> list[int]:
        """Every number in a region at which its behaviour could change with a length."""
        found: set[float] = set()
        for value in {value for node in region.nodes for value in operands(node) if value.is_initializer()}:
            fact = self.analysis.facts[value]
            found.update(dim for dim in fact.shape or () if isinstance(dim, int))
            if fact.constant is not None and fact.constant.size <= 8:
                numbers = fact.constant.astype(np.float64).reshape(-1)
                if fact.constant.dtype.kind != "i":  # leave out fills, and what float32 cannot count up to
                    numbers = numbers[(numbers > -1e4) & (numbers < 2**24)]
                found.update(np.abs(numbers))
        return sorted({int(number) for number in found if 4 < number < _ENDLESS})

    def thorough(
        self, region: HostRegion, lengths: Lengths, fills: Mapping[ir.Value, Fill] | None = None
    ) -> tuple[list[Probe], bool]:
        """Probes around every constant of a region, and whether memory allowed reaching past them all."""
        constants, probes, complete = self.constants(region), [], True
        far = Scenario("far", 1, 2, max(_FAR, min(int(np.prod(constants[-2:], dtype=float)), 1 << 21)))
        usual = [
            *SCENARIOS,
            Scenario("unusual", 4, 5, 6, padded=True, unusual=True),
            Scenario("longer", 2, 67, 66),
            far,
        ]
        for scenario in usual:
            probes += self._attempt(region, lengths, replace(scenario, fills=fills or {})) or []
        for constant in constants:
            reach = [self._attempt(region, lengths, replace(each, fills=fills or {})) for each in _around(constant)]
            probes += [probe for found in reach for probe in found or []]
            complete &= reach[0] is not None or (reach[1] is not None and lengths.keys != lengths.sequence)
        return probes, complete

    def _attempt(self, region: HostRegion, lengths: Lengths, scenario: Scenario) -> list[Probe] | None:
        """One probe; none if the graph rejects these inputs; None if they are too large to try."""
        try:
            return [self.run_accepted(region, lengths, scenario)[1]]
        except HostError:
            return []
        except TooLarge:
            return None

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
        facts = self.analysis.facts
        limit = _MAX_LONG_PREFILL_ELEMENTS if scenario.sequence > _LONG_PREFILL else _MAX_ELEMENTS
        for value in (value for node in region.nodes for value in node.outputs):
            shape = facts[value].shape
            if shape is not None and expr.evaluate(expr.product(shape), sizes) > limit:
                raise TooLarge
        batch, sequence, keys = (int(expr.evaluate(d, sizes)) for d in (lengths.batch, lengths.sequence, lengths.keys))
        static = isinstance(lengths.keys, int) and any(self.interface.named(r) for r in ("past_length", "positions"))
        if sequence > keys:
            raise HostError(ValueError("more queries than the cache has room for"))
        past = keys - sequence
        past = min(scenario.past, past) if static else past
        present = _padding(batch, keys, past + sequence, scenario.padded)
        probe = Probe(scenario, sizes, past, sequence, present, ())
        read, constants = self.data_inputs(region), self.constants(region)
        ahead = 3 * (scenario.unusual and not static)
        feeds = {value: self._feed(value, probe, ahead, constants, value in read) for value in region.inputs}
        for seed, (value, fill) in enumerate(scenario.fills.items()):
            if value in feeds:
                feeds[value] = fill(np.random.default_rng(seed), feeds[value].shape).astype(feeds[value].dtype)
        return replace(probe, results=region.run(feeds))

    def _sizes(self, lengths: Lengths, scenario: Scenario) -> dict[str, int]:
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
        for roles in (("state",), ("tokens", "positions", "segments"), ("mask", "past_length", "unknown")):
            keys = int(expr.evaluate(lengths.keys, sizes))
            size = {"state": scenario.past, "tokens": scenario.sequence}.get(roles[0], keys + 2 * scenario.unusual)
            for value in self.analysis.model.graph.inputs:
                for axis, dim in enumerate(self.analysis.facts[value].shape or () if self.role(value) in roles else ()):
                    for symbol in sorted(expr.symbols(dim)):
                        sizes.setdefault(symbol.name, size if axis else int(expr.evaluate(lengths.batch, sizes)))
        return sizes

    def _feed(self, value: ir.Value, probe: Probe, ahead: int, constants: list[int], read: bool) -> np.ndarray:
        fact, role = self.analysis.facts[value], self.role(value)
        if fact.dtype is None or fact.shape is None:
            raise Unknown
        shape = tuple(int(expr.evaluate(dim, probe.sizes)) for dim in fact.shape)
        if not read:
            return np.zeros(
                shape,
                np.float32 if fact.dtype.bitwidth == 16 and fact.dtype.is_floating_point() else fact.dtype.numpy(),
            )
        random = np.random.default_rng([len(value.name or ""), *(value.name or "").encode()[-16:]])
        contents: Any
        if role == "mask":
            contents = np.pad(
                probe.present, ((0, 0), (0, max(shape[1] - probe.present.shape[1], 0))), constant_values=1
            )
            contents = contents[: shape[0], : shape[1]]
        elif role == "positions":
            contents = np.maximum(probe.present.cumsum(1) - 1, 0)[: shape[-2] if len(shape) > 1 else 1] + ahead
            contents = (
                contents[:, probe.past : probe.past + shape[-1]] if len(shape) > 1 else probe.past + np.arange(shape[0])
            )
        elif role == "past_length":
            contents = probe.past
        elif fact.dtype.is_floating_point():
            return random.standard_normal(shape, np.float32).astype(
                np.float64 if fact.dtype.bitwidth > 32 else np.float32
            )
        else:  # runs of equal values, drawn from the numbers that the region might compare them with
            draws = random.choice([0, 1, *([2, 3, 4, *constants] if role != "segments" else [])], shape)
            contents = np.repeat(draws, 2, -1)[..., : shape[-1]] if shape else draws
        return np.broadcast_to(contents, shape).astype(fact.dtype.numpy())


class _Sizes(dict[str, int]):
    """Sizes by symbol. One that no input has, because an op's shape is not known, counts as 1."""

    def __missing__(self, _name: str) -> int:
        return 1


def _around(constant: int) -> Iterator[Scenario]:
    yield Scenario("long prefill", 1, constant + 5, 0)
    yield Scenario("long chunk", 2, 3, constant + 2, padded=True)
    yield Scenario("full prefill", 1, constant, 0)  # the constant may be the model's limit
    yield Scenario("full chunk", 2, 3, constant - 3)


def _padding(batch: int, keys: int, used: int, padded: bool) -> np.ndarray:
    """Rows from the last: padded on the left, with holes, padded on the right, and not at all."""
    present = np.tile(np.arange(keys) < used, (batch, 1))
    if padded and used > 3:
        present[-1, : min(3, used - 2)] = False
        if batch > 2:
            present[-2, 1 : used - 1 : 3] = False
            present[-3, used - 2 :] = False
    return present
