"""The lowering of each route in `runtime/ops/gdn/routes.py`, by backend and name."""

from __future__ import annotations

from collections.abc import Callable

from runtime.plan.lower.gdn import chunked, hopper_chunked, recurrent, short_chunks
from runtime.plan.lower.gdn.call import DeltaCall

ROUTE_LOWERINGS: dict[tuple[str, str], Callable[[DeltaCall], None]] = {
    ("cuda", "hopper_chunked"): hopper_chunked.lower,
    ("cuda", "chunked"): chunked.lower,
    ("cuda", "recurrent"): recurrent.lower_for_cuda,
    ("webgpu", "chunked"): short_chunks.lower,
    ("webgpu", "recurrent"): recurrent.lower_for_webgpu,
}
