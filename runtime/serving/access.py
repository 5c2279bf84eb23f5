"""Who may call the server."""

from __future__ import annotations

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.serving.errors import ApiError, error_response

_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


@dataclass(frozen=True)
class Guarded:
    """An app that asks for the key. Without one, it refuses other sites' pages, which can call loopback too."""

    app: ASGIApp
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["path"] == "/health" else self._objection(Headers(scope=scope))
        await (self.app if error is None else error_response(error))(scope, receive, send)

    def _objection(self, headers: Headers) -> ApiError | None:
        if self.api_key is None:
            if "origin" in headers and not _LOCAL_PAGE.fullmatch(headers["origin"]):
                return ApiError(403, "a page of another site may call this server only if it is started with --api-key")
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self.api_key.encode()):
            return None
        return ApiError(401, "send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")
