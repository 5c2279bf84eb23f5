"""Sorts the text of a reply, as it comes, into the answer, the reasoning and the markup of tool calls."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal

from runtime.generation.text import syntax
from runtime.generation.text.markers import Markers
from runtime.generation.text.syntax import Family, Syntax

# `opening` is where the answer would begin: it is not yet known what comes.
Part = Literal["opening", "answer", "reasoning", "header", "calls"]
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class Outline:
    """Which marker leads from each part of a reply to which other. Requests of one kind share it.

    Args:
        special: The spellings of the special tokens.
        has_schema: The answer is JSON, in whose strings anything may stand.
    """

    def __init__(self, model: Syntax, special: Collection[str], *, has_tools: bool, has_schema: bool) -> None:
        self.has_tools = has_tools
        self.exits = _harmony_exits() if model.family is Family.HARMONY else _tagged_exits(model, special, has_tools)
        if has_schema:
            self.exits["answer"] = {}
        self.markers = {part: Markers(exits) for part, exits in self.exits.items()}
        everything = [marker for exits in self.exits.values() for marker in exits]
        everything += [*syntax.CALL_PUNCTUATION, *syntax.HEADER_PUNCTUATION]
        self.special = {spelling for spelling in special if any(marker.startswith(spelling) for marker in everything)}


def _tagged_exits(model: Syntax, special: Collection[str], has_tools: bool) -> dict[Part, dict[str, Part]]:
    tags = model.reasoning or syntax.THINK
    calls: dict[str, Part] = dict.fromkeys(syntax.CALL_OPENERS if has_tools else (), "calls")
    opening: dict[str, Part] = {tags.opener: "reasoning", **calls}
    answer = dict(calls)
    if has_tools and model.family in (Family.LLAMA, Family.UNKNOWN):
        opening["{"] = "calls"
    if tags.opener.startswith(tuple(special)):  # in the middle of an answer, a plain tag is only a mention of it
        answer[tags.opener] = "reasoning"
    return {"opening": opening, "answer": answer, "reasoning": {tags.closer: "opening"}, "calls": {}}


def _harmony_exits() -> dict[Part, dict[str, Part]]:
    body: dict[str, Part] = dict.fromkeys(syntax.HEADER_OPENERS, "header")
    body[syntax.MESSAGE_CLOSER] = "opening"
    return {
        "opening": {**body, "to=": "header"},
        "header": {syntax.HEADER_CLOSER: "answer"},  # or wherever the header says
        "answer": body,
        "reasoning": body,
        "calls": body,
    }


class Splitter:
    """White space next to a marker belongs to the marker.

    Attributes:
        markup: All that belongs to tool calls.
    """

    def __init__(self, outline: Outline, *, is_reasoning: bool) -> None:
        self._outline = outline
        self._part: Part = "reasoning" if is_reasoning else "opening"
        self._held = ""  # the text that cannot be sorted yet
        self.markup: list[str] = []
        self._markers = outline.markers[self._part]
        self._follows_marker = is_reasoning
        self._header = ""
        self._answer = ""
        self._reasoning = ""

    def heeds(self, special: str) -> bool:
        """Whether a special token means anything here. If so, it is to be fed as text."""
        if self._part in ("header", "calls"):
            return True
        return any(marker.startswith(special) for marker in self._markers.strings)

    def possible_answer(self, text: str) -> str:
        """What would be added to the answer if the reply ended with this text, and no marker came."""
        if self._part not in ("opening", "answer"):
            return ""
        return (self._held + text).lstrip() if self._follows_marker else self._held + text

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """What this adds to the answer and to the reasoning."""
        if self._part == "answer" and not self._markers.strings and not self._follows_marker:
            return text, ""
        self._held += text
        while self._advance(is_last):
            pass
        added = (self._answer, self._reasoning)
        self._answer = self._reasoning = ""
        return added

    def _advance(self, is_last: bool) -> bool:
        """True if another part has begun."""
        if self._follows_marker:
            self._held = self._held.lstrip()
        if self._part == "opening":
            return self._open(is_last)
        held = self._held
        if found := self._markers.find(held):
            self._put(held[: found.start()].rstrip())
            self._held = held[found.end() :]
            self._pass(found[0])
            return True
        ready = held
        if not is_last:
            ready = held[: self._markers.undecided_from(held)]
            if self._part == "reasoning" or (self._part == "answer" and self._outline.has_tools):
                ready = ready.rstrip()
        if ready:
            self._put(ready)
            self._held = held[len(ready) :]
            self._follows_marker = False
        return False

    def _open(self, is_last: bool) -> bool:
        start = self._held.lstrip()
        found = self._markers.find(start)
        if found and found.start() == 0:
            self._held = start[found.end() :]
            self._pass(found[0])
        elif is_last or self._markers.undecided_from(start) > 0:
            self._enter("answer")
        else:
            return False
        return True

    def _pass(self, marker: str) -> None:
        if self._part == "header":
            self._enter(self._addressed_part())
        else:
            self._enter(self._outline.exits[self._part][marker])
            self._header = ""
            if self._part in ("header", "calls"):
                self._put(marker)
        self._follows_marker = self._part in ("opening", "reasoning")

    def _addressed_part(self) -> Part:
        recipient = _RECIPIENT.search(self._header)
        if recipient and self._outline.has_tools:
            self.markup.append(f"to=functions.{recipient[1]}{syntax.HEADER_CLOSER}")
            return "calls"
        return "reasoning" if recipient or _ANALYSIS.search(self._header) else "answer"

    def _enter(self, part: Part) -> None:
        self._part = part
        self._markers = self._outline.markers[part]

    def _put(self, text: str) -> None:
        if self._part == "answer":
            self._answer += text
        elif self._part == "reasoning":
            self._reasoning += text
        elif self._part == "calls":
            self.markup.append(text)
        else:
            self._header += text
