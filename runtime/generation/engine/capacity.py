"""How much an engine has room for, in pages, slots and tokens."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PageGroup:
    """The layers that keep the same tokens. They share a page table: a page has those tokens' rows in each of them."""

    window: int | None  # the tokens that a query sees, itself included; None for all
    pages: int


@dataclass(frozen=True, kw_only=True)
class Capacity:
    page_tokens: int
    groups: tuple[PageGroup, ...]  # the widest first
    slots: int  # the requests that can run at once. Each has a slot for the state that is not in pages
    snapshots: int  # copies of such state for the prefix cache; 0 if the model has none
    chunk: int  # the most tokens of one request in one step
    has_prefix_cache: bool = True

    @classmethod
    def of_whole_contexts(cls, *, context: int, slots: int, chunk: int) -> Capacity:
        """To the scheduler, a request's context is one page."""
        groups = (PageGroup(None, slots),)
        return cls(page_tokens=context, groups=groups, slots=slots, snapshots=0, chunk=chunk, has_prefix_cache=False)

    @property
    def cache_tokens(self) -> int:
        return self.groups[0].pages * self.page_tokens

    @property
    def token_budget(self) -> int:
        """Of one step. It leaves room for prompts even when every slot is decoding."""
        return max(self.chunk, 2 * self.slots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def first_visible_page(self, group: PageGroup, position: int) -> int:
        """The first page that the token at `position` reads."""
        return 0 if group.window is None else max(position + 1 - group.window, 0) // self.page_tokens

    def pages_needed(self, group: PageGroup, tokens: int, first_call: int) -> int:
        """The fewest pages with which a request gets through `tokens`, of which `first_call` go through at once."""
        if group.window is None:
            return self.pages_for(tokens)
        sliding = self.pages_for(group.window - 1) + 1
        return min(self.pages_for(tokens), max(sliding, self.pages_for(first_call)))
