"""The lowering of each route of an indexer's scores, by backend and route name."""

from __future__ import annotations

from collections.abc import Callable

from runtime.plan.lower.indexer import hopper, portable, tensor_cores
from runtime.plan.lower.indexer.call import ScoresCall, ScoresLaunch

ROUTE_LOWERINGS: dict[tuple[str, str], Callable[[ScoresCall], ScoresLaunch]] = {
    ("cuda", "hopper_indexer"): hopper.lower,
    ("cuda", "tensor_indexer"): tensor_cores.lower,
    ("cuda", "generic_indexer"): portable.lower,
    ("webgpu", "generic_indexer"): portable.lower,
}
