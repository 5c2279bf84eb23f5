"""Holds a reply to a JSON schema or to tool calls, with llguidance."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence, Set
from contextlib import suppress
from copy import copy
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np

from runtime.errors import FeedError
from runtime.generation.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LONGEST_ERROR = 300
_ASIDES = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*")
_FRAGILE_KEYWORDS = ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MOST_THREADS = 8
_OWN_END = {
    "content": "<|end of the grammar|>",
    "special": True,
    "normalized": False,
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
}


class Vocabulary:
    """The tokens, as llguidance wants them. It takes up to a second to build, so requests share it.

    Its end token is one that the tokenizer lacks, since each request may have end tokens of its own.

    Attributes:
        special: The added tokens that no text in a grammar matches.
    """

    def __init__(self, tokenizer: Tokenizer, logits: int | None) -> None:
        self.logits = logits or tokenizer.size
        self.own_end = tokenizer.size
        fields = json.loads(tokenizer.source)
        fields["added_tokens"] = [*fields.get("added_tokens", ()), {"id": self.own_end, **_OWN_END}]
        size = max(self.logits, self.own_end + 1)
        self.library = llguidance.LLTokenizer(json.dumps(fields), n_vocab=size, eos_token=self.own_end)
        self.special = {text: token for text, token in tokenizer.added.items() if self.library.is_special_token(token)}
        self._threads = llguidance.LLExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

    def masks(self, matchers: Sequence[llguidance.LLMatcher]) -> np.ndarray:
        """A row for each. It is one call, since each call lets another thread take the interpreter."""
        rows = llguidance.numpy.allocate_token_bitmask(len(matchers), self.library.vocab_size)
        placed = [(matcher, row) for row, matcher in enumerate(matchers)]
        llguidance.numpy.fill_next_token_bitmask_par(self._threads, placed, rows)
        return rows


class Grammar:
    """Where one reply stands in its grammar. `argument` is what an error blames."""

    def __init__(self, vocabulary: Vocabulary, lark: str, *, end_tokens: Set[int], argument: str) -> None:
        self.vocabulary = vocabulary
        self.matcher = llguidance.LLMatcher(vocabulary.library, lark, log_level=0, limits=_LIMITS)
        self.computed: np.ndarray | None = None  # llguidance's mask for the next token
        self._argument = argument
        self._end_tokens = frozenset(token for token in end_tokens if token < vocabulary.logits)
        self.mask()  # the first is the dearest, and shows a schema that nothing meets

    @staticmethod
    def compute_masks(grammars: Sequence[Grammar]) -> None:
        """Do for all of a step's grammars at once what `mask` would do for each."""
        if due := [grammar for grammar in grammars if grammar.computed is None]:
            rows = due[0].vocabulary.masks([grammar.matcher for grammar in due])
            for grammar, row in zip(due, rows, strict=True):
                grammar.computed = row

    def advance(self, token: int) -> bool:
        """Take a token that is no end token. True if the reply is then whole, and has no end token to say so."""
        self.computed = None
        self.matcher.consume_token(token)
        self._check()
        return not self._end_tokens and self.matcher.is_stopped()

    def mask(self) -> np.ndarray:
        """A bit for each token that may come next, in 32-bit words, as the sampler takes it."""
        if self.computed is None:
            self.computed = np.frombuffer(bytearray(self.matcher.compute_bitmask()), np.int32)
        self._check()
        bits = self.computed.data.cast("B")
        may_end = self.matcher.is_accepting()
        _set_bit(bits, self.vocabulary.own_end, False)
        for token in self._end_tokens:
            _set_bit(bits, token, may_end)
        return self.computed[: -(-self.vocabulary.logits // 32)]

    def masks_along(self, drafts: Sequence[int]) -> np.ndarray:
        """A row as from `mask` for the next token, and one after each draft that the reply could go on from."""
        masks = [self.mask()]
        if drafts:
            ahead = copy(self)
            ahead.matcher = self.matcher.deep_copy()
        with suppress(FeedError):  # which the reply meets again, if it does take that token
            for token in drafts:
                is_allowed = masks[-1][token // 32] >> token % 32 & 1
                if not is_allowed or token in self._end_tokens or ahead.advance(token):
                    break
                masks.append(ahead.mask())
        return np.stack(masks) if drafts else masks[0][None]

    def _check(self) -> None:
        if self.matcher.is_error():
            raise FeedError(f"{self._argument} cannot be enforced: {_reason(self.matcher.get_error())}")


def _reason(error: str) -> str:
    """llguidance's message, without its place in the grammar and its advice, which are of no use to the user."""
    first, *others = error.split("\n")
    causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return "".join([_ASIDES.sub("", first), *causes])[:_LONGEST_ERROR]


def enforceable(schema: Any) -> Any:
    """A copy without the patterns and bounds that llguidance refuses even when it is lenient, such as a look-ahead."""
    if isinstance(schema, list):
        return list(map(enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("const", "enum") and not isinstance(value, dict) else enforceable(value)
        for key, value in schema.items()
        if key not in _FRAGILE_KEYWORDS or isinstance(value, dict) or _compiles({key: value})
    }


def _compiles(schema: dict[str, Any]) -> bool:
    return not llguidance.LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def _set_bit(bits: memoryview, index: int, value: bool) -> None:
    byte, bit = divmod(index, 8)
    bits[byte] = bits[byte] & ~(1 << bit) | value << bit
