"""Reading JSON that nobody vouches for: a limit on its depth, and a check of its types against annotations."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_MAX_DEPTH = 32


def parse_json(text: str | bytes) -> Any:
    """As `json.loads`, but too deep a nesting is a `ValueError` too."""
    try:
        parsed = json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    level = [parsed]
    for _ in range(_MAX_DEPTH):
        level = [child for value in level for child in _children(value)]
    if level:
        raise ValueError("it is nested too deeply")
    return parsed


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def has_type(value: Any, annotation: Any) -> bool:
    """Whether `value` is what the annotation says. A list may stand for a tuple, and an integer has 64 bits."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation is Any:
        return True
    if origin in (Union, UnionType):
        return any(has_type(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(has_type(item, arguments[1]) for item in value.values())
    if origin is not None:
        return isinstance(value, list | tuple | frozenset) and _items_have_types(list(value), origin, arguments)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        hints = get_type_hints(annotation)
        return isinstance(value, annotation) and all(has_type(getattr(value, name), hints[name]) for name in hints)
    if type(value) is int:
        return annotation in (int, float) and abs(value) < 2**63
    return type(value) is annotation


def _items_have_types(items: list[Any], origin: Any, arguments: tuple[Any, ...]) -> bool:
    if origin is tuple and arguments[-1] is not Ellipsis:
        return len(items) == len(arguments) and all(map(has_type, items, arguments))
    return all(has_type(item, arguments[0]) for item in items)
