"""What a model does for its clients."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from runtime.serving.errors import ApiError, bad_field


class Service(ABC):
    """A model either generates or embeds, and refuses the other kind of request."""

    serves: str  # its routes, in words
    context: int  # the most tokens of one request
    failure: str | None = None  # why it can answer no more

    async def chat(self, request: Request) -> Response:
        raise self._wrong_route()

    async def complete(self, request: Request) -> Response:
        raise self._wrong_route()

    async def embed(self, request: Request) -> Response:
        raise self._wrong_route()

    def _wrong_route(self) -> ApiError:
        return bad_field("model", f"this one serves only {self.serves}")

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """That of its engine or session."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What the user should know at the start."""

    @abstractmethod
    def close(self) -> None: ...
