"""`Generator`: token ids in, token ids out."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from runtime.backends.devices import open_device
from runtime.errors import FeedError
from runtime.execution.interrupts import keeps_interrupts
from runtime.generation import arguments, settings
from runtime.generation.engine.driver import Batch, Driver
from runtime.generation.engine.limits import Limits
from runtime.generation.engine.opening import DraftSource, Source, open_speculation
from runtime.generation.sampling import Sampling
from runtime.graph.loading import ModelSource
from runtime.plan.integers import for_generation
from runtime.session.options import resolve_options


class Generator:
    """Generates from a model that `compiler.optimize` wrote. One generation runs at a time.

    Any thread may call it. A batch runs to its end while other calls wait; a stream is ended by a later call.

    Args:
        model: The model's file or folder. End tokens are read from the generation files beside it.
        backend: `cuda`, `webgpu`, `webgpu:ADAPTER`, `cpu`, or `auto` for the best that is present.
        max_context: The most tokens, prompt included, for which memory is set aside. The model's own limit also holds.
        strict: Raise where a GPU backend would compute a node on the host.
        adapter_limits: Lowers a WebGPU adapter's `bindings`, `binding_bytes`, `buffer_bytes`, `shared_bytes`,
            `float16`, `int64` or `subgroups`.
        routes: Routes to pin, such as `{"gqa": "generic"}`. They override the model's own pins.
        memory_budget: The most device memory to allocate, in bytes or like `"8GiB"`.
        draft: As for `Engine`.
    """

    @keeps_interrupts
    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        max_context: int = 4096,
        *,
        strict: bool = False,
        adapter_limits: Mapping[str, int] | None = None,
        routes: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
        draft: DraftSource | None = None,
    ) -> None:
        context = arguments.whole("max_context", max_context, 1)
        device = open_device(backend, adapter_limits)
        source = Source.read(model, device)
        graph, interface, path = source
        options = resolve_options(graph, device, strict=strict, routes=routes, memory_budget=memory_budget)
        if options.target is not None:
            options = replace(options, target=for_generation(graph, interface, options.target))
        self._interface = interface
        self._context = source.context(context)
        self._end_tokens = settings.end_tokens(path) if path else frozenset()
        limits = Limits(context=self._context, requests=1, budget=options.budget)
        speculation = open_speculation(draft, source, device, options, limits)
        options = replace(options, budget=speculation.budget_left(options.budget))
        with speculation.sharing_memory():  # `driver` is not a stable interface
            self.driver = Driver(graph, interface, device, options, self._context, speculation)

    def generate(
        self,
        prompt: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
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
            min_p, repetition_penalty, presence_penalty, frequency_penalty, logit_bias: As for `Engine.submit`.
            seed: Makes sampling repeatable.
            end_tokens: Replaces those of the generation files; `()` never stops early.
        """
        prompts, steps = self._checked([prompt], max_new_tokens)
        sampling = Sampling(
            temperature,
            top_k,
            top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias={} if logit_bias is None else logit_bias,
        )
        if self._interface.vocabulary is not None:
            sampling.check_vocabulary(self._interface.vocabulary)
        return self.driver.stream(Batch(prompts, steps, sampling, seed, self._ends(end_tokens)))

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
        return self.driver.complete(Batch(checked, steps, sampling, seed, self._ends(end_tokens)))

    @keeps_interrupts
    def report(self) -> dict[str, Any]:
        """As `InferenceSession.report`, on the last step, with the reason for each slower way that is taken.

        `fallback` says why state passes through the host, `not_chunked` why a prompt goes through in one call,
        `not_batched` why requests run apart, and `not_padded` why only as many run at once as have equal length.
        `drafted` counts the drafts that the model has scored, and `accepted` those that it has kept.
        `not_drafted` says why it cannot score any, and `draft_fallback` is the draft model's `fallback`.
        """
        return self.driver.report()

    def _ends(self, end_tokens: Collection[int] | None) -> frozenset[int]:
        return self._end_tokens if end_tokens is None else arguments.end_tokens(end_tokens)

    def _checked(self, prompts: Iterable[Iterable[int]], max_new_tokens: int | None) -> tuple[list[array[int]], int]:
        try:
            lists = [arguments.token_ids(prompt, self._interface.vocabulary) for prompt in prompts]
        except TypeError as error:
            raise FeedError(arguments.NOT_TOKEN_IDS) from error
        longest = max(map(len, lists), default=0)
        if max_new_tokens is None:
            max_new_tokens = arguments.usual_new_tokens(self._context - longest)
        is_own_limit = self._context == self._interface.max_context
        return lists, arguments.new_tokens(longest, max_new_tokens, context=self._context, is_own_limit=is_own_limit)
