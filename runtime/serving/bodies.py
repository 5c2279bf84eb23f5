"""Reading a request's body, within the limits."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from runtime.generation.text.tokenizer import SURROGATE
from runtime.serving.errors import ApiError, bad_field
from runtime.serving.settings import MAX_BODY_BYTES, PATIENCE_SECONDS

Body = TypeVar("Body", bound=BaseModel)


async def read_bytes(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    raw = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for chunk in request.stream():
                raw += chunk
                _check_size(len(raw))
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body has not arrived within {PATIENCE_SECONDS} seconds") from None
    return bytes(raw)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def parse(raw: bytes, kind: type[Body]) -> Body:
    """It is JSON whatever its content type says, in any Unicode encoding that an editor or a shell writes."""
    try:
        text = raw.decode(json.detect_encoding(raw))
        return kind.model_validate_json(text)
    except UnicodeDecodeError:
        raise ApiError(400, "the body is not UTF-8") from None
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    problem = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "json_invalid" and (field := _field_with_surrogate(text, kind)):
        raise bad_field(field, "it has half of a surrogate pair, as a text does that is cut inside an emoji")
    if not fault["loc"]:
        raise ApiError(400, f"the body must be a JSON object: {problem}")
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    raise bad_field(path.removeprefix("."), problem)


def _field_with_surrogate(text: str, kind: type[Body]) -> str | None:
    """Pydantic takes such a body for broken JSON, and Python's own parser does not."""
    with suppress(ValueError, RecursionError):
        fields = json.loads(text)
        for name in kind.model_fields if isinstance(fields, dict) else ():
            if SURROGATE.search(json.dumps(fields.get(name), ensure_ascii=False)):
                return name
    return None


async def read_body(request: Request, kind: type[Body]) -> Body:
    return parse(await read_bytes(request), kind)
