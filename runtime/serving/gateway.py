"""The app in front of the replicas. It hands each request to one of them, and gathers their metrics."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.types import Message, Scope

from runtime.serving.affinity import conversation_key
from runtime.serving.bodies import read_bytes
from runtime.serving.errors import ApiError, error_body, handle_error
from runtime.serving.responses import Client, WhileConnected

_HANDED_OVER = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string")  # so not the key
_LOST = (RayError, RayServeException)
_ATTEMPTS = 3
_ANSWER_SECONDS = 5  # for the routes that compute nothing


def gateway(replicas: DeploymentHandle) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: handle_error, Exception: handle_error})
    app.add_route("/metrics", partial(_metrics, replicas), ["GET"])
    app.add_route("/{path:path}", partial(_hand_over, replicas), ["GET", "POST"])
    return app


async def _hand_over(replicas: DeploymentHandle, request: Request) -> Response:
    body = await read_bytes(request)
    scope: Scope = {name: request.scope[name] for name in _HANDED_OVER} | {"headers": []}
    options: dict[str, Any] = {"stream": True}
    if request.method == "POST" and (key := conversation_key(scope["path"], body)):
        options["session_id"] = key
    return WhileConnected(partial(_relay, replicas.options(**options), scope, body))


async def _relay(replicas: DeploymentHandle, scope: Scope, body: bytes, client: Client) -> None:
    """A request whose replica dies goes to another, unless the client has had some of the response."""
    for _ in range(_ATTEMPTS):
        answer: Any = replicas.answer.remote(scope, body)
        try:
            async with asyncio.timeout(None if scope["method"] == "POST" else _ANSWER_SECONDS):
                first = await anext(answer)
        except _LOST:
            continue
        except TimeoutError:
            break
        else:
            return await _pass_on(first, answer, client)
        finally:
            answer.cancel()
    raise ApiError(503, "no replica answers; try again later")


async def _pass_on(first: list[Message], later: AsyncIterator[list[Message]], client: Client) -> None:
    start, *messages = first
    await client.send(start)
    try:
        while not messages or messages[-1].get("more_body"):
            await client.send({"type": "http.response.body", "body": _joined(messages), "more_body": True})
            messages = await anext(later)
        await client.send({"type": "http.response.body", "body": _joined(messages)})
    except _LOST:
        await client.fail_stream(error_body(ApiError(503, "the replica has died; send the request again")))


def _joined(messages: list[Message]) -> bytes:
    return b"".join(message["body"] for message in messages)


class _Gathered(Collector):
    def __init__(self, answers: list[Any]) -> None:
        self._families: dict[str, Metric] = {}
        for family in (family for answer in answers if isinstance(answer, list) for family in answer):
            if self._families.setdefault(family.name, family) is not family:
                self._families[family.name].samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def _metrics(replicas: DeploymentHandle, _request: Request) -> Response:
    """Of the replicas that answer."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            answers = await replicas.broadcast("metrics").results_async(return_exceptions=True)
    except (TimeoutError, *_LOST):
        raise ApiError(503, "no replica answers; try again later") from None
    return Response(generate_latest(_Gathered(answers)), media_type=CONTENT_TYPE_LATEST)
