"""What a client is sent of a reply, whole or as events: as a chat completion, or as a text completion."""

from __future__ import annotations

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from runtime.generation.engine.reply import Completion, Piece
from runtime.generation.sampling import Logprobs

Json = dict[str, Any]
DONE = "data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # as OpenAI writes what JSON has no number for
_PLACEHOLDER = "\0"


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Format(ABC):
    """For one request. Its choices are numbered from 0, and `n` in a row have the same prompt."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, token_bytes: Callable[[int], bytes], *, n: int, streams_usage: bool) -> None:
        self._token_bytes = token_bytes
        self._n = n
        self._streams_usage = streams_usage
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._around_text: dict[int, list[str]] = {}  # for each choice, an event before and after its text

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, self._whole_content(done), done.logprobs, done.finish_reason)
            for index, done in enumerate(completions)
        ]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage(completions)}

    def opening(self, index: int) -> str:
        return ""

    def pieces(self, index: int, pieces: Sequence[Piece]) -> str:
        """One event for all of them, or none if they have nothing to show."""
        text = reasoning = ""
        for piece in pieces:
            text += piece.text
            reasoning += piece.reasoning
        logprobs = [piece.logprobs for piece in pieces if piece.logprobs] if pieces[0].logprobs else None
        if reasoning or logprobs:
            return self._chunk(index, self._new_content(text, reasoning), logprobs)
        if not text:
            return ""
        if index not in self._around_text:  # the usual event is put together without the JSON encoder, for speed
            example = self._chunk(index, self._new_content(_PLACEHOLDER, ""))
            self._around_text[index] = example.rsplit(quoted(_PLACEHOLDER), 1)
        return quoted(text).join(self._around_text[index])

    def closing(self, index: int, done: Completion) -> str:
        return self._chunk(index, self._new_content("", ""), finish_reason=done.finish_reason)

    def ending(self, completions: Sequence[Completion]) -> str:
        if not self._streams_usage:
            return DONE
        return (
            event(self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage(completions)}) + DONE
        )

    def _chunk(
        self, index: int, content: Json, logprobs: list[Logprobs] | None = None, finish_reason: str | None = None
    ) -> str:
        choice = self._choice(index, content, logprobs, finish_reason)
        usage = {"usage": None} if self._streams_usage else {}
        return event(self._head | {"object": self.chunk_object, "choices": [choice]} | usage)

    def _choice(self, index: int, content: Json, logprobs: list[Logprobs] | None, finish_reason: str | None) -> Json:
        shown = None if logprobs is None else self._logprobs(index, logprobs)
        return {"index": index, **content, "logprobs": shown, "finish_reason": finish_reason}

    def _usage(self, completions: Sequence[Completion]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = completions[:: self._n]
        prompt_tokens = sum(done.prompt_tokens for done in firsts)
        completion_tokens = sum(len(done.tokens) for done in completions)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }

    def _token_text(self, token: int) -> str:
        """Bytes that are no whole characters are written out, so that two such tokens do not look the same."""
        raw = self._token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    @abstractmethod
    def _whole_content(self, done: Completion) -> Json: ...

    @abstractmethod
    def _new_content(self, text: str, reasoning: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, logprobs: list[Logprobs]) -> Json:
        """Of the next tokens of a choice."""


class ChatFormat(Format):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self, index: int) -> str:
        return self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def closing(self, index: int, done: Completion) -> str:
        calls = [{"index": number} | call for number, call in enumerate(_tool_calls(done))]
        events = self._chunk(index, {"delta": {"tool_calls": calls}}) if calls else ""
        return events + super().closing(index, done)

    def _whole_content(self, done: Completion) -> Json:
        message: Json = {"role": "assistant", "content": done.text, "refusal": None} | _reasoning(done.reasoning)
        if done.tool_calls:
            message |= {"content": done.text or None, "tool_calls": _tool_calls(done)}
        return {"message": message}

    def _new_content(self, text: str, reasoning: str) -> Json:
        content = {"content": text} if text else {}
        return {"delta": content | _reasoning(reasoning)}

    def _logprobs(self, index: int, logprobs: list[Logprobs]) -> Json:
        content = [
            self._scored(each.token, each.logprob) | {"top_logprobs": [self._scored(*top) for top in each.top.items()]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float) -> Json:
        raw = list(self._token_bytes(token))
        return {"token": self._token_text(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": raw}


def _reasoning(text: str) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _tool_calls(done: Completion) -> list[Json]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in done.tool_calls
    ]


class TextFormat(Format):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, token_bytes: Callable[[int], bytes], *, n: int, streams_usage: bool) -> None:
        super().__init__(model, token_bytes, n=n, streams_usage=streams_usage)
        self._characters: Counter[int] = Counter()  # that the tokens of each choice have begun so far

    def _whole_content(self, done: Completion) -> Json:
        return self._new_content(done.text, done.reasoning)

    def _new_content(self, text: str, reasoning: str) -> Json:
        return {"text": text} | _reasoning(reasoning)

    def _logprobs(self, index: int, logprobs: list[Logprobs]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._characters[index])
            self._characters[index] += sum(not 0x80 <= byte < 0xC0 for byte in self._token_bytes(each.token))
        return {
            "tokens": [self._token_text(each.token) for each in logprobs],
            "token_logprobs": [max(each.logprob, _LEAST_LOGPROB) for each in logprobs],
            "top_logprobs": [
                {self._token_text(token): value for token, value in each.top.items()} for each in logprobs
            ],
            "text_offset": offsets,
        }
