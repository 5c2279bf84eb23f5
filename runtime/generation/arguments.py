"""Checks of what users pass to `Generator` and `Engine`. Each raises `FeedError`, or returns the value to use."""

from __future__ import annotations

import array
import numbers
import secrets
import struct
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from runtime.errors import FeedError

DEFAULT_NEW_TOKENS = 256
NOT_TOKEN_IDS = "a prompt is a list of integer token ids; tokenize text first"


def whole(name: str, number: Any, least: int) -> int:
    if not isinstance(number, numbers.Integral) or number < least:
        raise FeedError(f"{name} must be a whole number from {least} up, not {number!r}")
    return int(number)


def token_ids(prompt: Iterable[int], vocabulary: int | None) -> array.array[int]:
    vocabulary = vocabulary or 2**31
    try:
        tokens = list(prompt)
        ids = array.array("i", struct.pack(f"{len(tokens)}i", *tokens))  # which is far quicker than a loop
    except TypeError as error:
        raise FeedError(NOT_TOKEN_IDS) from error
    except struct.error as error:
        if not all(isinstance(token, numbers.Integral) for token in tokens):
            raise FeedError(NOT_TOKEN_IDS) from error
        raise _out_of_range(tokens, vocabulary) from None
    if not ids:
        raise FeedError("a prompt is empty; give at least one token")
    if np.frombuffer(ids, np.uint32).max() >= vocabulary:  # and so is a negative one, without its sign
        raise _out_of_range(ids, vocabulary)
    return ids


def _out_of_range(tokens: Iterable[int], vocabulary: int) -> FeedError:
    outside = next(token for token in tokens if not 0 <= token < vocabulary)
    return FeedError(f"token id {outside} is out of range (0 to {vocabulary - 1}); check the tokenizer")


def usual_new_tokens(room: int, preferred: int | None = None) -> int:
    return max(min(preferred or DEFAULT_NEW_TOKENS, room), 1)


def new_tokens(prompt_length: int, asked: Any, *, context: int, is_own_limit: bool) -> int:
    """With `is_own_limit`, `context` is all that the model can take."""
    count = whole("max_new_tokens", asked, 0)
    if prompt_length + count <= context:
        return count
    limit = f"max_context = {context}; raise it, or ask for fewer"
    if is_own_limit:
        limit = f"the model's own context of {context}; ask for fewer"
    raise FeedError(f"{prompt_length} prompt tokens and {count} new ones exceed {limit}")


def end_tokens(tokens: Any) -> frozenset[int]:
    if not isinstance(tokens, Collection):
        raise FeedError(f"end_tokens is a list of token ids, not {tokens!r}")
    return frozenset(whole("an end token", token, 0) for token in tokens)


def seed(given: Any) -> int:
    """A random one if none is given."""
    return secrets.randbits(32) if given is None else whole("seed", given, 0) % 2**32
