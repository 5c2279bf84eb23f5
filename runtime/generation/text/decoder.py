"""Tokens to text, one at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from runtime.generation.text.tokenizer import INCOMPLETE, Tokenizer

_Tokens = tuple[int, ...]
_LOOKS_BACK = re.compile(r'"type":\s*"(?:BPEDecoder|CTC)"')  # with these, a token's text depends on the one before
_REMEMBERED_RUNS = 1 << 17
_LONGEST_REMEMBERED = 8


class Runs:
    """The text of a few tokens after some others, remembered for all replies.

    From tokenizers 1.0, each call of the library lets another thread take the interpreter for up to 5 ms. The engine's
    thread cannot afford that for every token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.fallback_bytes = tokenizer.fallback_bytes
        self._tokenizer = tokenizer
        self._streamed = lru_cache(_REMEMBERED_RUNS)(tokenizer.stream_step)
        self._decoded = lru_cache(_REMEMBERED_RUNS)(tokenizer.decode_after)
        self.any_context = () if _LOOKS_BACK.search(tokenizer.source) else self.whole_token(range(tokenizer.size))

    def final_text(self, context: _Tokens, run: _Tokens) -> str | None:
        """None if it ends in part of a character."""
        step = self._streamed if len(run) <= _LONGEST_REMEMBERED else self._tokenizer.stream_step
        return step(context, run)

    def text(self, context: _Tokens, run: _Tokens) -> str:
        decode = self._decoded if len(run) <= _LONGEST_REMEMBERED else self._tokenizer.decode_after
        return decode(context, run)

    def whole_token(self, tokens: Iterable[int]) -> _Tokens:
        """The first that has whole characters, or none."""
        tokenizer = self._tokenizer
        for token in tokens:
            if token in tokenizer.special or token in self.fallback_bytes:
                continue
            if tokenizer.token_bytes(token) and INCOMPLETE not in self.text((), (token,)):
                return (token,)
        return ()


class Decoder:
    """What `step` gives, followed by `pending`, is exactly what decoding all the tokens gives.

    A run of fallback bytes waits for its end, since one stray byte turns the whole run into U+FFFD.
    """

    def __init__(self, runs: Runs, before: Sequence[int] = ()) -> None:
        """`before` is the text that this continues. At the very start, many tokenizers drop a space."""
        self._runs = runs
        last = runs.whole_token(reversed(before))
        self._context = last and (runs.any_context or last)
        self._waiting: _Tokens = ()

    def step(self, token: int) -> str:
        """The text that this token makes final. It must not be a special one."""
        runs = self._runs
        self._waiting += (token,)
        text = None if token in runs.fallback_bytes else runs.final_text(self._context, self._waiting)
        if text is None:
            return ""
        self._context = runs.any_context or self._waiting
        self._waiting = ()
        return text

    def pending(self) -> str:
        """The rest of the text, if no more tokens come."""
        return self._runs.text(self._context, self._waiting) if self._waiting else ""

    def flush(self) -> str:
        """Give the rest, and go on as after a whole character."""
        rest = self.pending()
        if rest:
            self._context = self._runs.any_context or self._context
        self._waiting = ()
        return rest
