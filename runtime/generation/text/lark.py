"""Writes the grammar of a reply in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from runtime.generation.text.syntax import THINK, Family, Syntax, Tags
from runtime.generation.text.tools import Schema, Tools, alternatives, declared_types, listed_values

# With white space left free, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANYTHING = "/(?s:.*)/"
_GAP = r"/[ \n]{1,2}/?"


class GrammarWriter:
    """Writes one grammar. Its private methods return an expression, and add the rules that this needs.

    Args:
        special: The tokens that a grammar must name by id, since no text matches them.
    """

    def __init__(self, syntax: Syntax, special: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._special = special
        self._lines: list[str] = []

    def write(self, schema: Schema | None, tools: Tools | None, *, is_reasoning: bool, may_reason: bool) -> str:
        """Free reasoning, and then either an answer that meets the schema or calls of the tools."""
        endings = []
        if schema is not None and not (tools and tools.is_required):
            header = "<|channel|>final<|message|>" if self._syntax.family is Family.HARMONY else ""
            endings.append(f"{self._text(header)} {self._json(schema)}")
        if tools is not None:
            endings.append(self._calls(tools))
        tags = self._syntax.reasoning
        reasoning = ""
        if is_reasoning:
            reasoning = self._rest_of_reasoning(tags or THINK)
        elif tags and may_reason:
            reasoning = f"({self._text(tags.opener)} {self._rest_of_reasoning(tags)})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(endings)})", *self._lines])

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _text(self, text: str) -> str:
        """Exactly this text, with its special tokens."""
        parts = filter(None, re.split(r"(<[^<>]+>|\[[^\[\]]+\])", text))
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else _quoted(part) for part in parts)

    def _json(self, schema: Schema, *, is_lenient: bool = False) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': is_lenient}})}")

    def _until(self, closer: str) -> str:
        """Any text, and then the closer."""
        if closer not in self._special:
            return self._rule(f"{_ANYTHING} {_quoted(closer)}", "[lazy]")
        name = f"TEXT{len(self._lines)}"
        self._lines.append(f"{name}: {_ANYTHING} & ~({_ANYTHING} {_quoted(closer)} {_ANYTHING})")
        return f"{name}? {self._text(closer)}"

    def _rest_of_reasoning(self, tags: Tags) -> str:
        after = self._text("<|start|>assistant") if self._syntax.family is Family.HARMONY else _GAP
        return f"{self._until(tags.closer)} {after}"

    def _calls(self, tools: Tools) -> str:
        call = self._rule(" | ".join(self._call(name, schema) for name, schema in tools.parameters.items()))
        family = self._syntax.family
        separators = {Family.QWEN: "\n", Family.QWEN_XML: "\n", Family.MISTRAL_LIST: ", ", Family.MISTRAL: ""}
        if family in separators and not tools.is_single:
            call = f"{call} ({self._text(separators[family])} {call})*"
        if family is Family.MISTRAL_LIST:
            return f'{self._text("[TOOL_CALLS]")} " "? "[" {call} "]"'
        return call

    def _call(self, name: str, parameters: Schema) -> str:
        family = self._syntax.family
        if family is Family.QWEN_XML:
            opener = self._text(f"<tool_call>\n<function={name}>\n")
            closer = self._text("</function>\n</tool_call>")
            return f"{opener} {self._xml_parameters(parameters)} {closer}"
        head = f'{{"name": "{name}", "arguments": '
        llama = (f'{{"name": "{name}", "parameters": ', "}")
        before, after = {
            Family.QWEN: (f"<tool_call>\n{head}", "}\n</tool_call>"),
            Family.MISTRAL_LIST: (head, "}"),
            Family.MISTRAL: (f"[TOOL_CALLS]{name}[ARGS]", ""),
            Family.HARMONY: (f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>", ""),
        }.get(family, llama)
        arguments = self._json(parameters | {"type": "object"}, is_lenient=True)
        return f"{self._text(before)} {arguments} {self._text(after)}"

    def _xml_parameters(self, parameters: Schema) -> str:
        written = []
        for name, schema in parameters.get("properties", {}).items():
            parameter = self._text(f"<parameter={name}>\n") + f" {self._xml_value(schema, parameters)} " + r'"\n"'
            written.append(parameter if name in parameters.get("required", ()) else f"({parameter})?")
        return " ".join(written)

    def _xml_value(self, schema: object, root: Schema) -> str:
        """With its closing tag. A string stands bare, and anything else is JSON."""
        closer = "\n</parameter>"
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        choices = []
        for option in alternatives(schema, root) or [{}]:
            types = declared_types(option)
            if values := listed_values(option):
                choices += [_quoted(each if isinstance(each, str) else json.dumps(each)) for each in values]
            elif not types or "string" in types:
                return self._until(closer)
            else:
                choices.append(self._json(definitions | option, is_lenient=True))
        return f"({' | '.join(choices)}) {self._text(closer)}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
