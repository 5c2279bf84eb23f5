"""Refusals and failures, in the shape that OpenAI's clients read."""

from __future__ import annotations

import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from runtime.errors import BackendError, TooLargeError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_NAMED_FIELD = re.compile(r"(?:each )?((?:messages|tools|tool_choice|stop|logit_bias|repetition_penalty)[\w.\[\]]*)")
_LONGEST_MESSAGE = 1000  # it may quote the request


class ApiError(HTTPException):
    """`param` is the field of the request that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], _HEADERS.get(status))
        self.param = param
        self.code = code


def bad_field(field: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field, code)


def refusal(error: ValueError, prompt_field: str) -> ApiError:
    """From the engine's error. Its message starts with the argument at fault, unless that is the prompt."""
    message = str(error)
    if isinstance(error, BackendError) and not isinstance(error, TooLargeError):
        return ApiError(503, message)
    if isinstance(error, TooLargeError) or re.match(r"\d+ prompt tokens", message):
        return bad_field(prompt_field, message, "context_length_exceeded")
    if "json_schema" in message.split()[:2]:
        return bad_field("response_format", message)
    if named := _NAMED_FIELD.match(message):
        return ApiError(400, message, named[1])
    return bad_field(prompt_field, message)


def error_body(error: HTTPException) -> dict[str, Any]:
    usual_type = "invalid_request_error" if error.status_code < 500 else "server_error"
    return {
        "error": {
            "message": error.detail.encode(errors="backslashreplace").decode(),
            "type": _TYPES.get(error.status_code, usual_type),
            "param": getattr(error, "param", None),
            "code": getattr(error, "code", None),
        }
    }


def error_response(error: HTTPException) -> JSONResponse:
    return JSONResponse(error_body(error), error.status_code, error.headers)


async def handle_error(_request: Request, error: Exception) -> JSONResponse:
    """The cause of an error that nobody foresaw goes to the server's log alone."""
    if not isinstance(error, HTTPException):
        error = ApiError(500, "the server has failed; its log has the cause")
    return error_response(error)
