"""The routes of one model."""

from __future__ import annotations

import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from runtime.graph.loading import load
from runtime.serving.completions import Completions
from runtime.serving.embeddings import Embeddings
from runtime.serving.encoder import Encoder, embedding_output
from runtime.serving.errors import ApiError, handle_error
from runtime.serving.metrics import Metrics
from runtime.serving.service import Service
from runtime.serving.settings import Settings


class ModelApp:
    """Loads the model. Whoever made it closes its service."""

    def __init__(self, settings: Settings) -> None:
        self.metrics = Metrics()
        self.service = _open_service(settings, self.metrics)
        self.app = _app(settings.name, self.service, self.metrics)


def _open_service(settings: Settings, metrics: Metrics) -> Service:
    model = load(settings.model)
    if output := embedding_output(model):
        return Embeddings(Encoder(model, output, settings), settings, metrics)
    del model  # the engine loads its own
    return Completions(settings, metrics)


def _app(name: str, service: Service, metrics: Metrics) -> FastAPI:
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fusewright",
        "max_model_len": service.context,
    }

    async def count_and_handle(request: Request, error: Exception) -> JSONResponse:
        response = await handle_error(request, error)
        metrics.refusals.labels(response.status_code).inc()
        return response

    # FastAPI's pages about the routes would load their scripts from another site.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: count_and_handle, Exception: count_and_handle})
    app.add_route("/v1/chat/completions", service.chat, ["POST"])
    app.add_route("/v1/completions", service.complete, ["POST"])
    app.add_route("/v1/embeddings", service.embed, ["POST"])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> dict[str, Any]:
        if asked != name:
            raise ApiError(404, f"the model here is {name!r}, not {asked!r}", "model", "model_not_found")
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.failure:
            raise ApiError(503, service.failure)
        return {"status": "ok"}

    @app.get("/metrics")
    async def exposition() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def unknown_route(scope: Scope, _receive: Receive, _send: Send) -> None:
        raise ApiError(404, f"there is no route {scope['path']}; this server has {service.serves}")

    app.router.default = unknown_route
    return app
