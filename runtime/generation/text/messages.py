"""Chat messages in OpenAI's shape: their checks, and the shape in which chat templates want them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.errors import FeedError
from runtime.generation.text.syntax import Family
from runtime.generation.text.tool_calls import MISTRAL_ID_LENGTH

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAME = re.compile(r"\w[\w -]{0,39}")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each is what some template reads


def for_template(messages: Sequence[Any], template: str, family: Family) -> list[dict[str, Any]]:
    """Copies, in which content is one string, and the arguments of a call are an object."""
    adapted = [_message(f"messages[{index}]", each, template) for index, each in enumerate(messages)]
    for message in adapted:
        if family in (Family.MISTRAL, Family.MISTRAL_LIST):
            _shorten_ids(message)
        if family is Family.HARMONY and message.get("content") and "tool_calls" in message:
            message.pop("thinking", None)  # its template has one place for either
    return adapted


def in_parts(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies, in which each content is a list of one text part."""
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]} if "content" in each else each
        for each in messages
    ]


def _message(place: str, given: Any, template: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise FeedError(f"{place} must be an object with a role and a content, not a {type(given).__name__}")
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if role not in _ROLES and not _names_role(template, role):
        raise FeedError(f"{place}.role must be one of {', '.join(_ROLES)}, not {role!r}")
    if role == "developer" and not _names_role(template, role):
        message["role"] = "system"
    if "content" in message:
        message["content"] = content_text(f"{place}.content", message["content"])
    elif role != "assistant":
        raise FeedError(f"{place}.content is missing")
    if key := next((key for key in _REASONING_KEYS if key in message), None):
        message |= dict.fromkeys(_REASONING_KEYS, _string(f"{place}.{key}", message[key]))
    if "tool_call_id" in message:
        _string(f"{place}.tool_call_id", message["tool_call_id"])
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise FeedError(f"{place}.tool_calls must be a list, not a {type(calls).__name__}")
    if calls:
        message["tool_calls"] = [_call(f"{place}.tool_calls[{index}]", each) for index, each in enumerate(calls)]
    return message


def _names_role(template: str, role: Any) -> bool:
    if not isinstance(role, str) or not _ROLE_NAME.fullmatch(role):
        return False
    return bool(re.search(rf"role.{{0,60}}['\"]{role}['\"]", template))


def _string(place: str, value: Any) -> str:
    if not isinstance(value, str):
        raise FeedError(f"{place} must be a string, not a {type(value).__name__}")
    return value


def content_text(place: str, content: Any) -> str:
    if not isinstance(content, list | tuple):
        return _string(place, content)
    texts = []
    for index, part in enumerate(content):
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise FeedError(f'{place}[{index}] must be a part of type "text"; the model takes nothing else')
        texts.append(_string(f"{place}[{index}].text", part.get("text")))
    return "".join(texts)


def _call(place: str, call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise FeedError(f"{place}.function must be an object with a name and arguments")
    name = _string(f"{place}.function.name", function.get("name"))
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise FeedError(f"{place}.function.arguments is not valid JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise FeedError(f"{place}.function.arguments must hold a JSON object, not a {type(arguments).__name__}")
    return {**call, "function": {"name": name, "arguments": arguments}}


def _shorten_ids(message: dict[str, Any]) -> None:
    """Mistral's templates refuse an id of any length but their own."""
    for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
        if key in holder and len(str(holder[key])) != MISTRAL_ID_LENGTH:
            holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:MISTRAL_ID_LENGTH]
