"""A response that is worked on only for as long as its client stays."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.serving.formats import event

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)


class Client:
    """Where a response goes."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self.send = send

    async def respond(self, response: Response) -> None:
        await response(self._scope, self._receive, self.send)

    async def start_stream(self) -> None:
        await self.send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})

    async def write(self, events: str, *, is_last: bool = False) -> None:
        """It waits while the client is behind with reading."""
        await self.send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})

    async def fail_stream(self, error: dict[str, Any]) -> None:
        await self.write(event(error), is_last=True)

    async def gone(self) -> None:
        """Wait until it has left, or has had its whole response."""
        while (await self._receive())["type"] != "http.disconnect":
            pass


class WhileConnected(Response):
    """Runs `work`, and cancels it if the client leaves. Until it sends something, it may raise a refusal."""

    def __init__(self, work: Callable[[Client], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Client(scope, receive, send)
        try:
            async with asyncio.TaskGroup() as tasks:
                working = tasks.create_task(self._work(client))
                watching = tasks.create_task(client.gone())
                working.add_done_callback(lambda _: watching.cancel())
                watching.add_done_callback(lambda _: working.cancel())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
