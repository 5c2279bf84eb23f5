"""What carries out the scheduler's steps, and what it is told of each request."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.reply import Channel
from runtime.generation.engine.request import Request, Step, Work
from runtime.generation.sampling import Draw, Logprobs, Sampling

if TYPE_CHECKING:
    from runtime.generation.text.grammar import Grammar

TokenFilter = Callable[[list[int]], Any]  # from the tokens generated so far to a boolean for each token


class Drawn(NamedTuple):
    """What a pass has given. Only the entries of work that samples mean anything."""

    tokens: Sequence[int]  # for each work; -1 if no token could be drawn
    logprobs: Mapping[int, Logprobs | None]  # by the work's position, for the requests that asked
    further: Mapping[int, Sequence[Draw]] = {}  # likewise, the draw that follows each draft that is accepted

    @classmethod
    def of_several(cls, draws: Sequence[Sequence[Draw]]) -> Drawn:
        """From all that each work has drawn."""
        return cls(
            [own[0].token for own in draws],
            {index: own[0].logprobs for index, own in enumerate(draws)},
            {index: own[1:] for index, own in enumerate(draws)},
        )


Draws = Callable[[], Drawn]  # waits for a pass


@dataclass(eq=False, kw_only=True, slots=True)
class Job(Request):
    """A request with its settings, and the way to its reply."""

    sampling: Sampling
    seed: int
    end_tokens: frozenset[int]
    channel: Channel
    padding: int = 0  # of its leading tokens, which the mask hides. Only a `HostModel` takes any
    allowed_tokens: TokenFilter | None = None
    grammar: Grammar | None = None
    takes_drafts: bool = True
    allowed: np.ndarray | None = None  # what `allowed_tokens` has said of the next token
    allowed_bits: np.ndarray | None = None  # and what the grammar has of it and of that after each draft, a row each

    @property
    def is_masked(self) -> bool:
        return self.allowed_tokens is not None or self.grammar is not None


def job_of(request: Request) -> Job:
    assert isinstance(request, Job)
    return request


class Pass(NamedTuple):
    """Work that goes through the model together. `launch` raises `FeedError` if the model cannot take it."""

    work: Sequence[Work]
    launch: Callable[[], Draws]


class Model(ABC):
    """The model with the state of all requests. One thread at a time calls it, except for `report`."""

    capacity: Capacity
    context: int
    vocabulary: int | None  # of the logits
    passes_in_flight: int  # that may have been launched, and their draws not yet taken
    verified_requests: int  # the most for which drafts may be in one step
    not_drafted: str | None  # why that is 0, if drafts were asked for

    @abstractmethod
    def prepare(self, step: Step) -> None:
        """Do all that comes before the step's work."""

    @abstractmethod
    def passes(self, work: Sequence[Work]) -> Iterator[Pass]:
        """Each must be launched before the next is asked for."""

    @abstractmethod
    def last_logits(self) -> np.ndarray:
        """Those of the pass that was launched last, as `[requests, vocabulary]`: of each one's last draw."""

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """The keys of a session's report, with `replay` and `not_batched`."""
