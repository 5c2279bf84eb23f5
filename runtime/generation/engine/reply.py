"""A request's tokens on their way from the engine's thread to the user's."""

from __future__ import annotations

import asyncio
import copy
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from runtime.generation.sampling import Logprobs

if TYPE_CHECKING:
    from runtime.generation.text.reader import Reader
    from runtime.generation.text.tool_calls import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class Piece:
    """One new token.

    Attributes:
        logprobs: If they were asked for.
        text: What the token adds to the answer. Text that is not yet certain comes with a later piece.
        reasoning: Likewise, what it adds to the reasoning.
    """

    token: int
    logprobs: Logprobs | None = None
    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """All that a request has given.

    Attributes:
        tokens: The new ones, with the end token if one came.
        finish_reason: `stop` after an end token or a stop string, or `tool_calls` if there are any; `length` after
            `max_new_tokens`; or `cancelled`.
        cached_tokens: The tokens of the prompt whose state came from the prefix cache.
        logprobs: One for each token, if they were asked for.
        text: The answer, which the pieces join to. It is empty if the model has no tokenizer.
        reasoning: What the model has marked as such.
        tool_calls: The functions that it asks to have called.
        prompt_tokens: The length of the prompt.
    """

    tokens: list[int]
    finish_reason: FinishReason
    cached_tokens: int
    logprobs: list[Logprobs] | None
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_tokens: int = field(default=0, compare=False)


class _Waiter(NamedTuple):
    loop: asyncio.AbstractEventLoop | None  # on which to call `wake`; None for any thread
    wake: Callable[[], None]


class Channel:
    """The engine's end. It does not keep the `Reply` alive, so that a reply which is dropped can cancel its request.

    It needs no lock: the engine adds news before it takes the waiters, and a reader enlists before it looks for news.
    """

    def __init__(self, reader: Reader | None = None) -> None:
        self.reader = reader
        self.ticket = object()  # names the request, and keeps nothing of it alive
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []  # if they were asked for
        self.texts: list[str] = []  # if there is a reader
        self.reasonings: list[str] = []
        self.outcome: Completion | BaseException | None = None
        self.closed = threading.Event()
        self.waiters: deque[_Waiter] = deque()
        self.end_waiters: deque[_Waiter] = deque()

    def add(self, token: int, logprobs: Logprobs | None, reason: FinishReason | None) -> FinishReason | None:
        """Takes and returns the reason why this token is the last, if it is. Those who wait hear at `announce`."""
        if (reader := self.reader) is not None:
            text, reasoning = reader.read(token, is_last=reason is not None)
            self.texts.append(text)
            self.reasonings.append(reasoning)
            if reader.has_stopped or reason == "stop":
                reason = "tool_calls" if reader.tool_calls else "stop"
        if logprobs is not None:
            self.logprobs.append(logprobs)
        self.tokens.append(token)
        return reason

    def close(self, outcome: Completion | BaseException) -> None:
        self.outcome = outcome
        self.closed.set()
        self.waiters.extend(self.end_waiters)
        announce([self])

    def piece(self, index: int) -> Piece:
        logprobs = self.logprobs[index] if self.logprobs else None
        if self.reader is None:
            return Piece(self.tokens[index], logprobs)
        return Piece(self.tokens[index], logprobs, self.texts[index], self.reasonings[index])

    def has_news(self, seen: int) -> bool:
        """For one who has seen so many tokens."""
        return self.outcome is not None or len(self.tokens) > seen

    def wake_at_news(self, seen: int, waiter: _Waiter) -> None:
        """Wake it at the next change, and also now if there is news."""
        self.waiters.append(waiter)
        if self.has_news(seen):
            waiter.wake()


def announce(channels: Iterable[Channel]) -> None:
    """Wake those who wait. An event loop is called once for all, since each call hands it the interpreter's lock."""
    by_loop = defaultdict(list)
    for channel in channels:
        for _ in range(len(channel.waiters)):
            loop, wake = channel.waiters.popleft()
            by_loop[loop].append(wake)
    for loop, wakes in by_loop.items():
        if loop is None:
            _call_all(wakes)
            continue
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_call_all, wakes)


def _call_all(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


class Source(Protocol):
    """What a reply needs of the engine's worker."""

    def cancel(self, ticket: object) -> None: ...

    def check_can_wait(self) -> None: ...


class Reply:
    """What `Engine.submit` returns. Iterate over it, with `for` or `async for`, or wait for its `result`.

    Each iteration starts at the first token. If the request fails, it raises after the tokens that came.
    A reply that nothing refers to any more is cancelled.
    """

    def __init__(self, channel: Channel, source: Source, engine: object) -> None:
        self._channel = channel
        self._source = source
        self._cancel = weakref.finalize(self, source.cancel, channel.ticket)
        self._engine = engine  # which would close if it were dropped

    def cancel(self) -> None:
        """End the request and free its memory, unless it has ended. It returns at once; `result` waits for the end."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Completion:
        """Wait for the end. After `timeout` seconds it raises `TimeoutError`, and the request goes on."""
        if self._channel.outcome is None:
            self._source.check_can_wait()
        if not self._channel.closed.wait(timeout):
            raise TimeoutError(f"the request has not ended after {timeout} seconds")
        outcome = self._channel.outcome
        assert outcome is not None
        if isinstance(outcome, BaseException):
            raise copy.copy(outcome) from outcome.__cause__  # a traceback on the shared one would keep this reply alive
        return outcome

    def __iter__(self) -> Iterator[Piece]:
        channel = self._channel
        seen = 0
        while True:
            if not channel.has_news(seen):
                self._source.check_can_wait()
                news = threading.Event()
                channel.wake_at_news(seen, _Waiter(None, news.set))
                news.wait()
            elif seen < len(channel.tokens):
                seen += 1
                yield channel.piece(seen - 1)
            else:
                self.result()
                return

    async def __aiter__(self) -> AsyncIterator[Piece]:
        async for pieces in self.batches():
            for piece in pieces:
                yield piece

    async def batches(self, pause: Callable[[], float] = float) -> AsyncIterator[list[Piece]]:
        """As `async for`, but it gives all the pieces that are waiting at once.

        After each batch it lets more gather for `pause()` seconds, or until the reply ends.
        """
        channel = self._channel
        loop = asyncio.get_running_loop()
        news = asyncio.Event()
        waiter = _Waiter(loop, news.set)
        channel.end_waiters.append(waiter)
        seen = 0
        if channel.outcome is None:
            self._source.check_can_wait()
        while True:
            has_ended = channel.outcome is not None
            count = len(channel.tokens)
            if seen < count:
                yield list(map(channel.piece, range(seen, count)))
                seen = count
                if (seconds := pause()) and channel.outcome is None:
                    news.clear()
                    loop.call_later(seconds, news.set)
                    await news.wait()
            elif has_ended:
                self.result()
                return
            else:
                news.clear()
                channel.wake_at_news(seen, waiter)
                await news.wait()
