"""The text side of `Engine.submit`. All of it runs on the caller's thread."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from runtime.errors import FeedError, ModelError
from runtime.generation import arguments
from runtime.generation.text import Text
from runtime.generation.text.reader import Reader, checked_stops
from runtime.generation.text.tools import Tools, json_object
from runtime.io.folders import companion

if TYPE_CHECKING:
    from runtime.generation.text.grammar import Grammar

PromptSource = Iterable[int] | str | Iterable[Mapping[str, Any]]
_NOT_A_PROMPT = "a prompt is a string, a list of chat messages, or a list of integer token ids"


class Prompt(NamedTuple):
    tokens: array[int]
    is_chat: bool


class Prompts:
    """A model's tokenizer files, if it has them. Without them, or if they are damaged, token ids still work."""

    def __init__(self, model: Path | None, *, vocabulary: int | None, logits: int | None) -> None:
        self.text: Text | None = None
        self._vocabulary = vocabulary
        self._why_no_text = "the model was not opened from a file"
        if model is None:
            return
        try:
            self.text = Text(model, logits)
        except (ModelError, OSError) as error:
            self._why_no_text = str(error)
            if companion(model, "tokenizer.json").exists():
                warnings.warn(f"replies will have no text: {error}", stacklevel=1)

    def text_for(self, argument: str) -> Text:
        if self.text is None:
            raise FeedError(f"{argument} needs a tokenizer, but {self._why_no_text}")
        return self.text

    def encode(self, prompt: Any, tools: Tools | None) -> Prompt:
        is_chat = False
        if isinstance(prompt, str):
            tokens = self.text_for("a prompt that is not token ids").encode(prompt, chat=False)
        elif isinstance(prompt, bytes | bytearray | Set | Mapping):  # whose elements might pass for token ids
            raise FeedError(_NOT_A_PROMPT)
        else:
            tokens = _listed(prompt)
            is_chat = bool(tokens) and isinstance(tokens[0], Mapping)
        if is_chat:
            tokens = self.text_for("a prompt that is not token ids").encode_messages(tokens, tools)
        return Prompt(arguments.token_ids(tokens, self._vocabulary), is_chat)

    def reader_and_grammar(
        self, prompt: Prompt, *, stop: Any, json_schema: Any, tools: Tools | None, end_tokens: Set[int]
    ) -> tuple[Reader | None, Grammar | None]:
        stops = checked_stops(stop)
        schema = None if json_schema is None else json_object("json_schema", json_schema)
        for argument, value in (("stop", stops), ("json_schema", schema), ("tools", tools)):
            if value is not None:
                self.text_for(argument)
        if self.text is None:
            return None, None
        grammar = None
        if schema is not None or (tools and tools.is_required):
            grammar = self.text.grammar(prompt.tokens, schema, tools, end_tokens)
        reader = self.text.reader(
            prompt.tokens,
            continues=not prompt.is_chat,
            stops=stops,
            tools=tools,
            has_schema=schema is not None,
            unspoken=end_tokens if grammar else (),
        )
        return reader, grammar


def _listed(prompt: Any) -> list[Any]:
    try:
        return list(prompt)
    except TypeError:
        raise FeedError(_NOT_A_PROMPT) from None
