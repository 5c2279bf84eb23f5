"""A request as the scheduler sees it, and what a step does for it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

DRAWN = -1  # stands for a token that the device has drawn, and the host has not seen yet


@dataclass(eq=False, kw_only=True, slots=True)
class Tenancy:
    """What a request holds from its admission until it ends or is preempted."""

    slot: int
    computed: int  # the tokens whose state is in place, or will be once the queued steps have run
    pages: list[list[int]]  # for each group, a page for each stretch of tokens
    dropped: list[int]  # for each group, the leading entries of `pages` that it does not hold
    published: int  # the leading pages that have been offered to the prefix cache
    marks: tuple[int, ...]  # the lengths in its prompt at which a snapshot is kept
    last_snapshot: bytes | None = None  # the key of the one from its reply, which the next one replaces


@dataclass(eq=False, kw_only=True, slots=True)
class Request:
    tokens: array[int]  # of 32 bits, as a device takes them: the prompt, then those that the host has seen drawn
    max_new_tokens: int
    runs_ahead: bool = True  # whether a step may be queued before the host has seen the last token
    prompt_length: int = field(init=False)
    cached_tokens: int | None = None  # found in the prefix cache at its first admission
    tenancy: Tenancy | None = None
    queued: int = 0  # its work that has not completed
    unseen: int = 0  # the tokens that such work draws
    ended: bool = False
    keys: list[bytes] = field(default_factory=list)  # of no tokens, and then of the tokens to the end of each page

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unseen

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()


@dataclass(eq=False, slots=True)
class Work:
    """Some tokens of one request, to be put through the model."""

    request: Request
    tenancy: Tenancy
    past: int
    tokens: Sequence[int]
    samples: bool  # they are the last that it has, so the next one is drawn
    snapshot: int | None  # where its slot is copied afterwards
    drafted: int = 0  # of its last tokens. A token is drawn before each of those too, and it is kept if they are equal

    @property
    def end(self) -> int:
        return self.past + len(self.tokens)


class Start(NamedTuple):
    """A request takes a slot, and goes on from `length` tokens that the prefix cache had."""

    request: Request
    slot: int
    length: int
    snapshot: int | None  # to fill the slot from


class PageRun(NamedTuple):
    """Entries of a slot's page table, from number `first` on."""

    slot: int
    group: int
    first: int
    pages: list[int]


@dataclass
class Step:
    """To be carried out in the order of its fields."""

    freed_slots: list[int] = field(default_factory=list)
    page_runs: list[PageRun] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    rewinds: list[Start] = field(default_factory=list)  # as a start, from what the request's own slot and pages hold
    work: list[Work] = field(default_factory=list)

    def add_pages(self, run: PageRun) -> None:
        """A run that goes on from the last one joins it, since each is a write to the device."""
        if self.page_runs:
            last = self.page_runs[-1]
            if (last.slot, last.group, last.first + len(last.pages)) == (run.slot, run.group, run.first):
                self.page_runs[-1] = last._replace(pages=last.pages + run.pages)
                return
        self.page_runs.append(run)
