"""Timing the routes of a model's matrix products on a WebGPU adapter, so that later plans take the fastest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device
from runtime.backends.devices import open_device
from runtime.backends.tuned_routes import remember_tuned_routes
from runtime.errors import BackendError, FeedError
from runtime.graph.facts import MICROSOFT
from runtime.ops import matmul
from runtime.ops.matmul import Geometry
from runtime.session.inference_session import InferenceSession
from runtime.session.sample_feeds import sample_feeds

_BLOCK = 32  # of a quantised weight


def _model(g: Geometry) -> ir.Model:
    """That product alone, for any number of rows."""
    random, dtype = np.random.default_rng(0), g.dtype.numpy()
    x = ir.Value(name="x", type=ir.TensorType(g.dtype), shape=ir.Shape(["rows", g.k]))
    if g.bits:
        blocks = -(-g.k // _BLOCK)
        arrays = [
            random.integers(0, 256, (g.n, blocks, _BLOCK * g.bits // 8), np.uint8),
            np.full((g.n, blocks), 0.01, dtype),
        ]
    else:
        arrays = [random.random((g.k, g.n), np.float32).astype(dtype)]
    weights = [ir.Value(name=f"weight{slot}", const_value=ir.tensor(array)) for slot, array in enumerate(arrays)]
    packing = {"K": g.k, "N": g.n, "bits": g.bits, "block_size": _BLOCK}
    node = (
        ir.node("MatMulNBits", [x, *weights], packing, domain=MICROSOFT) if g.bits else ir.node("MatMul", [x, *weights])
    )
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=weights, opset_imports={"": 21, MICROSOFT: 1})
    return ir.Model(graph, ir_version=10)


def _times(geometry: Geometry, backend: str, counts: list[int]) -> dict[int, dict[str, float]]:
    """For each count of rows, the microseconds of each route that can take it."""
    model, times = _model(geometry), {rows: dict[str, float]() for rows in counts}
    for route in (route for route in matmul.ROUTES if route.backend == "webgpu"):
        session = InferenceSession(model, backend, strict=True, routes={"matmul": route.name})
        for rows in (rows for rows in counts if rows <= (route.max_rows or rows)):
            launches = session.executor.time_launches({"x": np.ones((rows, geometry.k), geometry.dtype.numpy())})
            times[rows][route.name] = sum(launch.microseconds for launch in launches)
    return times


def tune(model: ir.Model, backend: str, max_rows: int) -> Iterator[str]:
    """Yields a line for each result. The winners for a weight's shape are saved as soon as it is done."""
    if max_rows < 1:
        raise FeedError("--max-rows must be at least 1")
    device: Device | None = open_device(backend) if backend.startswith("webgpu") else None
    if device is None:
        raise BackendError("only the routes of the webgpu backend can be tuned")
    session = InferenceSession(model, backend)
    session.run(None, sample_feeds(model))
    found = (choice.geometry for choice in session.executor.route_choices.values())
    shapes = {replace(each, rows=1, in_vectors=True) for each in found if isinstance(each, Geometry)}
    del session
    yield f"{len(shapes)} shapes of weights, on {device.name}"
    counts = [1 << power for power in range((max_rows - 1).bit_length() + 1)]
    for shape in sorted(shapes, key=lambda each: each.key):
        times = {replace(shape, rows=rows).key: each for rows, each in _times(shape, backend, counts).items()}
        remember_tuned_routes(device.name, {key: min(each, key=each.__getitem__) for key, each in times.items()})
        for key, each in times.items():
            yield f"{key}: " + ", ".join(f"{name} {each[name]:.1f} us" for name in sorted(each, key=each.__getitem__))
