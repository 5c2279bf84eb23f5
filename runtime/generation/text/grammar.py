"""Holds a reply to a JSON schema or to tool calls, with llguidance."""

from __future__ import annotations

import json
from collections.abc import Set

import llguidance
import numpy as np

from runtime.errors import FeedError
from runtime.generation.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LONGEST_ERROR = 300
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


class Grammar:
    """Where one reply stands in its grammar. `argument` is what an error blames."""

    def __init__(self, vocabulary: Vocabulary, lark: str, *, end_tokens: Set[int], argument: str) -> None:
        self._argument = argument
        self._logits = vocabulary.logits
        self._own_end = vocabulary.own_end
        self._end_tokens = frozenset(token for token in end_tokens if token < self._logits)
        self._matcher = llguidance.LLMatcher(vocabulary.library, lark, log_level=0, limits=_LIMITS)
        self._mask: np.ndarray | None = None
        self.mask()  # the first is the dearest, and shows a schema that nothing meets

    def advance(self, token: int) -> bool:
        """Take a token that is no end token. True if the reply is then whole, and has no end token to say so."""
        self._mask = None
        self._matcher.consume_token(token)
        self._check()
        return not self._end_tokens and self._matcher.is_stopped()

    def mask(self) -> np.ndarray:
        """A bit for each token that may come next, in 32-bit words, as the sampler takes it."""
        if self._mask is None:
            bits = bytearray(self._matcher.compute_bitmask())
            self._check()
            may_end = self._matcher.is_accepting()
            _set_bit(bits, self._own_end, False)
            for token in self._end_tokens:
                _set_bit(bits, token, may_end)
            self._mask = np.frombuffer(bits, np.int32, count=-(-self._logits // 32))
        return self._mask

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:_LONGEST_ERROR]
            raise FeedError(f"{self._argument} cannot be enforced: {reason}")


def _set_bit(bits: bytearray, index: int, value: bool) -> None:
    byte, bit = divmod(index, 8)
    bits[byte] = bits[byte] & ~(1 << bit) | value << bit
