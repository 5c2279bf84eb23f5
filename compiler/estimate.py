"""The device memory that `Generator` will allocate. It is planned as it is there, but with no device and no weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime.backends.described import described
from runtime.backends.devices import open_device
from runtime.backends.names import backend_named
from runtime.errors import BackendError, FeedError
from runtime.generation.budget import BudgetPlanner, longest_context
from runtime.generation.plans import token_shape
from runtime.graph.interface import BATCH, Interface, lengths, port_shape
from runtime.graph.loading import load
from runtime.graph.weight_data import weights
from runtime.io.sizes import shown_size
from runtime.ops.routing import Target
from runtime.plan.integers import for_generation
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.session.options import pinned

PARTS = ("weights", "state", "activations", "workspace", "total")
_LONGEST = 1 << 22  # tokens: where the search ends for a model that has no limit of its own


@dataclass
class Estimate:
    """A count that is not known is None, and `unknown` says why."""

    backend: str
    device: str
    batch: int
    context: int
    counts: Mapping[str, int | None] = field(default_factory=dict)
    prefill_chunk: int | None = None
    routes: dict[str, list[str]] = field(default_factory=dict)
    unknown: str | None = None
    budget: int | None = None
    fits: bool | None = None
    longest_context: int | None = None

    def as_json(self) -> dict[str, Any]:
        return {**self.counts, **{name: value for name, value in vars(self).items() if name != "counts"}}

    def lines(self) -> Iterator[str]:
        chunk = f", prompts in chunks of {self.prefill_chunk}" if self.prefill_chunk else ""
        yield f"{self.backend} ({self.device}), batch {self.batch}, context {self.context}{chunk}"
        yield from (f"  {part:12}{shown_size(self.counts[part]):>12}" for part in PARTS)
        yield from (f"{op_type}: {', '.join(names)}" for op_type, names in self.routes.items())
        if self.unknown:
            yield f"not all is known: {self.unknown}"
        if self.fits is not None:
            longest = (
                f"the longest context that fits is {self.longest_context}"
                if self.longest_context
                else "no context does"
            )
            yield f"it {'fits' if self.fits else 'does not fit'} in {shown_size(self.budget)}" + f"; {longest}" * (
                not self.unknown
            )


def _target(backend: str, description: str | None) -> tuple[str, Target | None]:
    if (backend := backend_named(backend)) == "cpu":
        return "onnxruntime", None
    if description is None:
        with suppress(*[BackendError] * (":" not in backend)):  # an adapter that is asked for must be there
            device = open_device(backend)
            return (device.name, device.target) if device else ("onnxruntime", None)
    name, target = described(backend.partition(":")[0], description or "")
    return f"{'described' if description else 'none is present, so'} as {name}", target


def _as_stored(graph: Graph, interface: Interface, batch: int, context: int) -> dict[str, int | None]:
    """Without a plan, only the weights and the state are known, in the model's own types."""
    state = sum(
        math.prod(port_shape(interface.inputs[value.name or ""], lengths(batch, 0, context)))
        * value.dtype.bitwidth
        // 8
        for value in graph.model.graph.inputs
        if value.name in interface.state and value.dtype
    )
    stored = sum(value.const_value.nbytes for value in weights(graph.model) if value.const_value is not None)
    return dict.fromkeys(PARTS) | {"weights": stored, "state": state}


def estimate(
    path: Path,
    *,
    backend: str,
    device: str | None,
    batch: int,
    context: int,
    budget: int | None,
    routes: Mapping[str, str],
) -> Estimate:
    if batch < 1 or not 1 <= context <= _LONGEST:
        raise FeedError(f"--batch must be at least 1, and --context from 1 to {_LONGEST}")
    graph = Graph(load(path, need_weights=False))
    interface, (name, target) = Interface.read(graph.model), _target(backend, device)
    limit = min(interface.max_context or _LONGEST, _LONGEST)
    batch = batch if token_shape(interface)[0] == BATCH else 1  # such a model's requests run one after another
    found = Estimate(target.backend if target else "cpu", name, batch, min(context, limit), budget=budget)
    try:
        if target is None:
            raise Unsupported("onnxruntime allocates as it goes")
        budget_planner = BudgetPlanner(
            graph, interface, for_generation(graph, interface, pinned(graph, target, routes)), batch
        )
        plans = budget_planner.usual(found.context)
    except Unsupported as reason:
        found.counts = _as_stored(graph, interface, batch, found.context)
        found.unknown = f"state passes through the host, because {reason}" if target else str(reason)
        found.fits = False if budget and sum(filter(None, found.counts.values())) > budget else None
        return found
    total, types = plans.footprint().total, {node.name: node.op_type for node in graph.nodes}
    found.counts, found.prefill_chunk = plans.footprint().as_dict(), plans.chunk
    for op_type, route in sorted({(types[node], c.route) for plan in plans.plans for node, c in plan.choices.items()}):
        found.routes.setdefault(op_type, []).append(route)
    if budget:
        found.fits = total <= budget
        found.longest_context = longest_context(
            lambda n: budget_planner.usual(n).footprint().total, budget, limit, {found.context: total}
        )
    return found
