"""A mixture of experts and its routers in float64."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from runtime.graph.levels import unpack_fields
from runtime.ops.moe.geometry import Geometry
from runtime.ops.moe.group_router import MIN_WEIGHT, GroupRouter


class Layer(NamedTuple):
    weight: np.ndarray  # [experts, rows, depth]
    bias: np.ndarray | None = None  # [experts, rows]

    def apply(self, expert: int, x: np.ndarray) -> np.ndarray:
        sums: np.ndarray = x @ self.weight[expert].astype(np.float64).T
        return sums if self.bias is None else sums + self.bias[expert].astype(np.float64)


class Picks(NamedTuple):
    experts: np.ndarray  # [tokens, k], the best first
    weights: np.ndarray  # [tokens, k]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def route(geometry: Geometry, scores: np.ndarray, router_weights: np.ndarray | None = None) -> Picks:
    """Each token's experts, from `scores[tokens, experts]`. Of two with equal scores, the higher-numbered wins."""
    scores = scores.astype(np.float64)
    experts = np.argsort(scores, axis=1, kind="stable")[:, ::-1][:, : geometry.top_k]
    if router_weights is None:
        exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
        router_weights = exponentials / exponentials.sum(axis=1, keepdims=True)
    weights = np.take_along_axis(router_weights.astype(np.float64), experts, axis=1)
    if geometry.normalizes:
        total = weights.sum(axis=1, keepdims=True)
        weights = np.divide(weights, total, out=np.zeros_like(weights), where=total != 0)
    return Picks(experts, weights)


def activate(geometry: Geometry, gate: np.ndarray, up: np.ndarray | None) -> np.ndarray:
    if geometry.activation == "swiglu":
        assert up is not None
        limit = np.inf if geometry.limit is None else geometry.limit
        gate = np.minimum(gate, limit)
        return np.asarray(gate * _sigmoid(geometry.alpha * gate) * (np.clip(up, -limit, limit) + geometry.beta))
    if geometry.activation == "relu":
        gate = np.maximum(gate, 0)
    elif geometry.activation == "silu":
        gate = gate * _sigmoid(gate)
    elif geometry.activation == "gelu":
        gate = 0.5 * gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    return gate if up is None else gate * up


def mix(
    geometry: Geometry, x: np.ndarray, picks: Picks, *, fc1: Layer, fc2: Layer, fc3: Layer | None = None
) -> np.ndarray:
    """The weighted sum of each token's experts, for `x[tokens, hidden size]`."""
    output = np.zeros(x.shape)
    for expert in np.unique(picks.experts):
        tokens, slots = np.nonzero(picks.experts == expert)
        rows = x[tokens].astype(np.float64)
        gate = fc1.apply(expert, rows)
        up = None if fc3 is None else fc3.apply(expert, rows)
        if geometry.gating == "interleaved":
            up = gate[:, 1::2]
            gate = gate[:, 0::2]
        elif geometry.gating == "halves":
            gate, up = np.split(gate, 2, axis=1)
        output[tokens] += picks.weights[tokens, slots, None] * fc2.apply(expert, activate(geometry, gate, up))
    return output


def dequantize(bits: int, levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
    """QMoE's `levels[experts, rows, bytes]` as numbers. `scales` is `[experts, rows]` or `[experts, rows, blocks]`."""
    zeros = np.full(scales.shape, 1 << bits - 1)
    if zero_points is not None:
        zeros = unpack_fields(zero_points, bits)[..., : scales.shape[-1]]
    by_block = (*scales.shape[:2], -1, 1)
    scales = scales.astype(np.float64).reshape(by_block)
    numbers = unpack_fields(levels, bits).reshape(*scales.shape[:3], -1).astype(np.float64)
    return np.asarray(((numbers - zeros.reshape(by_block)) * scales).reshape(*scales.shape[:2], -1))


def route_by_group(router: GroupRouter, logits: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """MoEGroupRouter's scores for `logits[tokens, experts]`. Of two equals, the lower-numbered wins."""
    weights = _sigmoid(logits.astype(np.float64))
    biased = (weights + bias).reshape(len(logits), router.groups, router.group_size)
    group_scores = np.sort(biased, axis=2)[:, :, -router.summed :].sum(axis=2)
    is_kept = _ranks(group_scores) < router.top_groups
    candidates = np.where(is_kept[:, :, None], biased, -np.inf).reshape(logits.shape)
    return np.where(_ranks(candidates) < router.top_k, np.log(np.maximum(weights, MIN_WEIGHT)), router.sentinel)


def _ranks(scores: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
