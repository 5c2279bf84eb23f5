"""Reading the tool calls that a model has written, in the syntax of any family."""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, NoReturn

from runtime.generation.text.syntax import Family
from runtime.generation.text.tokenizer import SURROGATE
from runtime.generation.text.tools import Schema, Tools, alternatives, declared_types, json_type

MISTRAL_ID_LENGTH = 9

_OPENER = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|to=functions\.|(?=<function=)")
_SPACE = re.compile(r"\s*")
_CLOSER = re.compile(r"\s*(?:</tool_call>|;)?\s*")
_FUNCTION = re.compile(r"<function=([^>\s]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_BARE_NAME = re.compile(r"([\w.:/-]+)\s*(?:\[CALL_ID\]\s*\w*)?(?:\[ARGS\]|<\|message\|>|(?={))\s*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates show them


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_not_json, strict=False)  # models put plain line feeds in strings
_Call = tuple[str, dict[str, Any]]  # the name and the arguments


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A function that the model asks to have called. `arguments` is a JSON object, as a string."""

    id: str
    name: str
    arguments: str


def read_calls(markup: str, tools: Tools, family: Family) -> tuple[list[ToolCall], str]:
    """The calls, and all the text that is no part of one, such as a call that was cut short."""
    calls: list[ToolCall] = []
    rest = ""
    position = 0
    while position < len(markup):
        try:
            found, position = _calls_at(markup, position, tools)
            calls += [_finished(call, family) for call in found]
        except (ValueError, RecursionError):
            opener = _OPENER.search(markup, position + 1)
            end = opener.start() if opener else len(markup)
            rest += markup[position:end]
            position = end
    return calls, rest


def _finished(call: _Call, family: Family) -> ToolCall:
    name, arguments = call
    digits = secrets.token_hex(12)
    is_mistral = family in (Family.MISTRAL, Family.MISTRAL_LIST)
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text = SURROGATE.sub("\ufffd", text)  # or the call could not be sent back in a prompt
    return ToolCall(digits[:MISTRAL_ID_LENGTH] if is_mistral else f"call_{digits}", name, text)


def _after(pattern: re.Pattern[str], markup: str, position: int) -> int:
    found = pattern.match(markup, position)
    if found is None:
        raise ValueError(f"{pattern.pattern} is missing")
    return found.end()


def _calls_at(markup: str, position: int, tools: Tools) -> tuple[list[_Call], int]:
    """The calls that start here, and where they end. Raises `ValueError` if there are none."""
    opener = _OPENER.match(markup, position)
    position = _after(_SPACE, markup, opener.end() if opener else position)
    if function := _FUNCTION.match(markup, position):
        arguments, position = _xml_arguments(markup, function.end(), tools.parameters.get(function[1], {}))
        calls = [_call(function[1], arguments)]
    elif opener and (named := _BARE_NAME.match(markup, position)):
        arguments, position = _JSON.raw_decode(markup, named.end())
        calls = [_call(named[1], arguments)]
    else:
        value, position = _JSON.raw_decode(markup, position)
        listed = value if isinstance(value, list) and value else [value]
        calls = [_json_call(each, tools, is_marked=opener is not None) for each in listed]
    return calls, _after(_CLOSER, markup, position)


def _json_call(value: Any, tools: Tools, *, is_marked: bool) -> _Call:
    """JSON without an opener may be an answer, so it must name one of the tools and have arguments."""
    match value:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            if is_marked or name in tools.parameters:
                return _call(name, arguments)
        case {"name": str(name)} if is_marked:
            return _call(name, {})
    raise ValueError("it is not a call")


def _call(name: str, arguments: Any) -> _Call:
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict) or not name.isprintable():
        raise ValueError("it is not a call")
    return name, arguments


def _xml_arguments(markup: str, position: int, schema: Schema) -> tuple[Any, int]:
    arguments: Any = {}
    if markup.startswith("{", position):  # as Llama 3.1 may write
        arguments, position = _JSON.raw_decode(markup, position)
    while parameter := _PARAMETER.match(markup, position):
        name, text = parameter.groups()
        options = alternatives(schema.get("properties", {}).get(name), schema)
        arguments[name] = _xml_value(text, set().union(*map(declared_types, options)))
        position = parameter.end()
    return arguments, _after(_FUNCTION_END, markup, position)


def _xml_value(text: str, types: set[str]) -> Any:
    """A string has no quotes there, so only the schema tells "42" from 42."""
    try:
        value = _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    kind = json_type(value)
    is_declared = kind in types or (kind == "integer" and "number" in types)
    if "string" in types and (kind == "string" or not is_declared):
        return text
    return value
