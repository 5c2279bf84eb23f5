"""The tools and the JSON schema of a request, checked."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime.errors import FeedError

Schema = dict[str, Any]
_NAME = re.compile(r"[\w.:/-]{1,128}")
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tools:
    """What a reply may call."""

    definitions: list[dict[str, Any]]  # in OpenAI's shape, for the chat template
    parameters: dict[str, Schema]  # by the name of each function that may be called
    is_required: bool = False
    is_single: bool = False  # there may be only one call


def checked_tools(tools: Any, choice: Any, *, is_single: bool = False) -> Tools | None:
    """None if nothing may be called."""
    if tools is not None and (not isinstance(tools, Sequence) or isinstance(tools, str | bytes)):
        raise FeedError(f"tools must be a list, not a {type(tools).__name__}")
    definitions = [_definition(f"tools[{index}]", each) for index, each in enumerate(tools or ())]
    parameters: dict[str, Schema] = {}
    for index, definition in enumerate(definitions):
        function = definition["function"]
        if function["name"] in parameters:
            raise FeedError(f"tools[{index}].function.name repeats {function['name']!r}")
        parameters[function["name"]] = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if choice is None or choice == "auto":
        return Tools(definitions, parameters, is_single=is_single) if definitions else None
    if choice == "none":
        return None
    if choice == "required":
        if not definitions:
            raise FeedError('tool_choice is "required", but there are no tools')
        return Tools(definitions, parameters, is_required=True, is_single=is_single)
    name = _chosen_name(choice)
    if name not in parameters:
        raise FeedError(f"tool_choice names the function {name!r}, which is not among the tools")
    return Tools(definitions, {name: parameters[name]}, is_required=True, is_single=True)


def _chosen_name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    named = '{"type": "function", "function": {"name": ...}}'
    raise FeedError(f'tool_choice must be "auto", "none", "required" or {named}')


def _definition(place: str, tool: Any) -> dict[str, Any]:
    definition = json_object(place, tool)
    function = definition.get("function")
    if definition.get("type", "function") != "function" or not isinstance(function, dict):
        raise FeedError(f'{place} must be like {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}')
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise FeedError(f"{place}.function.name must be 1 to 128 letters, digits or any of _-.:/")
    definition["function"] = {key: value for key, value in function.items() if value is not None}
    match definition["function"].get("parameters", {}):
        case {"type": kind} if kind != "object":
            raise FeedError(f'{place}.function.parameters must have the type "object"')
        case {"properties": properties} if not isinstance(properties, dict):
            raise FeedError(f"{place}.function.parameters.properties must be an object")
        case {"required": required} if not isinstance(required, list):
            raise FeedError(f"{place}.function.parameters.required must be a list")
        case dict():
            return definition
    raise FeedError(f"{place}.function.parameters must be a JSON schema")


def json_object(place: str, value: Any) -> dict[str, Any]:
    """A copy that holds only what JSON can."""
    if not isinstance(value, Mapping):
        raise FeedError(f"{place} must be a JSON object, not a {type(value).__name__}")
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise FeedError(f"{place} is not valid JSON: {error}") from None


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value must meet one, with unions and references to definitions followed."""
    found = []
    pending = [schema]
    followed = set()
    while pending:
        match pending.pop():
            case {"$ref": str(reference)}:
                if reference not in followed:
                    followed.add(reference)
                    pending.append(_referred(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
                pending += reversed(options)
            case dict(plain):
                found.append(plain)
    return found


def _referred(reference: str, root: Schema) -> Any:
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def listed_values(schema: Schema) -> list[Any] | None:
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": list(values)}:
            return values
    return None


def declared_types(schema: Schema) -> set[str]:
    """Empty if it names none."""
    match schema.get("type"):
        case str(kind):
            return {kind}
        case list(kinds):
            return set(map(str, kinds))
    return set(map(json_type, listed_values(schema) or ()))
