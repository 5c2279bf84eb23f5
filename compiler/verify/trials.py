"""Which inputs `verify` tries. A trial is a few steps, each of which starts from the state that the last one left."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from compiler.verify.feeds import FeedMaker
from compiler.verify.thresholds import find_thresholds
from runtime.graph.facts import FUSED_OP_TYPES
from runtime.graph.interface import BATCH, SEQUENCE
from runtime.graph.requirements import max_length
from runtime.graph.weight_data import weights

Fill = Callable[[np.ndarray, np.random.Generator], np.ndarray | int]  # from an input's usual contents to others

_PREFILL = 9
_SHORT = 30  # tokens of the batch trials, and of those that vary an input of unknown purpose
_LEAST_LONG = 70  # tokens of the long trials, whatever the constants
_MARGIN = 8  # tokens by which a threshold is passed
_CHUNK = 256
_LARGE_BATCH = 9
_MOST_TOKEN_IDS = 256
_MOST_CONSTANTS = 6  # for each input
_MOST_INPUTS = 8  # that are varied in each way
# The limits on time and memory.
_LONGEST = 4096 + 2 * _MARGIN  # twice that for a small model
_SMALL_MODEL = 50_000_000  # weights
_MOST_ELEMENTS = 1 << 26  # of the scores of one layer, or of the logits
# An input that these read says where a cache is written, so only one value is valid.
_CACHE_WRITERS = frozenset({"ScatterND", "ScatterElements", "TensorScatter", *FUSED_OP_TYPES})
# An input that these read may be a size, so it stays small.
_ALLOCATORS = frozenset({"Range", "Expand", "Tile", "ConstantOfShape", "Pad", "OneHot", "Loop"})


@dataclass(frozen=True)
class Step:
    title: str
    length: int


@dataclass(frozen=True)
class Change:
    """Other contents for one input. A model may refuse them, as its proofs may have excluded them."""

    name: str
    fill: Fill


@dataclass(frozen=True)
class Trial:
    steps: tuple[Step, ...]
    pads: tuple[int, ...] = (0,)  # the padding on the left of each row
    detail: str = ""  # the inputs in words; none for the basic trials
    change: Change | None = None

    @property
    def is_basic(self) -> bool:
        return not self.detail

    @property
    def is_padded(self) -> bool:
        return any(self.pads)


class Trials:
    """The trials for one pair of models. `notes` says what is left out, and why."""

    def __init__(self, original: ir.Model, optimized: ir.Model, maker: FeedMaker) -> None:
        self.notes: list[str] = []
        self._maker = maker
        self._interface = maker.interface
        self._thresholds = find_thresholds(original, maker.named("tokens"))
        self._context = min(
            self._interface.max_context or math.inf, max_length(self._interface.requires or ()) or math.inf
        )
        refuses_padding = any(each.kind == "unpadded" for each in self._interface.requires or ())
        self._is_padded = bool(maker.named("mask")) and not (self._interface.assumes_unpadded or refuses_padding)
        self._has_recurrence = any(node.op_type == "GatedDeltaNet" for node in optimized.graph.all_nodes())
        self._has_halves = any(value.dtype and value.dtype.bitwidth == 16 for value in weights(original))
        if self._interface.assumes_unpadded:
            self.notes.append("padded steps are skipped: the model was optimized with --assume-unpadded")
        elif refuses_padding:
            self.notes.append("padded steps are skipped: the optimized model refuses padding")

        windows = {node.attributes.get_int("local_window_size", 0) for node in optimized.graph.all_nodes()}
        limits = {length for length in self._thresholds.lengths | windows if length < self._context}
        size = sum(value.const_value.size for value in weights(original) if value.const_value is not None)
        longest = 2 * _LONGEST if size < _SMALL_MODEL else _LONGEST
        self.longest_call = self._past(limits, min(longest, self._affordable_call(optimized)))
        self._longest = self._past(limits, longest) if self._interface.state else self.longest_call
        if beyond := [length for length in limits if length >= self._longest]:
            self.notes.append(
                f"the graph may change at {min(beyond)} tokens, which is more than is tried; use --inputs for that"
            )

    def quick(self) -> Iterator[Trial]:
        yield Trial((Step("prefill", _PREFILL), Step("chunk", 4), Step("decode", 1)), pads=(0, 0))
        if self._is_padded:
            yield Trial((Step("padded", 12), Step("padded decode", 1)), pads=(7, 3, 0))
        if self._interface.state and self._longest > _CHUNK and self._has_axis(SEQUENCE):
            chunks = [Step("long", min(_CHUNK, self._longest - done)) for done in range(0, self._longest, _CHUNK)]
            yield Trial((*chunks, Step("long decode", 1)), detail=f"{self._longest} tokens in chunks of {_CHUNK}")

    def further(self) -> Iterator[Trial]:
        """They share sizes where they can, because a GPU backend compiles kernels for each new one."""
        if self._has_axis(BATCH):
            pads = tuple(row % 4 if self._is_padded else 0 for row in range(_LARGE_BATCH))
            yield Trial((Step("batch", self._within_context(_SHORT)), Step("batch", 1)), pads, f"{_LARGE_BATCH} rows")
        yield from self._token_ids()
        yield from self._integers()
        yield from self._large_values()
        if self._has_axis(SEQUENCE):
            steps = (Step("long", self.longest_call), Step("long decode", 1))
            yield Trial(steps, detail=f"{self.longest_call} tokens in one call")

    def _has_axis(self, meaning: str) -> bool:
        return any(meaning in port.shape for port in self._interface.inputs.values())

    def _within_context(self, length: int) -> int:
        """With room for a step after it."""
        return int(max(min(length, self._context - 1), 1))

    def _affordable_call(self, optimized: ir.Model) -> int:
        heads = max((node.attributes.get_int("num_heads", 1) for node in optimized.graph.all_nodes()), default=1)
        by_scores = math.isqrt(_MOST_ELEMENTS // max(heads, 2))
        return min(by_scores, _MOST_ELEMENTS // (self._interface.vocabulary or 1))

    def _past(self, limits: set[int], most: int) -> int:
        """A length beyond as many of the `limits` as `most` and the context allow."""
        wanted = max((length + _MARGIN for length in limits if length + _MARGIN <= most), default=0)
        return self._within_context(max(wanted, _LEAST_LONG))

    def _token_ids(self) -> Iterator[Trial]:
        """Every id of a small vocabulary, an even spread over a large one, and those that the graph names."""
        vocabulary = self._interface.vocabulary
        if not vocabulary:
            return
        for name in self._maker.named("tokens")[:1]:
            spread = np.linspace(0, vocabulary - 1, min(vocabulary, _MOST_TOKEN_IDS)).round().astype(np.int64)
            named = [token for token in sorted(self._thresholds.compared[name]) if token < vocabulary]
            ids = np.array([*spread, *named])
            length = self._within_context(_SHORT)
            rows = (0,) * -(-len(ids) // length)
            change = Change(name, partial(_shuffled, ids, named))
            yield Trial((Step("token ids", length),), rows, f"ids from 0 to {vocabulary - 1}", change)

    def _integers(self) -> Iterator[Trial]:
        names = self._maker.named("unknown", "past_length", "positions", "segments")
        for name in [name for name in names if self._may_vary(name)][:_MOST_INPUTS]:
            length = _PREFILL if name in self._maker.named("positions", "segments") else _SHORT
            steps = (Step("integers", self._within_context(length)), Step("integers", 1))
            for words, fill in self._integer_fills(name):
                yield Trial(steps, (0, 0), f"{name} {words}", Change(name, fill))

    def _may_vary(self, name: str) -> bool:
        dtype = self._maker.dtype(name)
        if dtype == ir.DataType.BOOL:  # a merged decoder's switch must agree with its cache
            return name in self._maker.named("unknown")
        return dtype.is_integer() and self._thresholds.readers[name].isdisjoint(_CACHE_WRITERS)

    def _integer_fills(self, name: str) -> Iterator[tuple[str, Fill]]:
        port = self._interface.inputs[name]
        if self._maker.dtype(name) == ir.DataType.BOOL or port.role == "segments":
            yield "at random among 0 and 1", partial(_random_below, 2)
            return
        if port.role == "positions":
            farthest = int(max(min(self._longest, self._context - _PREFILL - 1), 0))
            yield f"from {farthest} on", partial(_shifted, farthest)
            yield "at random", partial(_random_below, int(min(_SHORT, self._context)))
            return
        most = np.iinfo(self._maker.dtype(name).numpy()).max
        if not self._thresholds.readers[name].isdisjoint(_ALLOCATORS):
            most = min(most, self.longest_call)
        constants = sorted(self._thresholds.compared[name])[-_MOST_CONSTANTS:]
        values = {0, 2, _SHORT // 3, _SHORT + 5, *constants, *(constant + 1 for constant in constants)}
        for value in sorted(value for value in values if value <= most):
            yield f"= {value}", partial(_filled, value)
        if port.shape not in ((), (1,)):
            for bound in (3, _SHORT):
                yield f"at random below {bound}", partial(_random_below, bound)

    def _large_values(self) -> Iterator[Trial]:
        """Enough to reach any clamp: one large token in each float input, and a large state in a recurrence."""
        limit = 1e2 if self._has_halves else 1e5
        size = max([30, *(10 * clamp for clamp in self._thresholds.magnitudes if 10 * clamp < limit)])
        steps = (Step("large values", self._within_context(_PREFILL)),)
        for name in list(filter(self._maker.is_float, self._maker.named("unknown")))[:_MOST_INPUTS]:
            shape = self._interface.inputs[name].shape
            axis = shape.index(SEQUENCE) if SEQUENCE in shape else None
            change = Change(name, partial(_one_large_token, 10 * size, axis))
            yield Trial(steps, (0, 0), f"a token of {name} up to {5 * size:g}", change)
        if not self._has_recurrence:
            return
        fixed = [name for name in self._maker.named("state") if not self._interface.inputs[name].grows]
        for name in [name for name in fixed if self._is_recurrent_state(name)][:2]:
            yield Trial(steps, (0, 0), f"{name} up to {size:g}", Change(name, partial(_uniform, size)))

    def _is_recurrent_state(self, name: str) -> bool:
        """A static KV cache has the same rank, but the context for a dimension."""
        shape = self._interface.inputs[name].shape
        return self._maker.is_float(name) and len(shape) == 4 and self._context not in shape


def _shuffled(ids: np.ndarray, named: list[int], usual: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The `named` ids come first where a model's fixed shape has no room for all."""
    chosen = np.resize(np.concatenate([np.array(named, np.int64), random.permutation(ids)]), usual.size)
    return random.permutation(chosen).reshape(usual.shape)


def _filled(value: int, _usual: np.ndarray, _random: np.random.Generator) -> int:
    return value


def _shifted(offset: int, usual: np.ndarray, _random: np.random.Generator) -> np.ndarray:
    return usual + offset


def _random_below(bound: int, usual: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return random.integers(0, bound, usual.shape)


def _uniform(size: float, usual: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return random.uniform(-size, size, usual.shape)


def _one_large_token(factor: float, axis: int | None, usual: np.ndarray, _random: np.random.Generator) -> np.ndarray:
    if axis is None:
        return usual * factor
    large = usual.copy()
    large.swapaxes(0, axis)[usual.shape[axis] // 2] *= factor
    return large
