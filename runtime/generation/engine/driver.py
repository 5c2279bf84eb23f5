"""Takes a `Generator`'s requests through the engine's stepper, on the caller's thread. It is not a stable interface."""

from __future__ import annotations

import threading
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from runtime.backends.base import Device
from runtime.errors import BackendError, FeedError
from runtime.execution.constants import Constants
from runtime.execution.locked_stream import LockedStream
from runtime.execution.profiling import Profile
from runtime.generation import arguments
from runtime.generation.engine.device_model import DeviceModel
from runtime.generation.engine.host_model import HostModel
from runtime.generation.engine.limits import Limits, calls_of
from runtime.generation.engine.model import Job, Model
from runtime.generation.engine.reply import Channel
from runtime.generation.engine.scheduler import Scheduler
from runtime.generation.engine.speculation import Speculation
from runtime.generation.engine.stepper import Stepper
from runtime.generation.engine.table import MAX_REQUESTS
from runtime.generation.engine.whole_contexts import ContextSizer, plan_batch
from runtime.generation.sampling import Sampling
from runtime.graph.interface import Interface
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.session.executor import Executor, open_executor
from runtime.session.options import RunOptions

NOT_PROFILED = "only steps that stay on a cuda or webgpu device can be profiled; try `runtime run --profile`"
_KEPT_MODELS = 2


@dataclass
class Batch:
    """The requests of one call."""

    prompts: Sequence[Sequence[int]]
    new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    end_tokens: frozenset[int] = frozenset()
    channels: list[Channel] = field(init=False)  # to which each prompt's new tokens go

    def __post_init__(self) -> None:
        if self.seed is not None:
            self.seed = arguments.seed(self.seed)
        self.channels = [Channel() for _ in self.prompts]

    def jobs(self, padded_length: int) -> list[Job]:
        """The shortest first, so that those which share a pass are alike."""
        jobs = []
        for prompt, channel in sorted(zip(self.prompts, self.channels, strict=True), key=lambda each: len(each[0])):
            padding = max(padded_length - len(prompt), 0)
            job = Job(
                tokens=array("i", [0]) * padding + array("i", prompt),
                padding=padding,
                max_new_tokens=self.new_tokens,
                sampling=self.sampling,
                seed=arguments.seed(self.seed),
                end_tokens=self.end_tokens,
                channel=channel,
            )
            jobs.append(job)
        return jobs


