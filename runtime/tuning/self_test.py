"""Running each route on the user's own GPU, against the `cpu` backend in float32."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import BackendError
from runtime.ops.accuracy import relative_error
from runtime.ops.routing import Route
from runtime.session.inference_session import InferenceSession
from runtime.tuning.examples import EXAMPLES, Example, Sketch, unrouted_ops

_ROWS = 70  # more than a tile, and not a whole number of them
_MAX_THREADS = 8  # most of the time goes to compilers, which run side by side
# Relative errors: a few roundings of the type. The first type that a route takes is tried.
_TOLERANCES: dict[type, float] = {np.float16: 3e-3, np.float32: 2e-5}
_NO_ROUTE = "-"


class Trial(NamedTuple):
    example: Example
    route: Route[Any]

    @property
    def rows(self) -> int:
        return min(self.route.max_rows or _ROWS, _ROWS)


@dataclass(frozen=True)
class Outcome:
    op: str
    route: str
    verdict: str  # ok, FAILED, or unused for a route that this device or this example cannot take
    detail: str


class RouteNotTakenError(Exception):
    """The message says why."""


def trials(backend: str) -> list[Trial]:
    """`backend` is `cuda` or `webgpu`."""
    unrouted = Example("other ops", None, [Route(_NO_ROUTE, backend)], unrouted_ops)
    examples = (*EXAMPLES, unrouted)
    return [Trial(example, route) for example in examples for route in example.routes if route.backend == backend]


def self_test(backend: str) -> Iterator[Outcome]:
    """`backend` is as a session takes it, but neither `auto` nor `cpu`."""
    with warnings.catch_warnings(), ThreadPoolExecutor(_MAX_THREADS) as pool:
        warnings.filterwarnings("ignore", "the route and recipe metadata")
        try:
            yield from pool.map(partial(_outcome, backend), trials(backend.partition(":")[0]))
        finally:
            pool.shutdown(cancel_futures=True)


def run_trial(backend: str, trial: Trial) -> tuple[np.ndarray, type]:
    """The example's result on the trial's route, and the type that it ran in."""
    example, route = trial
    reason = "another route was taken"
    for dtype in _TOLERANCES:
        sketch = Sketch(dtype, trial.rows)
        model = sketch.model(example.build(sketch))
        pins = {example.pin: route.name} if example.pin else None
        try:
            session = InferenceSession(model, backend, strict=True, routes=pins)
            (result,) = session.run(None, sketch.feeds)
        except BackendError as error:
            if "cannot serve" not in str(error):
                raise
            reason = reason if dtype is np.float32 else str(error).rpartition(" here: ")[2]
            continue
        report = session.report()
        if route.name == _NO_ROUTE or route.name in report["routes"].values():
            return result, dtype
        if dtype is np.float16:
            reason = next((each[route.name] for each in report["ruled_out"].values() if route.name in each), reason)
    raise RouteNotTakenError(reason)


def _outcome(backend: str, trial: Trial) -> Outcome:
    outcome = partial(Outcome, trial.example.name, trial.route.name)
    try:
        result, dtype = run_trial(backend, trial)
    except RouteNotTakenError as reason:
        return outcome("unused", str(reason))
    except Exception as error:  # whatever a driver raises belongs in the report
        return outcome("FAILED", f"{type(error).__name__}: {' '.join(str(error).split())}")
    sketch = Sketch(np.float32, trial.rows)
    (wanted,) = InferenceSession(sketch.model(trial.example.build(sketch)), "cpu").run(None, sketch.feeds)
    error_size = relative_error(result, wanted)
    shown = f"error {error_size:.1e}" if math.isfinite(error_size) else "not finite"
    verdict = "ok" if error_size <= _TOLERANCES[dtype] else "FAILED"
    return outcome(verdict, f"{np.dtype(dtype).name}, {trial.rows}-row call, {shown}")
