"""Text to tokens and back, with the tokenizer and the chat template that lie beside a model."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.errors import FeedError, ModelError
from runtime.generation.text.decoder import Decoder, Runs
from runtime.generation.text.lark import GrammarWriter
from runtime.generation.text.markers import Markers
from runtime.generation.text.messages import for_template
from runtime.generation.text.reader import Reader
from runtime.generation.text.splitter import Outline, Splitter
from runtime.generation.text.syntax import HARMONY_ENDS, THINK, Family, find_syntax
from runtime.generation.text.template import ChatTemplate
from runtime.generation.text.tokenizer import Tokenizer
from runtime.generation.text.tools import Schema, Tools
from runtime.io.folders import companion

if TYPE_CHECKING:
    from runtime.generation.text.grammar import Grammar, Vocabulary

_TAIL_TOKENS = 32  # of a prompt, enough to hold a tag that is spelled in bytes


class Text:
    """Any thread may call it. `logits` is how many the model gives, if that is known.

    Attributes:
        end_tokens: Those that the tokenizer's files say end a turn.
    """

    def __init__(self, model: Path, logits: int | None = None) -> None:
        self.tokenizer = Tokenizer(companion(model, "tokenizer.json"))
        self._runs = Runs(self.tokenizer)
        self._template = ChatTemplate(model)
        self._syntax = find_syntax(self._template.source(with_tools=True), self.tokenizer.added)
        ends = [self._template.special_tokens.get("eos_token")]
        if self._syntax.family is Family.HARMONY:
            ends += HARMONY_ENDS
        found = (self.tokenizer.token_of(spelling) for spelling in ends if spelling)
        self.end_tokens = frozenset(token for token in found if token is not None)
        self._outlines = {kind: self._outline(*kind) for kind in product((False, True), repeat=2)}
        self._logits = logits
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()

    def _outline(self, has_tools: bool, has_schema: bool) -> tuple[Outline, dict[int, str]]:
        """With the tokens that are not decoded, as `Reader` takes them."""
        special = self.tokenizer.special
        outline = Outline(self._syntax, special.values(), has_tools=has_tools, has_schema=has_schema)
        unspoken = {token: spelling if spelling in outline.special else "" for token, spelling in special.items()}
        return outline, unspoken | dict.fromkeys(self.end_tokens, "")

    @property
    def has_template(self) -> bool:
        return bool(self._template.source(with_tools=False))

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """With `chat`, the prompt is a user's turn in the chat template, if there is one."""
        if chat and self.has_template:
            try:
                return self.encode_messages([{"role": "user", "content": prompt}])
            except (FeedError, ModelError) as error:
                raise ModelError(f"{error}; pass --raw to do without the template") from error
        return self.tokenizer.encode(prompt, add_special_tokens=True)

    def encode_messages(self, messages: Sequence[Any], tools: Tools | None = None) -> list[int]:
        return self.tokenizer.encode(self.render(messages, tools), add_special_tokens=False)

    def render(self, messages: Sequence[Any], tools: Tools | None = None) -> str:
        source = self._template.source(with_tools=tools is not None)
        adapted = for_template(messages, source, self._syntax.family)
        definitions = tools.definitions if tools else None
        if definitions and source and "tools" not in source:
            warnings.warn("the chat template has no place for tools, so the model is not told of them", stacklevel=1)
        if definitions and self._syntax.family is Family.HARMONY:  # whose template fails without a description
            definitions = [each | {"function": {"description": ""} | each["function"]} for each in definitions]
        try:
            return self._template.render(adapted, definitions)
        except FeedError:
            if all("content" in message for message in adapted):
                raise
        return self._template.render([{"content": ""} | each for each in adapted], definitions)  # as older ones need

    def reader(
        self,
        prompt: Sequence[int],
        *,
        continues: bool = True,
        stops: Markers | None = None,
        tools: Tools | None = None,
        has_schema: bool = False,
        unspoken: Iterable[int] = (),
    ) -> Reader:
        """With `continues`, the reply goes on with the prompt's text. `unspoken` are further tokens without text."""
        outline, usual = self._outlines[tools is not None, has_schema]
        opener = (self._syntax.reasoning or THINK).opener
        return Reader(
            Decoder(self._runs, prompt if continues else ()),
            Splitter(outline, is_reasoning=self._ends_with(prompt, opener)),
            unspoken=dict.fromkeys(unspoken, "") | usual if unspoken else usual,
            stops=stops,
            tools=tools,
            family=self._syntax.family,
        )

    def _ends_with(self, prompt: Sequence[int], tag: str) -> bool:
        return self.tokenizer.decode(prompt[-_TAIL_TOKENS:], keep_special=True).rstrip().endswith(tag)

    def stream(
        self,
        prompt: Sequence[int],
        tokens: Iterable[int],
        *,
        stops: Markers | None = None,
        on_reasoning: Callable[[str], None] | None = None,
    ) -> Iterator[str]:
        """The answer in `tokens`, as it becomes final. The reasoning goes to `on_reasoning`."""
        for answer, reasoning in self.reader(prompt, stops=stops).read_all(tokens):
            if reasoning and on_reasoning:
                on_reasoning(reasoning)
            if answer:
                yield answer

    def grammar(
        self, prompt: Sequence[int], schema: Schema | None, tools: Tools | None, end_tokens: Set[int]
    ) -> Grammar:
        """For a reply that must meet the schema or call one of the tools."""
        from runtime.generation.text.grammar import Grammar, Vocabulary, enforceable  # which most programs never need

        argument = "tools" if tools and tools.is_required else "json_schema"
        with self._vocabulary_lock:
            try:
                self._vocabulary = self._vocabulary or Vocabulary(self.tokenizer, self._logits)
            except ValueError as error:
                raise FeedError(f"{argument} cannot be enforced with this model's tokenizer: {error}") from None
        vocabulary = self._vocabulary
        tags = self._syntax.reasoning or THINK

        def compiled(tools: Tools | None) -> Grammar:
            lark = GrammarWriter(self._syntax, vocabulary.special).write(
                schema,
                tools,
                is_reasoning=self._ends_with(prompt, tags.opener),
                may_reason=not self._ends_with(prompt, tags.closer),
            )
            return Grammar(vocabulary, lark, end_tokens=end_tokens, argument=argument)

        try:
            return compiled(tools)
        except FeedError:
            if tools is None:
                raise
        try:
            parameters = {name: enforceable(each) for name, each in tools.parameters.items()}
        except RecursionError:
            raise FeedError("tools cannot be enforced: their parameters are nested too deeply") from None
        return compiled(replace(tools, parameters=parameters))
