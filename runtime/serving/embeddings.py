"""`/v1/embeddings`."""

from __future__ import annotations

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from runtime.errors import BackendError, FeedError, ModelError, TooLargeError
from runtime.serving.admission import Admission
from runtime.serving.bodies import read_body
from runtime.serving.encoder import Encoder
from runtime.serving.errors import ApiError, bad_field
from runtime.serving.metrics import Metrics
from runtime.serving.protocol import EmbeddingBody, Prompt, check_characters
from runtime.serving.responses import Client, WhileConnected
from runtime.serving.service import Service
from runtime.serving.settings import Settings


class Embeddings(Service):
    """The batches of different requests take turns, so that a large request does not hold up a small one."""

    serves = "/v1/embeddings"

    def __init__(self, encoder: Encoder, settings: Settings, metrics: Metrics) -> None:
        self._encoder = encoder
        self._name = settings.name
        self._metrics = metrics
        self._admission = Admission(1, settings.max_waiting)
        self._thread = ThreadPoolExecutor(1, "fusewright-encoder")
        self.context = encoder.context

    def report(self) -> dict[str, Any]:
        return self._encoder.session.report()

    def notes(self) -> list[str]:
        return self._encoder.notes()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def embed(self, request: Request) -> Response:
        body = await read_body(request, EmbeddingBody)
        check_characters("input", body.inputs(), self.context)
        if (body.dimensions or 0) > self._encoder.width:
            raise bad_field("dimensions", f"the model's embeddings have only {self._encoder.width}")
        return WhileConnected(partial(self._answer, body))

    async def _answer(self, body: EmbeddingBody, client: Client) -> None:
        with self._admission.places(1):
            inputs = await asyncio.to_thread(self._tokens, body.input)
            vectors = np.empty((len(inputs), body.dimensions or self._encoder.width), "<f4")
            for batch in self._encoder.batches(inputs):
                vectors[batch] = await self._run([inputs[position] for position in batch], body.dimensions)
            tokens = sum(map(len, inputs))
            self._metrics.prompt_tokens.inc(tokens)
            response = await asyncio.to_thread(self._response, vectors, body.encoding_format, tokens)
        await client.respond(response)

    def _tokens(self, inputs: list[Prompt]) -> list[list[int]]:
        found = []
        for position, each in enumerate(inputs):
            try:
                found.append(self._encoder.tokens(each))
            except ValueError as error:
                raise ApiError(400, f"input[{position}]: {error}", "input") from None
        return found

    async def _run(self, batch: list[list[int]], dimensions: int | None) -> np.ndarray:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._encoder.embed, batch, dimensions))
        except (FeedError, TooLargeError) as error:
            raise bad_field("input", str(error)) from None
        except (BackendError, ModelError) as error:
            raise ApiError(500, str(error)) from None

    def _response(self, vectors: np.ndarray, encoding: str, tokens: int) -> Response:
        encoded = vectors.tolist() if encoding == "float" else [base64.b64encode(row).decode() for row in vectors]
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": self._name, "usage": usage})
