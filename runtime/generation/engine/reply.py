"""A request's tokens on their way from the engine's thread to the user's."""

from __future__ import annotations

import asyncio
import copy
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from runtime.generation.sampling import Logprobs

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, slots=True)
class Piece:
    """One new token. It has `logprobs` if they were asked for."""

    token: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """All that a request has given.

    Attributes:
        tokens: The new ones, with the end token if one came.
        finish_reason: `stop` after an end token, `length` after `max_new_tokens`, or `cancelled`.
        cached_tokens: The tokens of the prompt whose state came from the prefix cache.
        logprobs: One for each token, if they were asked for.
    """

    tokens: list[int]
    finish_reason: FinishReason
    cached_tokens: int
    logprobs: list[Logprobs] | None


class Channel:
    """The engine's end. It does not keep the `Reply` alive, so that a reply which is dropped can cancel its request."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.outcome: Completion | BaseException | None = None
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._wakers: list[Callable[[], None]] = []

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self._wake()

    def close(self, outcome: Completion | BaseException) -> None:
        self.outcome = outcome
        self.closed.set()
        self._wake()

    def has_news(self, seen: int) -> bool:
        """For one who has seen so many pieces."""
        return self.outcome is not None or len(self.pieces) > seen

    def wake_at_news(self, seen: int, waker: Callable[[], None]) -> None:
        """Call `waker` once: now if there is news, and else at the next change."""
        with self._lock:
            if not self.has_news(seen):
                self._wakers.append(waker)
                return
        waker()

    def _wake(self) -> None:
        with self._lock:
            wakers = self._wakers
            self._wakers = []
        for waker in wakers:
            waker()


class Reply:
    """What `Engine.submit` returns. Iterate over it, with `for` or `async for`, or wait for its `result`.

    Each iteration starts at the first token. If the request fails, it raises after the tokens that came.
    A reply that nothing refers to any more is cancelled.
    """

    def __init__(self, channel: Channel, cancel: Callable[[], None], engine: object) -> None:
        self._channel = channel
        self._cancel = weakref.finalize(self, cancel)
        self._engine = engine  # which would close if it were dropped

    def cancel(self) -> None:
        """End the request and free its memory, unless it has ended. It returns at once; `result` waits for the end."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Completion:
        """Wait for the end. After `timeout` seconds it raises `TimeoutError`, and the request goes on."""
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
                news = threading.Event()
                channel.wake_at_news(seen, news.set)
                news.wait()
            elif seen < len(channel.pieces):
                seen += 1
                yield channel.pieces[seen - 1]
            else:
                self.result()
                return

    async def __aiter__(self) -> AsyncIterator[Piece]:
        channel = self._channel
        seen = 0
        while True:
            if not channel.has_news(seen):
                await _news(channel, seen)
            elif seen < len(channel.pieces):
                seen += 1
                yield channel.pieces[seen - 1]
            else:
                self.result()
                return


async def _news(channel: Channel, seen: int) -> None:
    loop = asyncio.get_running_loop()
    news = asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(news.set)

    channel.wake_at_news(seen, wake)
    await news.wait()
