"""Decides how many tokens to draft, from how often drafts are right and how long steps take. No device is in it."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from runtime.generation.engine.table import MAX_SCORED

WIDTHS = (1, 3, MAX_SCORED - 1)  # the most drafts for a request in one step

_MEMORY = 0.8  # what is left of the weight of a request's earlier guesses after each new one
_LEAST_CHANCE = 0.05  # that a draft is reached and accepted, for it to be worth its row
_LEAST_GAIN = 1.03
_KEPT_TIMES = 5
_ENOUGH_TIMES = 3
_STEPS_BEFORE_COMPARING = 8  # with drafts, before a few without are timed
_LIFETIME = 512  # of a time, in steps. Contexts grow, and other programs come and go


@dataclass
class Record:
    """How a request's drafts have fared. A guess counts whether or not the model has verified it."""

    right: float = 0.75
    guesses: float = 1.0
    position: int = 0  # of the first token of `guess`
    guess: list[int] = field(default_factory=list)  # as far as it has not been scored

    @property
    def acceptance(self) -> float:
        return self.right / self.guesses

    def score(self, tokens: Sequence[int]) -> None:
        """Hold the guess against the request's tokens. What follows a wrong token tells nothing."""
        for token in tokens[self.position : self.position + len(self.guess)]:
            is_right = self.guess.pop(0) == token
            self.position += 1
            self.right = _MEMORY * self.right + is_right
            self.guesses = _MEMORY * self.guesses + 1
            if not is_right:
                self.guess = []
                return

    def expected(self, count: int) -> float:
        """How many of so many drafts will be accepted."""
        chance = min(self.acceptance, 1 - 1e-6)
        return chance * (1 - chance**count) / (1 - chance)


class Governor:
    """Steps are compared with those that have about as many requests."""

    def __init__(self) -> None:
        self._steps = 0
        self._times: dict[tuple[int, int], deque[float]] = defaultdict(partial(deque, maxlen=_KEPT_TIMES))
        self._last_timed: dict[tuple[int, int], int] = {}
        self._uncompared: Counter[int] = Counter()  # steps with drafts, since one without had a time

    def timed(self, requests: int, drafts: int, seconds: float) -> None:
        """A step whose longest draft had so many tokens has taken so long, with the drafter's work."""
        load = requests.bit_length()
        key = (load, next(width for width in (0, *WIDTHS) if width >= drafts))
        if self._time(*key) is None and len(self._times[key]) >= _ENOUGH_TIMES:
            self._times[key].clear()
        self._steps += 1
        self._times[key].append(seconds)
        self._last_timed[key] = self._steps
        self._uncompared[load] = self._uncompared[load] + bool(drafts) if self._time(load, 0) is None else 0

    def _time(self, load: int, width: int) -> float | None:
        times = self._times[load, width]
        if len(times) < _ENOUGH_TIMES or self._steps - self._last_timed[load, width] > _LIFETIME:
            return None
        return sorted(times)[len(times) // 2]

    def cost(self, requests: int, width: int) -> float:
        """In steps without drafts. One that is not known is taken to be low, so that it gets tried."""
        plain = self._time(requests.bit_length(), 0)
        drafted = self._time(requests.bit_length(), width)
        return drafted / plain if drafted and plain else 1.1 + 0.02 * width

    def width(self, requests: int, offers: Sequence[tuple[Record, int]]) -> int:
        """The one that gives the most tokens in a given time, or 0. An offer says how many drafts can be had."""
        if not offers or self._uncompared[requests.bit_length()] >= _STEPS_BEFORE_COMPARING:
            return 0
        gains = {0: _LEAST_GAIN}
        for width in WIDTHS:
            tokens = requests + sum(record.expected(min(count, width)) for record, count in offers)
            gains[width] = tokens / requests / self.cost(requests, width)
        return max(gains, key=gains.__getitem__)

    def useful(self, record: Record, width: int) -> int:
        """How many of so many drafts have a fair chance."""
        return sum(record.acceptance**count >= _LEAST_CHANCE for count in range(1, width + 1))

    def could_pay(self, requests: int) -> bool:
        """Whether drafts would, if they were always right."""
        return any(width + 1 > _LEAST_GAIN * self.cost(requests, width) for width in WIDTHS)


class FullWidth(Governor):
    """Drafts all that it can, whatever that gains. It is for tests and benchmarks."""

    def width(self, requests: int, offers: Sequence[tuple[Record, int]]) -> int:
        return WIDTHS[-1] if offers else 0

    def useful(self, record: Record, width: int) -> int:
        return width
