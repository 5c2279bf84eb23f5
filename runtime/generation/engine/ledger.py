"""Who holds which slot, page and snapshot, and what the prefix cache can give. No memory is touched here."""

from __future__ import annotations

import hashlib
from itertools import takewhile
from typing import NamedTuple

from runtime.generation.engine.capacity import Capacity, PageGroup
from runtime.generation.engine.pool import Pool
from runtime.generation.engine.request import PageRun, Request, Start, Step, Tenancy, Work
from runtime.graph.interface import Independence


class _Match(NamedTuple):
    """How many leading pages of a request the cache has."""

    usable: int  # with a snapshot at their end, if the model needs one
    in_pages: int


class Ledger:
    def __init__(self, capacity: Capacity, independence: Independence) -> None:
        self._capacity = capacity
        self._independence = independence
        # If a prompt may not be cut, a token's state depends on its whole call.
        self._shares_prefixes = capacity.has_prefix_cache and independence.chunks.holds
        self.pools = [Pool(group.pages) for group in capacity.groups]
        self.snapshots = Pool(capacity.snapshots)
        self.free_slots = list(reversed(range(capacity.slots)))

    @property
    def tokens_held(self) -> int:
        return self.pools[0].held * self._capacity.page_tokens

    def admit(self, request: Request, first_call: int, step: Step) -> bool:
        """Give a request a slot and its cached pages, if there is room for all of its tokens so far."""
        if not self.free_slots:
            return False
        capacity = self._capacity
        match = self._match(request)
        length = match.usable * capacity.page_tokens
        dropped = [capacity.first_visible_page(group, length) for group in capacity.groups]
        found = [
            [pool.hold(key) for key in request.keys[first + 1 : match.usable + 1]]
            for pool, first in zip(self.pools, dropped, strict=True)
        ]
        last_boundary = (request.length - 1) // capacity.page_tokens
        marks = [pages * capacity.page_tokens for pages in (match.in_pages, last_boundary)]
        tenancy = request.tenancy = Tenancy(
            slot=self.free_slots.pop(),
            computed=length,
            pages=[[-1] * first + pages for first, pages in zip(dropped, found, strict=True)],
            dropped=dropped,
            published=match.usable,
            marks=tuple(marks) if capacity.snapshots and self._shares_prefixes else (),
        )
        for group, pool, pages in zip(capacity.groups, self.pools, found, strict=True):
            if len(pages) + pool.available < capacity.pages_needed(group, request.length, first_call):
                self.release(request)
                return False
        for index, pages in enumerate(found):
            step.add_pages(PageRun(tenancy.slot, index, dropped[index], pages))
        step.starts.append(Start(request, tenancy.slot, length, self._snapshot_at(request, match.usable)))
        return True

    def _snapshot_at(self, request: Request, pages: int) -> int | None:
        if not pages or not self._capacity.snapshots:
            return None
        snapshot = self.snapshots.hold(request.keys[pages])
        self.snapshots.release(snapshot)  # which makes it the most recently used
        return snapshot

    def _match(self, request: Request) -> _Match:
        """The last token is always left to run, for its logits."""
        if not self._shares_prefixes:
            return _Match(0, 0)
        side = bytes([sum(switch < request.length for switch in self._independence.switches)])
        if request.keys[:1] != [side]:  # tokens have other state on each side of a switch
            request.keys = [side]
        ends = set(range(1, (request.length - 1) // self._capacity.page_tokens + 1))
        for group, pool in zip(self._capacity.groups, self.pools, strict=True):
            ends &= self._complete_ends(request, group, pool, max(ends, default=0))
        in_pages = max(ends, default=0)
        if self._capacity.snapshots:
            ends = {end for end in ends if self.snapshots.has(request.keys[end])}
        return _Match(max(ends, default=0), in_pages)

    def _complete_ends(self, request: Request, group: PageGroup, pool: Pool, most: int) -> set[int]:
        """The numbers of pages after which a group has every page that the next token reads."""
        keys = (self._key(request, end) for end in range(1, most + 1))
        if group.window is None:
            return set(range(1, len(list(takewhile(pool.has, keys))) + 1))
        ends = set()
        last_missing = -1
        for end, key in enumerate(keys, 1):
            if not pool.has(key):
                last_missing = end - 1
            if last_missing < self._capacity.first_visible_page(group, end * self._capacity.page_tokens):
                ends.add(end)
        return ends

    def _key(self, request: Request, pages: int) -> bytes:
        """Of all tokens in so many leading pages."""
        size = self._capacity.page_tokens
        for index in range(len(request.keys) - 1, pages):
            tokens = request.tokens[index * size : (index + 1) * size]
            request.keys.append(hashlib.sha256(request.keys[-1] + tokens.tobytes()).digest())
        return request.keys[pages]

    def reach(self, tenancy: Tenancy) -> int:
        """The length up to which a request can get pages now."""
        pages = min(len(own) + pool.available for own, pool in zip(tenancy.pages, self.pools, strict=True))
        return pages * self._capacity.page_tokens

    def grow(self, tenancy: Tenancy, length: int, step: Step) -> None:
        missing = self._capacity.pages_for(length) - len(tenancy.pages[0])
        if missing <= 0:
            return
        for group, (own, pool) in enumerate(zip(tenancy.pages, self.pools, strict=True)):
            pages = [pool.take() for _ in range(missing)]
            step.add_pages(PageRun(tenancy.slot, group, len(own), pages))
            own += pages

    def draft_reach(self, tenancy: Tenancy) -> int:
        """The length up to which a request may be given drafts. They stop where a snapshot may be due."""
        if not tenancy.marks:
            return self.reach(tenancy)
        return self._capacity.pages_for(tenancy.computed) * self._capacity.page_tokens

    def take_snapshot(self, tenancy: Tenancy, length: int) -> int | None:
        """Where to copy the slot once it has `length` tokens, if that is worth it.

        A reply may end at any token, so each of its pages gets one, in place of the one before.
        """
        if not tenancy.marks or length % self._capacity.page_tokens or not self.snapshots.available:
            return None
        is_wanted = length in tenancy.marks or length > max(tenancy.marks)
        return self.snapshots.take() if is_wanted else None

    def completed(self, work: Work) -> None:
        """Offer what the work has computed to the prefix cache, and give back the pages that have left the window."""
        page_tokens = self._capacity.page_tokens
        if work.past % page_tokens + len(work.tokens) < page_tokens:  # it has filled no page
            return
        tenancy = work.tenancy
        if work.request.tenancy is tenancy:
            self._publish(work)
            self._slide(tenancy, work.end)
        if work.snapshot is not None:
            self.snapshots.release(work.snapshot)

    def _publish(self, work: Work) -> None:
        tenancy = work.tenancy
        full_pages = work.end // self._capacity.page_tokens
        if not self._shares_prefixes:
            return
        for own, pool in zip(tenancy.pages, self.pools, strict=True):
            for index in range(tenancy.published, full_pages):
                pool.publish(own[index], self._key(work.request, index + 1))
        tenancy.published = full_pages
        if work.snapshot is None:
            return
        key = self._key(work.request, full_pages)
        if self.snapshots.publish(work.snapshot, key) and work.end not in tenancy.marks:
            if tenancy.last_snapshot is not None:
                self.snapshots.forget(tenancy.last_snapshot)
            tenancy.last_snapshot = key

    def _slide(self, tenancy: Tenancy, length: int) -> None:
        """It keeps the window as it was at the last page boundary, so that a later turn can go on from there."""
        for index, group in enumerate(self._capacity.groups):
            if group.window is None:
                continue
            first = self._capacity.first_visible_page(group, length - length % self._capacity.page_tokens)
            for page in tenancy.pages[index][tenancy.dropped[index] : first]:
                self.pools[index].release(page)
            tenancy.dropped[index] = first

    def release(self, request: Request) -> None:
        """The last pages go first, so that the start of a prompt stays in the cache longest."""
        tenancy = request.tenancy
        assert tenancy is not None
        for own, first, pool in zip(tenancy.pages, tenancy.dropped, self.pools, strict=True):
            for page in reversed(own[first:]):
                pool.release(page)
        self.free_slots.append(tenancy.slot)
        request.tenancy = None
