"""How each family of models marks its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Family(Enum):
    """A way to write tool calls."""

    QWEN = auto()  # <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    QWEN_XML = auto()  # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    LLAMA = auto()  # {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>
    MISTRAL_LIST = auto()  # [TOOL_CALLS][{"name": "f", "arguments": {...}}]
    MISTRAL = auto()  # [TOOL_CALLS]f[ARGS]{...}
    HARMONY = auto()  # gpt-oss: <|channel|>commentary to=functions.f<|message|>{...}<|call|>
    UNKNOWN = auto()


class Tags(NamedTuple):
    opener: str
    closer: str


THINK = Tags("<think>", "</think>")
_REASONING_TAGS = (
    THINK,
    Tags("[THINK]", "[/THINK]"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
    Tags("<|channel>thought", "<channel|>"),
)
_ANALYSIS = Tags("<|channel|>analysis<|message|>", "<|end|>")
_SIGNS = {  # the first whose signs are all there is taken
    Family.HARMONY: ("<|channel|>", "<|message|>"),
    Family.QWEN_XML: ("<function=", "<parameter="),
    Family.QWEN: ("<tool_call>",),
    Family.MISTRAL: ("[TOOL_CALLS]", "[ARGS]"),
    Family.MISTRAL_LIST: ("[TOOL_CALLS]",),
    Family.LLAMA: ("<|python_tag|>",),
}
CALL_OPENERS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>")
CALL_PUNCTUATION = ("</tool_call>", "[ARGS]", "[CALL_ID]")
HEADER_OPENERS = ("<|start|>", "<|channel|>")  # a reply of gpt-oss is several messages, each with a header
HEADER_CLOSER = "<|message|>"
HEADER_PUNCTUATION = ("<|constrain|>",)
MESSAGE_CLOSER = "<|end|>"
HARMONY_ENDS = ("<|call|>", "<|return|>")


@dataclass(frozen=True)
class Syntax:
    family: Family
    reasoning: Tags | None  # None if nothing says that the model reasons


def find_syntax(template: str, added_tokens: Collection[str]) -> Syntax:
    """The template decides, since a tokenizer may have tokens that the model was never taught."""
    family = _family(template) or _family(added_tokens) or Family.UNKNOWN
    if family is Family.HARMONY:
        return Syntax(family, _ANALYSIS)
    known = (tags for source in (template, added_tokens) for tags in _REASONING_TAGS if _has(source, tags))
    return Syntax(family, next(known, None))


def _has(source: Collection[str], tags: Tags) -> bool:
    return tags.opener in source or tags.closer in source


def _family(source: Collection[str]) -> Family | None:
    return next((family for family, signs in _SIGNS.items() if all(sign in source for sign in signs)), None)
