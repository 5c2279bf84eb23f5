"""Routing is discontinuous: where two experts' scores are close, rounding alone can send a token to the other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from compiler.verify.feeds import Arrays
from passes.axes import input_of
from runtime.graph.facts import MICROSOFT, op_name
from runtime.graph.walk import used_output
from runtime.ops import moe

_FEW_TOKENS = 4


def has_experts(model: ir.Model) -> bool:
    return any(node.domain == MICROSOFT and node.op_type in moe.OP_TYPES for node in model.graph.all_nodes())


class _Choice(NamedTuple):
    scores: ir.Value
    top_k: ir.Value | int
    sign: int = 1  # -1 where the smallest are


class Routers:
    """The choices that a model makes. Two scores are close within `margin` times the spread of their token's."""

    def __init__(self, nodes: Sequence[ir.Node], margin: float) -> None:
        self._choices = [choice for node in nodes if (choice := _choice(node)) is not None]
        self._margin = margin
        self.values = [value for choice in self._choices for value in choice[:2] if isinstance(value, ir.Value)]

    def close_calls(self, results: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """For each number of tokens that a router had, those whose last pick was close. `results` are of `values`."""
        arrays = dict(zip(self.values, results, strict=True))
        found: dict[int, np.ndarray] = {}
        for choice in self._choices:
            scores = arrays[choice.scores]
            count = choice.top_k if isinstance(choice.top_k, int) else arrays[choice.top_k].item()
            if scores.dtype.kind != "f" or not scores.size or not 0 < count < scores.shape[-1]:
                continue
            rows = choice.sign * scores.reshape(-1, scores.shape[-1]).astype(np.float64)
            ranked = np.ma.masked_invalid(-np.sort(-rows, axis=1))
            is_close = (ranked[:, count - 1] - ranked[:, count] <= self._margin * ranked.std(axis=1)).filled(False)
            found[len(rows)] = found.get(len(rows), False) | is_close
        return found


def _choice(node: ir.Node) -> _Choice | None:
    name = op_name(node)
    if node.domain == MICROSOFT and node.op_type in moe.OP_TYPES:
        return _Choice(input_of(node, moe.SCORES), node.attributes.get_int("k", 1))
    if name == "ArgMax":
        return _Choice(_logits(input_of(node, 0)), 1)
    if name == "TopK" and used_output(node, 1) is not None:
        sign = 1 if node.attributes.get_int("largest", 1) else -1
        return _Choice(_logits(input_of(node, 0)), input_of(node, 1), sign)
    return None


def _logits(scores: ir.Value) -> ir.Value:
    """Rounding errors arise before a Softmax, which would crowd the small scores together."""
    while (node := scores.producer()) is not None and op_name(node) in ("Cast", "Softmax"):
        scores = input_of(node, 0)
    return scores


class Excuse(NamedTuple):
    """Both models' outputs, with zeros for some tokens."""

    actual: Arrays
    wanted: Arrays
    tokens: int


def excuses(
    actual: Arrays, wanted: Arrays, close: dict[int, np.ndarray], tolerance: float, *, is_causal: bool
) -> Iterator[Excuse]:
    """Leave out the tokens that were close calls and differ; then those after them too; then their whole requests.

    An output without a row for each token, such as a cache, loses those requests.
    """
    by_token = {
        name: array
        for name, array in wanted.items()
        if _is_float(array) and array.ndim in (2, 3) and math.prod(array.shape[:-1]) in close
        if array.shape == actual[name].shape
    }
    if not by_token:
        return
    shape = max((array.shape[:-1] for array in by_token.values()), key=math.prod)
    by_token = {name: array for name, array in by_token.items() if math.prod(array.shape[:-1]) == math.prod(shape)}
    differs = np.any([_differs(actual[name], array, tolerance).reshape(shape) for name, array in by_token.items()], 0)
    swapped = np.atleast_2d(differs & close[math.prod(shape)].reshape(shape))
    requests = np.asarray(swapped.any(axis=1))
    if not requests.any() or swapped.sum() > max(swapped.size / 2, _FEW_TOKENS):  # rounding does not swap most
        return
    stages = [swapped, np.logical_or.accumulate(swapped, axis=1)]
    if not is_causal:
        stages.append(np.broadcast_to(requests[:, None], swapped.shape))

    def blanked(name: str, array: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        if name in by_token:
            return np.where(tokens.reshape(*array.shape[:-1], 1), 0, array.astype(np.float64))
        if _is_float(array) and array.shape[:1] == requests.shape:
            return np.where(requests.reshape(-1, *[1] * (array.ndim - 1)), 0, array.astype(np.float64))
        return array

    for tokens in stages:
        sides = ({name: blanked(name, array, tokens) for name, array in side.items()} for side in (actual, wanted))
        yield Excuse(next(sides), next(sides), int(tokens.sum()))


def _is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "fV"  # bfloat16 has the kind V


def _differs(actual: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    """For each token. One that gives NaN is wrong, whichever experts it went to."""
    distance = np.linalg.norm(actual.astype(np.float64) - wanted, axis=-1)
    return np.asarray(np.isfinite(distance) & (distance > tolerance * np.linalg.norm(wanted, axis=-1)))
