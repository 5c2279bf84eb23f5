"""Levels that keep a matmul's results close, rather than each weight.

The input channels are rounded one after another, the strongest first, and each makes up for the errors of the earlier
ones as far as the inputs are correlated. This is the method known as GPTQ. Before its channels are rounded, a block
gets the scale and the zero point that do least harm, of a few that are tried.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import islice
from typing import NamedTuple

import numpy as np

from compiler.quantization.blocks import Format, Packed
from compiler.quantization.moments import Moments
from runtime.graph.levels import pack_fields, padded

_ROWS_AT_ONCE = 4096
_TASKS_AT_ONCE = 16
_MIN_DAMPING = 0.1
_DAMPING = 1.0  # times the channels for each token: with few tokens, correlations are mostly noise
_MIN_FLOOR = 0.01
_FLOOR_TOKENS = 16  # as if so many more tokens had used all channels alike
# The steps into which a block's range is cut beyond those that the levels have, and a shift of its middle, in steps.
_CANDIDATES = ((-0.6, 0), (0, 0), (0.4, 0.3), (0.8, -0.3), (1.2, 0), (1.7, 0.5), (1.7, -0.5), (2.6, 0))


class _Run(NamedTuple):
    """Channels that are related. The harm of errors `e` in them is `sum(importance * (feedback @ e) ** 2)`."""

    channels: slice
    order: np.ndarray  # in which they are rounded, padding included. The other fields are in this order
    feedback: np.ndarray  # lower triangular, with ones on the diagonal
    importance: np.ndarray


class _Fit(NamedTuple):
    levels: np.ndarray  # [rows, channels]
    scales: np.ndarray  # [rows, blocks]
    zero_points: np.ndarray


class Fitter:
    """`evenness` adds the plain squared error of the weights to the harm, in units of a typical channel's."""

    def __init__(self, moments: Moments, form: Format, pool: Executor, *, evenness: float = 0.0) -> None:
        self._form = form
        self._pool = pool
        diagonal = np.concatenate([total.diagonal() for total in moments.sums])
        typical = float(np.median(diagonal)) or float(diagonal.mean()) or 1.0
        tokens = max(moments.tokens, 1)
        floor = _MIN_FLOOR + _FLOOR_TOKENS / tokens + evenness
        self._runs = [
            _factored(run, total.astype(np.float64) / typical, form.block, floor, tokens)
            for run, total in zip(moments.runs, moments.sums, strict=True)
        ]

    def fit(self, matrix: np.ndarray, dtype: np.dtype) -> Iterator[Packed]:
        """For some rows at a time. The scales are of `dtype`."""
        form = self._form
        runs = self._runs
        pieces = np.array_split(matrix, -(-len(matrix) // _ROWS_AT_ONCE))
        at_once = -(-_TASKS_AT_ONCE // len(runs))
        remaining = iter(pieces)
        while batch := list(islice(remaining, at_once)):
            tasks = [[self._pool.submit(_fit_run, rows, run, form, dtype) for run in runs] for rows in batch]
            for futures in tasks:
                fields = zip(*(future.result() for future in futures), strict=True)
                levels, scales, zero_points = (np.concatenate(parts, axis=1) for parts in fields)
                levels = pack_fields(levels, form.bits).reshape(*scales.shape, -1)
                yield Packed(levels, scales, pack_fields(zero_points, form.bits))


def _factored(channels: slice, moments: np.ndarray, block: int, floor: float, tokens: int) -> _Run:
    damping = _MIN_DAMPING + _DAMPING * len(moments) / tokens
    moments = np.pad(moments, (0, -len(moments) % block))
    strengths = moments.diagonal().reshape(-1, block)
    within_blocks = np.argsort(-strengths, axis=1, kind="stable") + np.arange(0, len(moments), block)[:, None]
    order = within_blocks[np.argsort(-strengths.sum(axis=1), kind="stable")].reshape(-1)
    moments = moments + np.diag(damping * moments.diagonal() + floor)
    backwards = order[::-1]
    factor = np.linalg.cholesky(moments[np.ix_(backwards, backwards)])[::-1, ::-1]
    pivots = factor.diagonal()
    feedback = np.ascontiguousarray((factor / pivots).T, np.float32)
    return _Run(channels, order, feedback, (pivots**2).astype(np.float32))


def _fit_run(rows: np.ndarray, run: _Run, form: Format, dtype: np.dtype) -> _Fit:
    weights = padded(rows[:, run.channels].astype(np.float32), form.block).T[run.order]
    errors = np.empty_like(weights)
    levels = np.empty(weights.shape, np.uint8)
    scales = np.empty((len(weights) // form.block, len(rows)), dtype)
    zero_points = np.empty(scales.shape, np.uint8)
    for start in range(0, len(weights), form.block):
        block = slice(start, start + form.block)
        feedback = run.feedback[block, block]
        carried = run.feedback[block, :start] @ errors[:start]
        ideal = weights[block] + np.linalg.inv(feedback) @ carried  # what the block would hold if it were not rounded
        scale, zero_point = _search(ideal, run.importance[block], form)
        number = run.order[start] // form.block
        scales[number] = scale
        zero_points[number] = zero_point
        scale = scales[number].astype(np.float32)
        per_unit = _reciprocal(scale)
        lowest = -zero_point
        highest = form.top - zero_point
        carried += weights[block]
        for place, channel in enumerate(range(start, block.stop)):
            steps = (carried[place] + feedback[place, :place] @ errors[start:channel]) * per_unit
            np.minimum(np.maximum(np.rint(steps, out=steps), lowest, out=steps), highest, out=steps)
            errors[channel] = weights[channel] - steps * scale
            levels[run.order[channel]] = steps + zero_point
    return _Fit(levels.T, scales.T, zero_points.T)


def _reciprocal(scales: np.ndarray) -> np.ndarray:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales >= np.finfo(np.float32).tiny)


def _search(block: np.ndarray, importance: np.ndarray, form: Format) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point of each column of `block[channels, rows]`."""
    low = np.minimum(block.min(axis=0), 0)
    span = np.maximum(block.max(axis=0), 0) - low
    unit = block * _reciprocal(span)  # so that no square overflows or vanishes
    middle = low * _reciprocal(span) + 0.5
    importance = importance / importance.max()
    least = np.full(span.shape, np.inf, np.float32)
    best_scale = np.zeros_like(span)
    best_zero = np.zeros_like(span)
    steps = np.empty_like(unit)
    for extra, shift in _CANDIDATES:
        count = form.top + extra
        zero = np.clip(np.rint(form.top / 2 + shift - middle * count), 0, form.top)
        exact = unit * count
        np.minimum(np.maximum(np.rint(exact, out=steps), -zero, out=steps), form.top - zero, out=steps)
        exact -= steps
        # The scale is then stretched by least squares, which takes `along ** 2 / length` off the harm.
        along = importance @ (exact * steps)
        stretch = along * _reciprocal(importance @ np.square(steps, out=steps))
        harm = (importance @ np.square(exact, out=exact) - stretch * along) / count**2
        is_better = harm < least
        least = np.minimum(harm, least)
        best_scale = np.where(is_better, (1 + stretch) / count, best_scale)
        best_zero = np.where(is_better, zero, best_zero)
    return best_scale * span, best_zero
