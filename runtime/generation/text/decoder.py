"""Tokens to text, one at a time."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.generation.text.tokenizer import INCOMPLETE, Tokenizer


class Decoder:
    """What `step` gives, followed by `pending`, is exactly what decoding all the tokens gives.

    A run of fallback bytes waits for its end, since one stray byte turns the whole run into U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """`before` is the text that this continues. At the very start, many tokenizers drop a space."""
        self._tokenizer = tokenizer
        self._fallback_bytes = tokenizer.fallback_bytes
        self._shown = _last_whole_token(tokenizer, before)  # the tokens of the last text
        self._stream = tokenizer.open_stream(self._shown)
        self._waiting: list[int] = []  # the tokens since then
        self._streamed = 0  # how many of those the stream has

    def step(self, token: int) -> str:
        """The text that this token makes final. It must not be a special one."""
        waiting = self._waiting
        waiting.append(token)
        if token in self._fallback_bytes:
            return ""
        text = self._stream(waiting[self._streamed :])
        if text is None:
            self._streamed = len(waiting)
            return ""
        self._shown = waiting
        self._waiting = []
        self._streamed = 0
        return text

    def pending(self) -> str:
        """The rest of the text, if no more tokens come."""
        if not self._waiting:
            return ""
        decode = self._tokenizer.decode
        return decode(self._shown + self._waiting)[len(decode(self._shown)) :]

    def flush(self) -> str:
        """Give the rest, and go on as after a whole character."""
        rest = self.pending()
        if self._waiting:
            self._shown = _last_whole_token(self._tokenizer, self._shown + self._waiting)
            self._stream = self._tokenizer.open_stream(self._shown)
            self._waiting = []
            self._streamed = 0
        return rest


def _last_whole_token(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    """The last that has whole characters, or none. It is all the context that a decoder needs."""
    for token in reversed(tokens):
        if token in tokenizer.special or token in tokenizer.fallback_bytes:
            continue
        if tokenizer.token_bytes(token) and INCOMPLETE not in tokenizer.decode([token]):
            return [token]
    return []
