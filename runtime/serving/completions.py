"""`/v1/chat/completions` and `/v1/completions`: from a body to the engine's replies, and from those to the client."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from runtime.errors import BackendError, FeedError, TooLargeError
from runtime.generation.engine.engine import Engine
from runtime.generation.engine.reply import Completion, Reply
from runtime.generation.settings import sampling
from runtime.serving.admission import Admission
from runtime.serving.bodies import read_body
from runtime.serving.errors import ApiError, error_body, refusal
from runtime.serving.formats import ChatFormat, Format, TextFormat
from runtime.serving.metrics import EngineMetrics, Metrics
from runtime.serving.protocol import ChatBody, CompletionBody, GenerationBody, check_characters, check_messages
from runtime.serving.responses import Client, WhileConnected
from runtime.serving.service import Service
from runtime.serving.settings import Settings

# A write costs far more than a token in it. So that the engine keeps its share of the interpreter, a busy server makes
# no more than so many, each with all the tokens that have come meanwhile.
_EVENTS_PER_SECOND = 8000
_UNPACED_CHOICES = 32


@dataclass(frozen=True, kw_only=True)
class _Order:
    """A request whose body has been read."""

    body: GenerationBody
    prompts: Sequence[Any]
    prompt_field: str
    arguments: dict[str, Any]
    format: Format
    arrival: float


class Completions(Service):
    serves = "/v1/chat/completions and /v1/completions"

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._name = settings.name
        self._usual_temperature = sampling(settings.model).temperature or 1.0
        self._engine = Engine(
            settings.model, settings.backend, settings.max_context, None, settings.memory_budget, settings.draft
        )
        self._admission = Admission(self._engine.report()["max_requests"], settings.max_waiting)
        self._metrics = EngineMetrics(metrics, self._engine.report)
        self.context = self._engine.max_context

    def report(self) -> dict[str, Any]:
        return self._engine.report()

    def notes(self) -> list[str]:
        if self._engine.has_tokenizer:
            return []
        return ["there is no tokenizer.json beside the model, so prompts must be token ids and replies have no text"]

    def close(self) -> None:
        self._engine.close()

    async def chat(self, request: Request) -> Response:
        body = await read_body(request, ChatBody)
        check_messages(body.messages, self.context)
        return WhileConnected(partial(self._answer, self._order(body, [body.messages], "messages", ChatFormat)))

    async def complete(self, request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        check_characters("prompt", body.prompt, self.context)
        return WhileConnected(partial(self._answer, self._order(body, body.prompt, "prompt", TextFormat)))

    def _order(self, body: GenerationBody, prompts: Sequence[Any], field: str, kind: type[Format]) -> _Order:
        arguments = body.arguments()
        if arguments["temperature"] is None:
            arguments["temperature"] = self._usual_temperature
        return _Order(
            body=body,
            prompts=prompts,
            prompt_field=field,
            arguments=arguments,
            format=kind(self._name, self._token_bytes, n=body.n, streams_usage=body.stream_options.include_usage),
            arrival=time.perf_counter(),
        )

    def _token_bytes(self, token: int) -> bytes:
        return self._engine.token_bytes(token) if self._engine.has_tokenizer else b"token_id:%d" % token

    async def _answer(self, order: _Order, client: Client) -> None:
        with self._admission.places(len(order.prompts) * order.body.n):
            # Tokenizing a long prompt or compiling a schema must not hold up the streams of others.
            replies = await asyncio.to_thread(self._submit, order)
            try:
                if order.body.stream:
                    await self._stream(order, replies, client)
                else:
                    completions = await self._follow_all(order, replies, None)
                    await client.respond(await asyncio.to_thread(lambda: JSONResponse(order.format.whole(completions))))
            finally:
                for reply in replies:
                    reply.cancel()

    def _submit(self, order: _Order) -> list[Reply]:
        """The choices of a prompt have consecutive seeds."""
        seed = order.body.seed
        seeds = [None if seed is None else (seed + number) % 2**32 for number in range(order.body.n)]
        replies: list[Reply] = []
        try:
            for prompt in order.prompts:
                replies.extend(self._engine.submit(prompt, seed=each, **order.arguments) for each in seeds)
        except ValueError as error:
            for reply in replies:
                reply.cancel()
            raise refusal(error, order.prompt_field) from None
        return replies

    async def _stream(self, order: _Order, replies: list[Reply], client: Client) -> None:
        await client.start_stream()
        if opening := "".join(map(order.format.opening, range(len(replies)))):
            await client.write(opening)
        try:
            completions = await self._follow_all(order, replies, client)
        except ApiError as error:
            await client.fail_stream(error_body(error))
        else:
            await client.write(order.format.ending(completions), is_last=True)

    async def _follow_all(self, order: _Order, replies: list[Reply], listener: Client | None) -> list[Completion]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._follow(order, *each, listener)) for each in enumerate(replies)]
        except ExceptionGroup as errors:
            raise self._explained(errors.exceptions[0], order) from None
        return [task.result() for task in tasks]

    async def _follow(self, order: _Order, index: int, reply: Reply, listener: Client | None) -> Completion:
        """Until the end of one choice. This loop is all that the server does for a token."""
        first_token = 0.0
        try:
            async for pieces in reply.batches(self._pause):
                if not first_token:
                    first_token = time.perf_counter()
                    self._metrics.first_token(first_token - order.arrival)
                if listener and (events := order.format.pieces(index, pieces)):
                    await listener.write(events)
        except asyncio.CancelledError:
            self._metrics.cancelled()
            raise
        done = reply.result()
        self._metrics.completed(done, time.perf_counter() - first_token)
        if listener:
            await listener.write(order.format.closing(index, done))
        return done

    def _pause(self) -> float:
        running = self._admission.running
        return running / _EVENTS_PER_SECOND if running > _UNPACED_CHOICES else 0.0

    def _explained(self, error: Exception, order: _Order) -> Exception:
        """Why a reply has failed after the engine took it."""
        if isinstance(error, FeedError | TooLargeError):
            return refusal(error, order.prompt_field)
        if isinstance(error, BackendError):
            self.failure = str(error)
            return ApiError(503, self.failure)
        return ApiError(500, str(error)) if isinstance(error, ValueError) else error
