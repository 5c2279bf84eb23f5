"""The numeric check of fused experts.

Routing is discontinuous, so the router's scores are fed, as multiples of 1/4. Two are then equal or far apart, no
rounding can change a pick, and ties are tried too. Of a large layer only two experts get their weights. The others are
zeros that are never written, and so take no memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.check import Checker, Verdict, judged
from passes.experts.mixture import Matrix, Network
from passes.experts.weights import StackedTensor, window
from passes.probing import Prober
from runtime.graph import expr
from runtime.graph.expr import Shape
from runtime.graph.walk import operands
from runtime.graph.weight_data import release
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostError

_MAX_WHOLE_WEIGHTS = 1 << 22  # elements in a layer whose weights are all used
_MAX_ELEMENTS = 1 << 24  # in a tensor that is computed for several tokens
_MAX_ELEMENTS_OF_ONE_TOKEN = 1 << 28
_LENGTHS = {"prefill": 5, "decode": 1}

Feeds = dict[ir.Value, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What is compared, and from which values."""

    old: ir.Value
    new: ir.Value
    node: ir.Node
    networks: Sequence[Network]  # in the original's order
    is_reversed: bool
    tokens: ir.Value
    scores: ir.Value
    others: Sequence[ir.Value] = ()  # further activations, which are fed positive numbers
    favoured: Callable[[np.ndarray], np.ndarray] = lambda scores: scores + 4
    slots: int = 1
    hit_experts: int | None = None
    reference: Callable[[Feeds], np.ndarray] | None = None  # gives `old`, if onnxruntime cannot

    @property
    def boundary(self) -> list[ir.Value]:
        return list(dict.fromkeys([self.tokens, self.scores, *self.others]))


