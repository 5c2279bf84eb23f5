"""`Generator`: token ids in, token ids out."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.backends.devices import open_device
from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.constants import Constants
from runtime.execution.interrupts import keeps_interrupts
from runtime.execution.locked_stream import LockedStream
from runtime.execution.profiling import Profile
from runtime.generation import arguments, settings
from runtime.generation.budget import BudgetPlanner
from runtime.generation.plans import StepPlans, token_shape, usual_chunk
from runtime.generation.request import Request
from runtime.generation.resident import ResidentEngine
from runtime.generation.sampling import Sampling
from runtime.generation.stepping import SteppingEngine
from runtime.graph.interface import Interface
from runtime.graph.loading import load, model_path
from runtime.ops.independence import with_independence
from runtime.plan.integers import for_generation
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.session.executor import open_executor
from runtime.session.options import resolve_options

_KEPT_ENGINES = 2


class Generator:
    """Generates from a model that `compiler.optimize` wrote. One generation runs at a time.

    Any thread may call it. A batch runs to its end while other calls wait; a stream is ended by a later call.

    Args:
        model: The model's file or folder. End tokens are read from the generation files beside it.
        backend: `cuda`, `webgpu`, `webgpu:ADAPTER`, `cpu`, or `auto` for the best that is present.
        max_context: The most tokens, prompt included, for which memory is set aside. The model's own limit also holds.
        strict: Raise where a GPU backend would compute a node on the host.
        adapter_limits: Lowers a WebGPU adapter's `bindings`, `binding_bytes`, `float16`, `int64` or `subgroups`.
        routes: Routes to pin, such as `{"gqa": "generic"}`. They override the model's own pins.
        memory_budget: The most device memory to allocate, in bytes or like `"8GiB"`.
    """

    @keeps_interrupts
    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        max_context: int = 4096,
        *,
        strict: bool = False,
        adapter_limits: Mapping[str, int] | None = None,
        routes: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
    ) -> None:
        self._asked_context = arguments.whole("max_context", max_context, 1)
        self._device = open_device(backend, adapter_limits)
        self._graph = Graph(load(model))
        interface = with_independence(self._graph.model, Interface.read(self._graph.model))
        assert interface.independence is not None
        self._interface = interface
        self._independence = interface.independence
        self._takes_one_token = token_shape(interface)[1] == 1
        options = resolve_options(self._graph, self._device, strict=strict, routes=routes, memory_budget=memory_budget)
        if options.target is not None:
            options = replace(options, target=for_generation(self._graph, interface, options.target))
        self._options = options
        self._budget = options.budget
        self._context = min(self._asked_context, interface.max_context or self._asked_context)
        path = model_path(model)
        self._end_tokens = settings.end_tokens(path) if path else frozenset()
        self._constants = Constants(self._device) if self._device else None
        self._fallback: str | None = None
        self._engines: list[ResidentEngine] = []
        self._stepping: SteppingEngine | None = None
        self._last: ResidentEngine | SteppingEngine | None = None
        self._lock = threading.RLock()  # held for one step of a stream, or for all of a batch
        self._turn = object()  # stands for the call whose state the engines hold
        if self._budget:  # so that one which is too small is refused at once
            self._engine(1, StepPlans.complete)

    def generate(
        self,
        prompt: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Stream new tokens, up to and including an end token.

        Args:
            prompt: Token ids.
            max_new_tokens: By default 256, or what the context has room for.
            temperature: 0 is greedy.
            top_k: Sample among this many of the likeliest tokens; 0 is no limit.
            top_p: Sample among the fewest likeliest tokens that have this much probability.
            seed: Makes sampling repeatable.
            end_tokens: Replaces those of the generation files; `()` never stops early.
        """
        prompts, steps = self._checked([prompt], max_new_tokens)
        request = _request(prompts, _seeds(seed, 1), steps, Sampling(temperature, top_k, top_p))
        return LockedStream((tokens[0] for tokens in self._run(request, self._ends(end_tokens))), self._lock)

    @keeps_interrupts
    def generate_batch(
        self,
        prompts: Iterable[Iterable[int]],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
    ) -> list[list[int]]:
        """For each prompt, what `generate` gives for it alone."""
        checked, steps = self._checked(prompts, max_new_tokens)
        sampling = Sampling(temperature, top_k, top_p)
        seeds = _seeds(seed, len(checked))
        ends = self._ends(end_tokens)
        groups = defaultdict(list)
        for index, prompt in enumerate(checked):
            if not self._independence.batch.holds:
                groups[index].append(index)
            elif self._interface.honours_padding:
                groups[0].append(index)
            else:
                groups[len(prompt)].append(index)
        results: list[list[int]] = [[] for _ in checked]
        with self._lock:
            for members in groups.values():
                request = _request([checked[i] for i in members], seeds[members], steps, sampling)
                for tokens in self._run(request, ends):
                    for row, token in tokens.items():
                        results[members[row]].append(token)
        return results

    @keeps_interrupts
    def report(self) -> dict[str, Any]:
        """As `InferenceSession.report`, on the last step, with the reason for each slower way that is taken.

        `fallback` says why state passes through the host, `not_chunked` why a prompt goes through in one call,
        `not_batched` why requests run apart, and `not_padded` why only prompts of equal length share a batch.
        """
        with self._lock:
            engine = self._last or self._engine(1, lambda plans: plans.for_request(1, 1))
            report: dict[str, Any] = engine.report() | {"fallback": self._fallback} | self._interface.restrictions()
            report["device_bytes"] += sum(other.size for other in self._engines if other is not engine)
        return report

    def _profile(self, length: int, total: int) -> Profile:
        with self._lock:
            if not isinstance(self._last, ResidentEngine):
                raise BackendError(
                    "only steps that stay on a cuda or webgpu device can be profiled; try `runtime run --profile`"
                )
            self._turn = object()
            return self._last.profile(length, total)

    def _steps(self, prompts: list[list[int]], steps: int) -> Iterator[dict[int, int]]:
        """A greedy batch, step by step, for the benchmarks."""
        request = _request(prompts, _seeds(0, len(prompts)), steps, Sampling(0.0))
        return LockedStream(self._run(request, frozenset()), self._lock)

    def _ends(self, end_tokens: Collection[int] | None) -> frozenset[int]:
        return self._end_tokens if end_tokens is None else arguments.end_tokens(end_tokens)

    def _checked(self, prompts: Iterable[Iterable[int]], max_new_tokens: int | None) -> tuple[list[np.ndarray], int]:
        try:
            lists = [arguments.token_ids(prompt, self._interface.vocabulary) for prompt in prompts]
        except TypeError as error:
            raise FeedError(arguments.NOT_TOKEN_IDS) from error
        longest = max(map(len, lists), default=0)
        if max_new_tokens is None:
            max_new_tokens = arguments.usual_new_tokens(self._context - longest)
        is_own_limit = self._context == self._interface.max_context
        return lists, arguments.new_tokens(longest, max_new_tokens, context=self._context, is_own_limit=is_own_limit)

    def _engine(
        self, batch: int, plan: Callable[[StepPlans], object], min_chunk: int = 1
    ) -> ResidentEngine | SteppingEngine:
        """`plan` plans the steps that are needed first. Under a budget all are planned, and one engine is kept."""
        target = self._options.target
        if self._constants is not None and target is not None and self._fallback is None:
            engine = next((engine for engine in self._engines if engine.plans.batch == batch), None)
            others = [other for other in self._engines if other is not engine]
            if engine is not None and engine.plans.chunk < min_chunk:
                engine = None
            self._engines = [] if self._budget else others[1 - _KEPT_ENGINES :]
            self._last = None
            try:
                if engine is None:
                    budget_planner = BudgetPlanner(self._graph, self._interface, target, batch, min_chunk)
                    plans = (
                        budget_planner.within(self._context, self._budget)
                        if self._budget
                        else budget_planner.usual(self._context, plan)
                    )
                    engine = ResidentEngine(plans, self._constants)
                self._engines.append(engine)
                return engine
            except Unsupported as reason:
                self._fallback = str(reason)
                self._constants = None
        if self._stepping is None:
            executor = open_executor(self._graph, self._device, self._options)
            chunk = usual_chunk(
                self._interface, self._device.target.backend if self._device else "cpu", 1, self._context
            )
            self._stepping = SteppingEngine(self._graph.model, self._interface, executor, chunk)
        return self._stepping

    def _run(self, request: Request, ends: frozenset[int]) -> Iterator[dict[int, int]]:
        """Each step's token for every row that has not ended. It must be advanced under the lock."""
        turn = self._turn = object()
        running = set(range(len(request.tokens)))
        if not request.steps:
            return
        try:
            for tokens in self._with_refills(request):
                if any(tokens[row] < 0 for row in running):
                    raise ModelError(
                        "the model's logits are not finite; if it is in float16, export it in bfloat16 or float32"
                    )
                yield {row: tokens[row] for row in running}
                running = {row for row in running if tokens[row] not in ends}
                if not running:
                    return
                if self._turn is not turn:
                    raise FeedError("a later call has taken over this generator; use one Generator for each stream")
        except Unsupported as reason:
            raise BackendError(f"this step cannot run on the device: {reason}; use the cpu backend") from None

    def _with_refills(self, request: Request) -> Iterator[list[int]]:
        """Each step's tokens. Beyond a switch the cache is out of date, so all tokens so far become the prompt."""
        while request.steps:
            length = request.tokens.shape[1]
            to_switches = [switch + 1 - length for switch in self._independence.switches if switch >= length]
            generated = []
            for tokens in self._start(replace(request, steps=min([request.steps, *to_switches]))):
                generated.append(tokens)
                yield tokens
            so_far = np.column_stack([request.tokens, *generated]).clip(0)  # a row that has ended may hold -1
            request = replace(request, tokens=so_far, steps=request.steps - len(generated))

    def _start(self, request: Request) -> Iterator[list[int]]:
        batch, length = request.tokens.shape
        min_chunk = 1 if self._takes_one_token else self._independence.shortest_first_call(length)
        self._last = self._engine(
            batch, lambda plans: plans.for_request(length, request.steps, **request.kind), min_chunk
        )
        return self._last.run(replace(request, min_chunk=min_chunk))


def _seeds(seed: int | None, count: int) -> np.ndarray:
    return np.array([arguments.seed(seed) for _ in range(count)], np.int64)


def _request(prompts: Sequence[Any], seeds: np.ndarray, steps: int, sampling: Sampling) -> Request:
    pads = np.array([max(map(len, prompts)) - len(prompt) for prompt in prompts])
    tokens = np.stack([np.concatenate([np.zeros(pad, np.int64), ids]) for pad, ids in zip(pads, prompts, strict=True)])
    return Request(tokens, pads, seeds, steps, sampling)