class Driver:
    """Each batch has a scheduler of its own, so one that is interrupted or dropped leaves nothing to clean up."""

    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        device: Device | None,
        options: RunOptions,
        context: int,
        speculation: Speculation,
    ) -> None:
        self.device = device
        self.options = options
        self.model: Model | None = None  # that of the last batch
        self.speculation = speculation
        self._graph = graph
        self._interface = interface
        self._calls = calls_of(interface)
        self._context = context
        self._constants = Constants(device) if device else None
        self._executor: Executor | None = None
        self._fallback: str | None = None  # why state passes through the host
        self._kept: dict[int, DeviceModel] = {}  # by the size of their batch, the least recently used first
        self._lock = threading.RLock()  # held for one token of a stream, or for all of a batch
        self._turn = object()  # stands for the batch whose state the model holds
        if options.budget:  # so that one which is too small is refused at once
            self._open([1], 1)

    def stream(self, batch: Batch) -> Iterator[int]:
        """The tokens of the longest prompt, each computed when it is asked for."""
        return LockedStream(self._tokens(batch), self._lock)

    def complete(self, batch: Batch) -> list[list[int]]:
        with self._lock:
            for _ in self._tokens(batch):
                pass
        return [channel.tokens for channel in batch.channels]

    def _tokens(self, batch: Batch) -> Iterator[int]:
        """It must be advanced under the lock."""
        if not batch.prompts:
            return
        turn = self._turn = object()
        if not batch.new_tokens:
            return
        stepper, jobs = self._start(batch)
        tokens = jobs[-1].channel.tokens
        given = 0
        for job in jobs:
            while not job.ended:
                if self._turn is not turn:
                    raise FeedError("a later call has taken over this generator; use one Generator for each stream")
                assert self.model is not None
                stepper.step(self.model)
                while given < len(tokens):
                    given += 1
                    yield tokens[given - 1]
            if isinstance(job.channel.outcome, BaseException):
                raise job.channel.outcome

    def _start(self, batch: Batch) -> tuple[Stepper, list[Job]]:
        """A call through the host needs rows of equal length, so there they are padded if that changes nothing."""
        lengths = list(map(len, batch.prompts))
        model = self._open(lengths, batch.new_tokens)
        if isinstance(model, DeviceModel):
            try:
                model.load(plan_batch(model.blueprint, set(lengths), batch.new_tokens))  # so decoding compiles nothing
            except Unsupported as reason:
                raise BackendError(f"this step cannot run on the device: {reason}; use the cpu backend") from None
        is_padded = isinstance(model, HostModel) and self._interface.honours_padding and self._calls.batch.holds
        jobs = batch.jobs(max(lengths) if is_padded else 0)
        stepper = Stepper(Scheduler(model.capacity, self._calls, prompts_first=len(jobs) > 1), self.speculation)
        for job in jobs:
            stepper.accept(job)
        return stepper, jobs

    def _open(self, lengths: list[int], new_tokens: int) -> Model:
        """Make ready a model for prompts of these lengths."""
        self.model = None
        size = self._batch_size(lengths)
        if self._constants is not None:
            try:
                self.model = self._on_device(self._constants, size, set(lengths), new_tokens)
            except Unsupported as reason:
                self._fallback = str(reason)
                self._constants = None
                self._kept = {}
        self.model = self.model or self._on_host(size)
        self.speculation.start_over(self.model)
        return self.model

    def _batch_size(self, lengths: list[int]) -> int:
        """The most prompts that get a context at once."""
        if not self._calls.batch.holds:
            return 1
        return len(lengths) if self._interface.honours_padding else max(Counter(lengths).values())

    def _on_device(self, constants: Constants, size: int, lengths: Collection[int], new_tokens: int) -> DeviceModel:
        """Under a budget all passes are planned, and one model is kept. Otherwise only those of these prompts are."""
        budget = self.options.budget
        longest_call = max(lengths) + new_tokens - 1 if self._calls.chunks.holds else max(lengths)
        min_chunk = self._calls.shortest_first_call(longest_call)
        model = self._kept.pop(size, None)
        self._kept = {} if budget else dict(list(self._kept.items())[1 - _KEPT_MODELS :])
        if model is None or model.capacity.chunk < min_chunk:
            assert self.options.target is not None
            sizer = ContextSizer(
                self._graph, self._interface, self.options.target, size, min_chunk, verifies=self.speculation.is_wanted
            )
            plan = partial(plan_batch, lengths=lengths, new_tokens=new_tokens)
            blueprint = sizer.within(self._context, budget) if budget else sizer.usual(self._context, plan)
            model = DeviceModel(constants, blueprint)
        self._kept[size] = model
        return model

    def _on_host(self, size: int) -> HostModel:
        if self._executor is None:
            self._executor = open_executor(self._graph, self.device, self.options)
        limits = Limits(
            context=self._context,
            requests=min(size, MAX_REQUESTS),
            whole_contexts=True,
            verifies=self.speculation.is_wanted,
        )
        backend = self.device.target.backend if self.device else "cpu"
        return HostModel(self._graph, self._interface, self._executor, limits, backend=backend)

    def report(self) -> dict[str, Any]:
        with self._lock:
            model = self.model or self._open([1], 1)
            report: dict[str, Any] = model.report() | {"fallback": self._fallback} | self._interface.restrictions()
            if isinstance(model, DeviceModel):
                report["not_batched"] = report["not_batched"] or model.blueprint.not_batched
            report["device_bytes"] += sum(other.size for other in self._kept.values() if other is not model)
            return self.speculation.added_to(report)

    def last_logits(self) -> np.ndarray:
        """Those of the pass that was launched last, as `[requests, vocabulary]`, from the shortest prompt on."""
        with self._lock:
            assert self.model is not None, "nothing has been generated"
            return self.model.last_logits()

    def profile(self, *, prompt_length: int, total_length: int) -> Profile:
        """Time a prompt's first chunk, and the decode step that ends at `total_length`. It ends a stream."""
        with self._lock:
            if not isinstance(self.model, DeviceModel):
                raise BackendError(NOT_PROFILED)
            self._turn = object()
            return self.model.profile(prompt_length, total_length)
