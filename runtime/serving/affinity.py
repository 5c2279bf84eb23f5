"""Telling which requests belong to one conversation, so that they go to the replica that has its prefix."""

from __future__ import annotations

import hashlib
from itertools import takewhile

from runtime.serving.bodies import parse
from runtime.serving.protocol import ChatBody, CompletionBody

_PROMPT_START = 256  # characters, or token ids


def conversation_key(path: str, raw: bytes) -> str | None:
    """A digest of what every turn repeats. None for a request that any replica answers as well as another.

    A chat's includes the user's first message, or else one system prompt would bring all chats to one replica.
    """
    start: object
    if path == "/v1/chat/completions":
        messages = parse(raw, ChatBody).messages
        instructions = len(list(takewhile(lambda message: message.get("role") != "user", messages)))
        start = [message.get("content") for message in messages[: instructions + 1]]
    elif path == "/v1/completions":
        start = parse(raw, CompletionBody).prompt[0][:_PROMPT_START]
    else:
        return None
    return hashlib.sha256(ascii(start).encode()).hexdigest()
