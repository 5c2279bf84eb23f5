"""Timing the routes of a model's matmuls on a WebGPU adapter, so that later plans take the fastest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from runtime.backends.devices import open_device
from runtime.backends.tuned_routes import remember_tuned_routes
from runtime.errors import BackendError, FeedError
from runtime.graph.facts import MICROSOFT
from runtime.ops import matmul
from runtime.ops.matmul import Geometry
from runtime.session.inference_session import InferenceSession
from runtime.session.sample_feeds import sample_feeds

_BLOCK_SIZE = 32  # of a quantized weight


def tune(model: ir.Model, backend: str, max_rows: int) -> Iterator[str]:
    """Yields a line for each result. The winners for a weight's shape are saved as soon as it is done."""
    if max_rows < 1:
        raise FeedError("--max-rows must be at least 1")
    device = open_device(backend) if backend.startswith("webgpu") else None
    if device is None:
        raise BackendError("only the routes of the webgpu backend can be tuned")
    geometries = _weight_geometries(model, backend)
    yield f"{len(geometries)} shapes of weights, on {device.name}"
    row_counts = [1 << power for power in range((max_rows - 1).bit_length() + 1)]
    for geometry in geometries:
        winners = {}
        lines = []
        for rows, microseconds in _time_routes(geometry, backend, row_counts).items():
            key = replace(geometry, rows=rows).key
            fastest_first = sorted(microseconds, key=microseconds.__getitem__)
            winners[key] = fastest_first[0]
            lines.append(f"{key}: " + ", ".join(f"{route} {microseconds[route]:.1f} us" for route in fastest_first))
        remember_tuned_routes(device.name, winners)
        yield from lines


def _weight_geometries(model: ir.Model, backend: str) -> list[Geometry]:
    """The distinct matmuls that a run of the model plans, whatever their number of rows."""
    session = InferenceSession(model, backend)
    session.run(None, sample_feeds(model))
    geometries = set()
    for choice in session.executor.route_choices.values():
        if isinstance(choice.geometry, Geometry):
            geometries.add(replace(choice.geometry, rows=1, in_vectors=True))
    return sorted(geometries, key=lambda geometry: geometry.key)


def _time_routes(geometry: Geometry, backend: str, row_counts: list[int]) -> dict[int, dict[str, float]]:
    """For each count of rows, the microseconds of each route that can take it."""
    model = _matmul_model(geometry)
    microseconds: dict[int, dict[str, float]] = {rows: {} for rows in row_counts}
    for route in matmul.ROUTES:
        if route.backend != "webgpu":
            continue
        session = InferenceSession(model, backend, strict=True, routes={"matmul": route.name})
        for rows in row_counts:
            if route.max_rows and rows > route.max_rows:
                continue
            timings = session.executor.time_launches({"x": np.ones((rows, geometry.k), geometry.dtype.numpy())})
            microseconds[rows][route.name] = sum(timing.microseconds for timing in timings)
    return microseconds


def _matmul_model(geometry: Geometry) -> ir.Model:
    """A model of this matmul alone, for any number of rows."""
    x = ir.Value(name="x", type=ir.TensorType(geometry.dtype), shape=ir.Shape(["rows", geometry.k]))
    weights = [
        ir.Value(name=f"weight{slot}", const_value=ir.tensor(array))
        for slot, array in enumerate(_random_weights(geometry))
    ]
    if geometry.bits:
        attributes = {"K": geometry.k, "N": geometry.n, "bits": geometry.bits, "block_size": _BLOCK_SIZE}
        node = ir.node("MatMulNBits", [x, *weights], attributes, domain=MICROSOFT)
    else:
        node = ir.node("MatMul", [x, *weights])
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=weights, opset_imports={"": 21, MICROSOFT: 1})
    return ir.Model(graph, ir_version=10)


def _random_weights(geometry: Geometry) -> list[np.ndarray]:
    """A dense weight, or a quantized one and its scales."""
    random = np.random.default_rng(0)
    dtype = geometry.dtype.numpy()
    if not geometry.bits:
        return [random.random((geometry.k, geometry.n), np.float32).astype(dtype)]
    num_blocks = -(-geometry.k // _BLOCK_SIZE)
    packed = random.integers(0, 256, (geometry.n, num_blocks, _BLOCK_SIZE * geometry.bits // 8), np.uint8)
    scales = np.full((geometry.n, num_blocks), 0.01, dtype)
    return [packed, scales]
