"""`Engine`: many requests at once, from any thread, on one copy of the weights."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

from runtime.backends.devices import open_device
from runtime.errors import FeedError
from runtime.execution.interrupts import keeps_interrupts
from runtime.generation import arguments, settings
from runtime.generation.engine.limits import USUAL_REQUESTS, Limits, calls_of
from runtime.generation.engine.model import Job, TokenFilter
from runtime.generation.engine.opening import DraftSource, Source, open_model, open_speculation
from runtime.generation.engine.prompts import Prompts, PromptSource
from runtime.generation.engine.reply import Channel, Reply
from runtime.generation.engine.scheduler import Scheduler
from runtime.generation.engine.stepper import Stepper
from runtime.generation.engine.table import MAX_REQUESTS
from runtime.generation.engine.worker import Worker
from runtime.generation.sampling import Sampling
from runtime.generation.text.tools import checked_tools
from runtime.session.options import resolve_options


class Engine:
    """Generates for many requests at once from a model that `compiler.optimize` wrote. Any thread may call it.

    It is ready, with its memory allocated and its kernels compiled, when the constructor returns. Close it, or use it
    in a `with` statement.

    Args:
        model: The model's file or folder. The defaults of `submit` are read from the generation files beside it.
        backend: `cuda`, `webgpu`, `webgpu:ADAPTER`, `cpu`, or `auto` for the best that is present.
        max_context: The most tokens of one request, prompt included. The model's own limit also holds.
        cache_tokens: The size of the KV cache that all requests share. By default it follows from the memory.
        memory_budget: The most device memory to allocate, in bytes or like `"8GiB"`.
        draft: Guesses tokens, of which the model then verifies several in one pass. The output stays the same.
            It is `"ngram"`, the path of a smaller model with the same vocabulary, or a function.
        max_requests: The most that run at once, up to 256. Others wait.
        strict: Raise where a GPU backend would compute a node on the host.
        adapter_limits: Lowers a WebGPU adapter's `bindings`, `binding_bytes`, `buffer_bytes`, `shared_bytes`,
            `float16`, `int64` or `subgroups`.
        routes: Routes to pin, such as `{"gqa": "generic"}`. They override the model's own pins.
    """

    @keeps_interrupts
    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        max_context: int = 4096,
        cache_tokens: int | None = None,
        memory_budget: int | str | None = None,
        draft: DraftSource | None = None,
        *,
        max_requests: int | None = None,
        strict: bool = False,
        adapter_limits: Mapping[str, int] | None = None,
        routes: Mapping[str, str] | None = None,
    ) -> None:
        self._asked_context = arguments.whole("max_context", max_context, 1)
        if cache_tokens is not None:
            cache_tokens = arguments.whole("cache_tokens", cache_tokens, 1)
        if max_requests is not None and arguments.whole("max_requests", max_requests, 1) > MAX_REQUESTS:
            raise FeedError(f"max_requests can be at most {MAX_REQUESTS}, not {max_requests}; further requests wait")
        device = open_device(backend, adapter_limits)
        source = Source.read(model, device)
        graph, self._interface, path = source
        options = resolve_options(graph, device, strict=strict, routes=routes, memory_budget=memory_budget)
        self._end_tokens = settings.end_tokens(path) if path else frozenset()
        self._sampling = settings.sampling(path) if path else Sampling()
        self._usual_new_tokens = settings.max_new_tokens(path) if path else None
        limits = Limits(
            context=source.context(self._asked_context),
            requests=int(max_requests or USUAL_REQUESTS[device.target.backend if device else "cpu"]),
            cache_tokens=cache_tokens,
            budget=options.budget,
            free_bytes=device.free_bytes() if device else None,
        )
        speculation = open_speculation(draft, source, device, options, limits)
        options = replace(options, budget=speculation.budget_left(options.budget))
        limits = replace(
            limits,
            budget=options.budget,
            free_bytes=speculation.budget_left(limits.free_bytes),
            verifies=speculation.is_wanted,
        )
        with speculation.sharing_memory():
            opened, self._fallback = open_model(source, device, options, limits)
        speculation.start_over(opened)
        self._capacity = opened.capacity
        self._context = opened.context
        self._vocabulary = opened.vocabulary
        self._prompts = Prompts(path, vocabulary=self._interface.vocabulary, logits=opened.vocabulary)
        if self._prompts.text is not None:
            self._end_tokens |= self._prompts.text.end_tokens
        self._worker = Worker(opened, Stepper(Scheduler(opened.capacity, calls_of(self._interface)), speculation))
        self._finalizer = weakref.finalize(self, self._worker.stop)

    def submit(
        self,
        prompt: PromptSource,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
        logprobs: int | None = None,
        allowed_tokens: TokenFilter | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        fill_context: bool = False,
    ) -> Reply:
        """Start a request, and return at once. A setting that is not given comes from the generation files.

        A request that is not valid, or that could not fit even alone, is refused here with a `ValueError`.

        Args:
            prompt: Token ids, text to go on with, or chat messages in OpenAI's shape.
            max_new_tokens: By default that of the generation files, or else 256, as far as there is room.
            temperature: 0 is greedy.
            top_k: Sample among this many of the likeliest tokens; 0 is no limit.
            top_p: Sample among the fewest likeliest tokens that have this much probability.
            min_p: Sample among the tokens that have at least this share of the likeliest one's probability.
            repetition_penalty: Divides a positive logit, and multiplies a negative one, of each token so far.
            presence_penalty: Comes off the logit of each token that has been generated.
            frequency_penalty: Comes off it for each time that it has been.
            logit_bias: Is added to the logits of these tokens. `-inf` bans one.
            seed: Makes sampling repeatable, whatever other requests there are.
            end_tokens: Replaces those of the generation files; `()` never stops early.
            logprobs: Report each token's log-probability, and those of this many of the likeliest, up to 20.
            allowed_tokens: Is given the new tokens so far, and returns a boolean for each token of the vocabulary.
                It is called on the engine's thread, so it must be quick, and must not wait for a reply.
            stop: The answer ends before the first of these strings.
            json_schema: The answer is JSON that meets this schema. Reasoning before it is free.
            tools: The functions that the model may call, in OpenAI's shape.
            tool_choice: `auto`, `none`, `required`, or `{"type": "function", "function": {"name": ...}}`.
            parallel_tool_calls: If it is false, the reply has at most one call.
            fill_context: Without `max_new_tokens`, the reply may take all the room that the prompt leaves.
        """
        given = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "logit_bias": logit_bias,
            "logprobs": logprobs,
        }
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        sampling = replace(self._sampling, **changes) if changes else self._sampling
        if self._vocabulary is not None:
            sampling.check_vocabulary(self._vocabulary)
        if allowed_tokens is not None and not callable(allowed_tokens):
            raise FeedError(f"allowed_tokens must be a function, not a {type(allowed_tokens).__name__}")
        callable_tools = checked_tools(tools, tool_choice, is_single=not parallel_tool_calls)
        encoded = self._prompts.encode(prompt, callable_tools)
        if fill_context and max_new_tokens is None:
            max_new_tokens = max(self.max_context - len(encoded.tokens), 1)
        count = self._new_tokens(len(encoded.tokens), max_new_tokens)
        ends = self._end_tokens if end_tokens is None else arguments.end_tokens(end_tokens)
        reader, grammar = self._prompts.reader_and_grammar(
            encoded, stop=stop, json_schema=json_schema, tools=callable_tools, end_tokens=ends
        )
        job = Job(
            tokens=encoded.tokens,
            max_new_tokens=count,
            runs_ahead=allowed_tokens is None and grammar is None,
            sampling=sampling,
            seed=arguments.seed(seed),
            end_tokens=ends,
            channel=Channel(reader),
            allowed_tokens=allowed_tokens,
            grammar=grammar,
            takes_drafts=allowed_tokens is None,  # which is not asked about tokens that may never come
        )
        reply = Reply(job.channel, self._worker, self)
        self._worker.submit(job)
        return reply

    @property
    def has_tokenizer(self) -> bool:
        """Without one, prompts must be token ids, and replies have no text."""
        return self._prompts.text is not None

    @property
    def max_context(self) -> int:
        """The most tokens of one request, prompt included, that the model and the cache have room for."""
        in_cache = [group.pages * self._capacity.page_tokens + 1 for group in self._capacity.groups if not group.window]
        return min([self._context, *in_cache])

    def tokenize(self, prompt: PromptSource, *, tools: Sequence[Mapping[str, Any]] | None = None) -> list[int]:
        """The token ids that `submit` makes of a prompt."""
        return self._prompts.encode(prompt, checked_tools(tools, "auto")).tokens.tolist()

    def token_bytes(self, token: int) -> bytes:
        """A token's share of a text in UTF-8, which may be part of a character. A special token gives its name."""
        [checked] = arguments.token_ids([token], self._vocabulary)
        return self._prompts.text_for("token_bytes").tokenizer.token_bytes(checked)

    def _new_tokens(self, prompt_length: int, asked: int | None) -> int:
        is_own_limit = self._context < self._asked_context or self._context == self._interface.max_context
        if asked is None:
            asked = arguments.usual_new_tokens(self.max_context - prompt_length, self._usual_new_tokens)
        count = arguments.new_tokens(prompt_length, asked, context=self._context, is_own_limit=is_own_limit)
        self._worker.stepper.scheduler.check_room(prompt_length, count)
        return count

    def report(self) -> dict[str, Any]:
        """As `Generator.report`, on the last pass through the model, and with these keys.

        `steps` counts the passes, and `preemptions` the times that a request had to give up its pages.
        `cache_tokens` is the size of the KV cache, and `cache_tokens_held` what unfinished requests hold of it.
        `page_tokens` is the size of a page, and `max_requests` how many can run at once.
        `requests_running` and `requests_waiting` say how many do, and how many wait.
        """
        scheduler = self._worker.stepper.scheduler
        return self._worker.stepper.speculation.added_to(self._worker.model_report()) | {
            "fallback": self._fallback,
            "not_chunked": self._interface.restrictions()["not_chunked"],
            "not_padded": None,
            "prefill_chunk": self._capacity.chunk,
            "steps": self._worker.stepper.steps,
            "preemptions": scheduler.preemptions,
            "cache_tokens": self._capacity.cache_tokens,
            "cache_tokens_held": scheduler.ledger.tokens_held,
            "page_tokens": self._capacity.page_tokens,
            "max_requests": self._capacity.slots,
            "requests_running": len(scheduler.running),
            "requests_waiting": len(scheduler.waiting),
        }

    def close(self) -> None:
        """Cancel the requests that have not ended, and free the engine's memory."""
        self._worker.stop()
        self._finalizer.detach()  # only now, so that the interpreter's exit still waits after Ctrl-C

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
