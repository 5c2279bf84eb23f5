"""One reply's tokens to its answer, its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from runtime.errors import FeedError
from runtime.generation.text.decoder import Decoder
from runtime.generation.text.markers import Markers
from runtime.generation.text.splitter import Splitter
from runtime.generation.text.syntax import Family
from runtime.generation.text.tokenizer import INCOMPLETE
from runtime.generation.text.tool_calls import ToolCall, read_calls
from runtime.generation.text.tools import Tools

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000


def checked_stops(stop: Any) -> Markers | None:
    strings = [stop] if isinstance(stop, str) else stop
    if strings is None:
        return None
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise FeedError("stop must be a string or a list of strings")
    if len(strings) > MAX_STOPS:
        raise FeedError(f"stop may have at most {MAX_STOPS} strings, not {len(strings)}")
    if not all(0 < len(each) <= MAX_STOP_LENGTH for each in strings):
        raise FeedError(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters")
    return Markers(strings) if strings else None


class Reader:
    """The cost of a token does not grow with the reply.

    Args:
        unspoken: The tokens that are not decoded, each with the marker that it is, or with "".

    Attributes:
        has_stopped: A stop string has come, so no more tokens may be read.
        tool_calls: They are known after the last token.
    """

    def __init__(
        self,
        decoder: Decoder,
        splitter: Splitter,
        *,
        unspoken: Mapping[int, str],
        stops: Markers | None,
        tools: Tools | None,
        family: Family,
    ) -> None:
        self.has_stopped = False
        self.tool_calls: list[ToolCall] = []
        self._decoder = decoder
        self._splitter = splitter
        self._unspoken = unspoken
        self._stops = stops
        self._tools = tools
        self._family = family
        self._held = ""  # the end of the answer, which may be the beginning of a stop string

    def read(self, token: int, *, is_last: bool) -> tuple[str, str]:
        """What this token adds to the answer and to the reasoning. The last one brings all that was held back."""
        marker = self._unspoken.get(token)
        if marker is None:
            text = self._decoder.step(token)
        elif marker and self._splitter.heeds(marker):
            text = self._decoder.flush() + marker
        else:
            text = ""
        answer, reasoning = self._splitter.feed(text)
        if is_last or (self._stops is not None and self._ends_in_stop(self._stops, answer)):
            last_answer, last_reasoning = self._finish(answer)
            return last_answer, reasoning + last_reasoning
        if self._stops is None:
            return answer, reasoning
        answer = self._held + answer
        end = self._stops.undecided_from(answer)
        self._held = answer[end:]
        return answer[:end], reasoning

    def read_all(self, tokens: Iterable[int]) -> Iterator[tuple[str, str]]:
        """As `read`, for one who cannot tell which token is the last. It takes none after a stop string."""
        for token in tokens:
            yield self.read(token, is_last=False)
            if self.has_stopped:
                return
        yield self._finish("")

    def _ends_in_stop(self, stops: Markers, answer: str) -> bool:
        """Whether the answer would have a stop string if it ended here."""
        answer += self._splitter.possible_answer(self._decoder.pending().rstrip(INCOMPLETE))
        self.has_stopped = stops.find(self._held + answer) is not None
        return self.has_stopped

    def _finish(self, answer: str) -> tuple[str, str]:
        """The rest of the answer, of which `answer` has not been given out yet, and the rest of the reasoning."""
        rest, reasoning = self._splitter.feed(self._decoder.flush(), is_last=True)
        answer = self._held + answer + rest
        if self._tools is not None:
            calls, rest = read_calls("".join(self._splitter.markup), self._tools, self._family)
            self.tool_calls = calls[:1] if self._tools.is_single else calls
            answer += rest
        if self._stops is not None and (stop := self._stops.find(answer)):
            self.has_stopped = True
            answer = answer[: stop.start()]
        return answer, reasoning
