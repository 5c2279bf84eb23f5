"""One model in a Ray Serve replica. It runs the same app as a single server does, on requests that it is handed."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from prometheus_client.core import Metric
from ray import serve
from starlette.types import Message, Scope

from runtime.errors import BackendError
from runtime.serving.app import ModelApp
from runtime.serving.cluster import keep_replica_on_loopback
from runtime.serving.server import favour_the_engine
from runtime.serving.settings import Settings


class Replica:
    def __init__(self, settings: Settings) -> None:
        keep_replica_on_loopback()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._model = ModelApp(settings)
        favour_the_engine()

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        return self._model.service.report(), self._model.service.notes()

    async def metrics(self) -> list[Metric]:
        families = list(self._model.metrics.registry.collect())
        for family in families:
            family.samples = [each._replace(labels=each.labels | {"replica": self._name}) for each in family.samples]
        return families

    async def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if self._model.service.failure:
            raise BackendError(self._model.service.failure)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The app's messages. All that are waiting go together, since each trip between processes is dear."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        outbox: list[Message] = []
        news = asyncio.Event()

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-replica", self._name.encode())]
            outbox.append(message)
            news.set()

        running = asyncio.create_task(self._model.app(scope, inbox.get, send))
        running.add_done_callback(lambda _: news.set())
        try:
            while outbox or not running.done():
                await news.wait()
                news.clear()
                if messages := outbox.copy():
                    outbox.clear()
                    yield messages
            running.result()
        finally:
            running.cancel()  # if the client has left
