"""What guesses a reply's next tokens. A wrong guess costs time, and changes nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from operator import index

from runtime.errors import FeedError
from runtime.generation.engine.failures import callback_failure
from runtime.generation.engine.model import Job

DraftFunction = Callable[[list[int], int], Iterable[int]]  # from the tokens so far and a count, up to so many more
Proposal = list[int] | FeedError  # or why its request must end

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 16


class Drafter(ABC):
    is_free: bool  # asking it takes no time to speak of
    size = 0  # the bytes that it holds on the device
    fallback: str | None = None  # why a draft model's state passes through the host

    @abstractmethod
    def propose(self, counts: Mapping[Job, int]) -> dict[Job, Proposal]:
        """Up to so many tokens that may follow those of each job."""

    def serves(self, job: Job) -> bool:
        return True

    def forget(self, job: Job) -> None:  # noqa: B027
        """It has ended."""

    def forget_all(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        """Free its memory."""


class NoDrafter(Drafter):
    is_free = True

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, Proposal]:
        return {}


class FunctionDrafter(Drafter):
    is_free = True

    def __init__(self, function: DraftFunction) -> None:
        self._function = function

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, Proposal]:
        return {job: self._proposal(job, count) for job, count in counts.items()}

    def _proposal(self, job: Job, count: int) -> Proposal:
        try:
            return list(map(index, islice(self._function(job.tokens[job.padding :].tolist(), count), count)))
        except (Exception, SystemExit) as error:  # of the user's own function
            return callback_failure("draft", error)


class NgramDrafter(Drafter):
    is_free = True

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, Proposal]:
        return {job: ngram(job.tokens, count) for job, count in counts.items()}


def ngram(tokens: array[int], count: int) -> list[int]:
    """What followed the longest earlier match of the last tokens, and of those the latest."""
    size = tokens.itemsize
    data = tokens.tobytes()
    end = None  # of the best match so far, in bytes
    limit = len(data) - size
    length = _SHORTEST_MATCH * size
    while length <= _LONGEST_MATCH * size and (start := data.rfind(data[-length:], 0, limit)) >= 0:
        limit = start + length
        if start % size:  # these bytes straddle tokens
            limit -= 1
            continue
        end = limit
        length += size
    if end is None:
        return []
    following = tokens[end // size : end // size + count].tolist()
    return (following * count)[:count]  # a match close to the end has a short period, which goes on
