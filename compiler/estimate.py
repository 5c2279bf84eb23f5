"""The device memory that `Generator` or `Engine` will allocate. It is planned with no device and no weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runtime.backends.described import described
from runtime.backends.devices import open_device
from runtime.backends.names import backend_named
from runtime.errors import BackendError, FeedError
from runtime.generation.engine.blueprint import draw_up
from runtime.generation.engine.limits import USUAL_REQUESTS, Limits, token_shape
from runtime.generation.engine.table import MAX_REQUESTS
from runtime.generation.engine.whole_contexts import ContextSizer, longest_context
from runtime.graph.interface import BATCH, Interface, lengths, port_shape
from runtime.graph.loading import load
from runtime.graph.weight_data import weights
from runtime.io.sizes import shown_size
from runtime.ops.independence import with_independence
from runtime.ops.routing import Target
from runtime.plan.integers import for_generation
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.plan import Plan
from runtime.session.options import pinned

PARTS = ("weights", "state", "activations", "workspace", "total")
_AMPLE_BYTES = 1 << 50
_LONGEST = 1 << 22  # tokens: where the search ends for a model that has no limit of its own


@dataclass(frozen=True)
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
    cache_tokens: int | None = None  # given if it is of an `Engine`, whose `max_requests` is then in `batch`

    def as_json(self) -> dict[str, Any]:
        return {**self.counts, **{name: value for name, value in vars(self).items() if name != "counts"}}

    def lines(self) -> Iterator[str]:
        chunk = f", prompts in chunks of {self.prefill_chunk}" if self.prefill_chunk else ""
        work = f"batch {self.batch}"
        if self.cache_tokens:
            work = f"a cache of {self.cache_tokens} tokens for {self.batch} requests"
        yield f"{self.backend} ({self.device}), {work}, context {self.context}{chunk}"
        yield from (f"  {part:12}{shown_size(self.counts[part]):>12}" for part in PARTS)
        yield from (f"{op_type}: {', '.join(names)}" for op_type, names in self.routes.items())
        if self.unknown:
            yield f"not all is known: {self.unknown}"
        if self.fits is not None:
            yield self._budget_line()

    def _budget_line(self) -> str:
        verdict = f"it {'fits' if self.fits else 'does not fit'} in {shown_size(self.budget)}"
        if self.unknown or self.cache_tokens:
            return verdict
        if self.longest_context:
            return f"{verdict}; the longest context that fits is {self.longest_context}"
        return f"{verdict}; no context does"


def estimate(
    path: Path,
    *,
    backend: str,
    device: str | None,
    batch: int,
    context: int,
    budget: int | None,
    routes: Mapping[str, str],
    cache_tokens: int | None = None,
    requests: int | None = None,
) -> Estimate:
    """With `cache_tokens`, it is that of an `Engine`."""
    _check_engine_flags(batch, cache_tokens, requests)
    if batch < 1 or not 1 <= context <= _LONGEST:
        raise FeedError(f"--batch must be at least 1, and --context from 1 to {_LONGEST}")
    model = load(path, need_weights=False)
    name, target = _target(backend, device)
    graph = Graph.to_run(model, on_device=target is not None)  # first, as it names what is wrong with a damaged model
    interface = Interface.read(model)
    if token_shape(interface)[0] != BATCH:  # such a model's requests run one after another
        batch = 1
    context = min(context, _context_limit(interface))
    backend = target.backend if target else "cpu"
    if cache_tokens:
        batch = requests or USUAL_REQUESTS[backend]
    request = Estimate(backend, name, batch, context, budget=budget, cache_tokens=cache_tokens)
    if target is None:
        return _unplanned(request, graph, interface, "onnxruntime allocates as it goes")
    try:
        target = for_generation(graph, interface, pinned(graph, target, routes))
        interface = with_independence(graph.model, interface)
        if cache_tokens:
            return _of_engine(request, graph, interface, target)
        sizer = ContextSizer(graph, interface, target, batch)
        blueprint = sizer.usual(context)
    except Unsupported as reason:
        return _unplanned(request, graph, interface, f"state passes through the host, because {reason}")
    footprint = blueprint.footprint()
    chunk = blueprint.capacity.chunk
    found = replace(request, counts=footprint.as_dict(), prefill_chunk=chunk, routes=_routes(graph, blueprint.plans))
    if not budget:
        return found

    def total_bytes(length: int) -> int:
        return sizer.usual(length).footprint().total

    longest = longest_context(total_bytes, budget, _context_limit(interface), {context: footprint.total})
    return replace(found, fits=footprint.total <= budget, longest_context=longest)


def _check_engine_flags(batch: int, cache_tokens: int | None, requests: int | None) -> None:
    if cache_tokens is None and requests is not None:
        raise FeedError("--requests is for an Engine, so it needs --cache-tokens; for a Generator, use --batch")
    if cache_tokens is not None and (cache_tokens < 1 or batch != 1):
        raise FeedError("--cache-tokens must be at least 1, and goes with --requests, not with --batch")
    if requests is not None and not 1 <= requests <= MAX_REQUESTS:
        raise FeedError(f"--requests must be from 1 to {MAX_REQUESTS}")


def _of_engine(request: Estimate, graph: Graph, interface: Interface, target: Target) -> Estimate:
    """A CUDA card tells the engine how much memory is free, and is taken to have enough."""
    free_bytes = _AMPLE_BYTES if target.backend == "cuda" else None
    limits = Limits(
        context=request.context, requests=request.batch, cache_tokens=request.cache_tokens, free_bytes=free_bytes
    )
    blueprint = draw_up(graph, interface, target, limits)
    footprint = blueprint.footprint()
    return replace(
        request,
        batch=blueprint.capacity.slots,
        cache_tokens=blueprint.capacity.cache_tokens,
        counts=footprint.as_dict(),
        prefill_chunk=blueprint.capacity.chunk,
        routes=_routes(graph, blueprint.plans),
        fits=footprint.total <= request.budget if request.budget else None,
    )


def _context_limit(interface: Interface) -> int:
    return min(interface.max_context or _LONGEST, _LONGEST)


def _target(backend: str, description: str | None) -> tuple[str, Target | None]:
    """The device's name, and what to plan for. On the CPU nothing is planned."""
    backend = backend_named(backend)
    if backend == "cpu":
        return "onnxruntime", None
    if description is None:
        try:
            device = open_device(backend)
            return (device.name, device.target) if device else ("onnxruntime", None)
        except BackendError:
            if ":" in backend:  # an adapter that is asked for must be there
                raise
    name, target = described(backend.partition(":")[0], description or "")
    return f"{'described' if description else 'none is present, so'} as {name}", target


def _routes(graph: Graph, plans: list[Plan]) -> dict[str, list[str]]:
    """The routes that any step takes, by op type."""
    op_types = {node.name: node.op_type for node in graph.nodes}
    taken = {(op_types[node], choice.route) for plan in plans for node, choice in plan.choices.items()}
    routes: dict[str, list[str]] = {}
    for op_type, route in sorted(taken):
        routes.setdefault(op_type, []).append(route)
    return routes


def _unplanned(request: Estimate, graph: Graph, interface: Interface, reason: str) -> Estimate:
    """Without a plan, only the weights and the state are known, in the model's own types."""
    sizes = lengths(request.batch, 0, request.context)
    if request.cache_tokens:
        sizes = lengths(1, 0, request.cache_tokens)
    state = 0
    for value in graph.model.graph.inputs:
        if value.name in interface.state and value.dtype:
            state += math.prod(port_shape(interface.inputs[value.name], sizes)) * value.dtype.bitwidth // 8
    stored = sum(value.const_value.nbytes for value in weights(graph.model) if value.const_value is not None)
    counts = dict.fromkeys(PARTS) | {"weights": stored, "state": state}
    fits = False if request.budget and stored + state > request.budget else None
    return replace(request, counts=counts, unknown=reason, fits=fits)