class ExpertChecker:
    """Checks each distinct structure once."""

    def __init__(self, prober: Prober, checker: Checker) -> None:
        self._prober = prober
        self._checker = checker
        self._facts = prober.analysis.facts
        self._verdicts: dict[Hashable, Verdict] = {}

    def compare(self, trial: Trial) -> Verdict:
        key = self._checker.structure([trial.old, trial.new], trial.boundary)
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._run(trial)
            except HostError as error:
                self._verdicts[key] = Verdict(failure=f"onnxruntime cannot run the comparison: {error}")
            except MemoryError:
                self._verdicts[key] = Verdict(skipped=dict.fromkeys(_LENGTHS, "too large"))
        return self._verdicts[key]

    def _run(self, trial: Trial) -> Verdict:
        size = sum(matrix.rows * matrix.columns for each in trial.networks for matrix in _matrices(each))
        is_large = size > _MAX_WHOLE_WEIGHTS
        pool = list(range(trial.hit_experts or 0)) or ([0, len(trial.networks) - 1] if is_large else [])
        weights = self._two_experts(trial, [pool[0], pool[-1]]) if is_large else {}
        outputs = [trial.new] if trial.reference else [trial.new, trial.old]
        region = self._prober.region(outputs, [*trial.boundary, *weights])
        shapes = [self._facts[value].shape or () for node in region.nodes for value in node.outputs]
        errors = {}
        skipped = {}
        for name, length in _LENGTHS.items():
            if trial.hit_experts:  # the original takes only calls whose tokens reach that many
                length = max(length, math.ceil(trial.hit_experts / trial.slots))
            sizes = self._sizes([*trial.boundary, *region.inputs], length, trial)
            largest = max(_count(shape, sizes) for shape in shapes)
            if largest > (_MAX_ELEMENTS if name == "prefill" else _MAX_ELEMENTS_OF_ONE_TOKEN):
                skipped[name] = "too large"
                continue
            feeds = self._feeds(trial, [*trial.boundary, *region.inputs], sizes, pool, weights)
            results = region.run(feeds)
            errors[name] = relative_error(results[0], trial.reference(feeds) if trial.reference else results[1])
        dtype = self._facts[trial.tokens].dtype
        return judged(errors, skipped, is_16_bit=dtype is not None and dtype.bitwidth == 16)

    def _sizes(self, inputs: Sequence[ir.Value], length: int, trial: Trial) -> dict[str, int]:
        """The last symbol in the shape of the tokens is `length`. In a prefill the others are 2."""
        symbols = expr.symbols(*(dim for value in inputs for dim in self._facts[value].shape or ()))
        sizes = {symbol.name: min(length, 2) for symbol in symbols}
        of_tokens = [symbol for dim in self._facts[trial.tokens].shape or () for symbol in sorted(expr.symbols(dim))]
        return sizes | {symbol.name: length for symbol in of_tokens[-1:]}

    def _feeds(
        self, trial: Trial, inputs: Sequence[ir.Value], sizes: dict[str, int], pool: Sequence[int], weights: Feeds
    ) -> Feeds:
        random = np.random.default_rng(0)
        feeds = dict(weights)
        for value in inputs:
            fact = self._facts[value]
            if value in feeds or fact.dtype is None:
                continue
            shape = tuple(int(expr.evaluate(dim, sizes)) for dim in fact.shape or ())
            is_float = fact.dtype.is_floating_point()
            feeds[value] = np.zeros(shape, np.float32 if is_float and fact.dtype.bitwidth < 64 else fact.dtype.numpy())
            if value is trial.scores:
                feeds[value][...] = _scores(trial, shape, pool, random)
            elif value is trial.tokens:
                feeds[value][...] = 3 * random.standard_normal(shape)  # large enough to reach a clamp
            elif is_float and (value in trial.others or feeds[value].size <= _MAX_WHOLE_WEIGHTS):
                feeds[value][...] = random.uniform(0.1, 1, shape)
        return feeds

    def _two_experts(self, trial: Trial, live: Sequence[int]) -> Feeds:
        """The weights of both sides, with zeros for all experts but those."""
        feeds: Feeds = {}

        def zeros(value: ir.Value) -> np.ndarray:
            if value not in feeds:
                feeds[value] = np.zeros(expr.fixed(self._facts[value].shape or ()), np.float32)
            return feeds[value]

        for number, network in enumerate(trial.networks):
            for matrix in _matrices(network):
                array = zeros(matrix.read.value).reshape(-1)
                stored = matrix.stored.value.const_value
                if number in live and stored is not None:
                    window(array, matrix, matrix.read)[...] = window(stored.numpy().reshape(-1), matrix, matrix.stored)
                    release(stored)
        numbers = [len(trial.networks) - 1 - number if trial.is_reversed else number for number in live]
        for value in operands(trial.node)[2:]:
            tensor = value.const_value
            if isinstance(tensor, StackedTensor) and value not in feeds and len(tensor.shape) == 3:
                for number, piece in zip(numbers, tensor.pieces(numbers), strict=True):
                    zeros(value)[number] = piece
            elif tensor is not None and value not in feeds and len(tensor.shape) == 3:
                zeros(value)[numbers] = tensor.numpy()[numbers]
                release(tensor)
        return feeds


def _matrices(network: Network) -> list[Matrix]:
    return [linear.weight for linear in (*network.first_layers(), network.down)]


def _count(shape: Shape, sizes: dict[str, int]) -> int:
    """A list of tokens counts as one row."""
    return math.prod(expr.evaluate(dim, sizes | dict.fromkeys(_unknown(dim, sizes), 1)) for dim in shape)


def _unknown(dim: expr.Dim, sizes: dict[str, int]) -> list[str]:
    return [symbol.name for symbol in expr.symbols(dim) if symbol.name not in sizes]


def _scores(trial: Trial, shape: tuple[int, ...], pool: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Each expert of `pool` is picked, as far as the tokens go round."""
    experts = len(trial.networks)
    scores = random.integers(1, 9, (math.prod(shape) // experts, experts)) / 4
    if pool:
        favourites = np.resize(pool, (len(scores), trial.slots))
        np.put_along_axis(scores, favourites, trial.favoured(np.take_along_axis(scores, favourites, 1)), 1)
    return scores.reshape(shape)
