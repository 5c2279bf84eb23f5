"""All that an engine will compile and allocate, chosen to fit its memory. Nothing here touches a device."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from runtime.errors import TooLargeError
from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.layout import PAGE_TOKENS, state_layout
from runtime.generation.engine.limits import (
    DRAFT_MODEL_CHUNK,
    VERIFIED_REQUESTS,
    Limits,
    calls_of,
    capacity_for,
    usual_longest_call,
)
from runtime.generation.engine.memory import StateMemory
from runtime.generation.engine.pass_plan import PassKind, PassPlanner
from runtime.generation.engine.table import MAX_SCORED
from runtime.generation.engine.variants import Lengths, Variants, decode_lengths, few_token_lengths, prompt_lengths
from runtime.graph.interface import Interface
from runtime.io.sizes import shown_size
from runtime.ops.routing import Target
from runtime.plan.footprint import Footprint, shared_arena_footprint
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.plan import Plan

# A decode plan is made for each of these numbers of requests, since routes and splits depend on them.
_DECODE_REQUESTS = {"cuda": (1, 4, 16, 32, 64, 128, 256), "webgpu": (1, 8, 64, 256)}
_PREFILL_REQUESTS = {"cuda": 16, "webgpu": 8}
# A lone prompt of up to so many tokens takes no longer than reading the weights, so it has a plan of its own.
_SHORT_PROMPT = {"cuda": 128}
SLOW_CHUNK = 64  # below this, a leaner route costs less time than a smaller chunk
_UNMEASURED_ROOM = 2 << 30  # bytes of state, on a device that does not say how much memory is free
_SHARE_OF_FREE_MEMORY = 0.9
_MAX_CONTEXT = 1 << 24  # the plans are checked at every length


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    capacity: Capacity
    memory: StateMemory
    context: int  # which may be less than was asked for, if the model's tables end earlier
    decode: tuple[Variants, ...]  # by their number of requests
    prefill: Variants | None  # None if the model takes one token at a time
    not_batched: str | None  # why each pass has only one request
    short_prefill: tuple[Variants, ...] = ()  # for few requests with few tokens. These are replayed
    verify: tuple[Variants, ...] = ()  # by their number of requests
    not_drafted: str | None = None  # why there are none of those, although they were asked for
    narrows_replays: bool = True  # whether a decode plan is also captured for fewer requests than it can take

    @property
    def plans(self) -> list[Plan]:
        kinds = (*self.decode, self.prefill, *self.short_prefill, *self.verify)
        return [plan for variants in kinds if variants for plan in variants.plans]

    def footprint(self) -> Footprint:
        state = self.memory.state_total(self.capacity)
        return shared_arena_footprint(self.plans, state=state, other=self.memory.other_total(self.capacity))


def logits_width(graph: Graph, interface: Interface) -> int | None:
    (logits,) = [value for value in graph.outputs if value.name == interface.logits]
    width = (graph.analysis.facts[logits].shape or (None,))[-1]
    return width if isinstance(width, int) else None


def device_vocabulary(graph: Graph, interface: Interface) -> int:
    """Raises `Unsupported` for a model that no plan can keep on the device."""
    vocabulary = logits_width(graph, interface)
    if not interface.state:
        raise Unsupported("the model has no cache")
    if vocabulary is None:
        raise Unsupported("the number of its logits is not a constant")
    return vocabulary


def draw_up(graph: Graph, interface: Interface, target: Target, limits: Limits) -> Blueprint:
    """Raises `Unsupported` if the model cannot stay on the device, and `TooLargeError` if it does not fit."""
    return _Sizer(graph, interface, target, limits).blueprint()


class _Sizer:
    def __init__(self, graph: Graph, interface: Interface, target: Target, limits: Limits) -> None:
        vocabulary = device_vocabulary(graph, interface)
        if limits.context > _MAX_CONTEXT:
            raise TooLargeError(f"on a GPU, max_context can be at most {_MAX_CONTEXT}, not {limits.context}")
        self._interface = interface
        self._backend = target.backend
        self._limits = limits
        self._can_cut = calls_of(interface).chunks.holds
        page_tokens = PAGE_TOKENS[target.backend]
        layout = state_layout(graph, interface, context=limits.context, page_tokens=page_tokens, slides=self._can_cut)
        self._memory = StateMemory(
            layout, target, vocabulary, VERIFIED_REQUESTS[target.backend][-1] if limits.verifies else 0
        )
        self._least_pages = -(-min(limits.context, limits.cache_tokens or limits.context) // page_tokens)
        self._usual_chunk = usual_longest_call(interface, target.backend, limits.context)
        if limits.is_draft_model:
            self._usual_chunk = min(self._usual_chunk, DRAFT_MODEL_CHUNK)
        alone = capacity_for(layout, interface, pages=self._least_pages, chunk=self._usual_chunk, slots=1)
        request_pages = tuple(group.pages for group in alone.groups)
        self._planner = PassPlanner(graph=graph, interface=interface, memory=self._memory, request_pages=request_pages)
        self._variants: dict[PassKind, Variants] = {}
        self._context = limits.context

    def blueprint(self) -> Blueprint:
        single = self._planned(PassKind(decode=True, requests=1, tokens=1))
        weights = shared_arena_footprint(single.plans).weights
        allowance = self._allowance()
        if allowance is not None and weights > allowance:
            raise TooLargeError(f"the weights alone take {shown_size(weights)}, and {self._limit(allowance)}")
        room = _UNMEASURED_ROOM if allowance is None else allowance - weights
        failure = None
        for chunk, slots, low_memory in self._settings(self._slots(room)):
            try:
                least = self._with_least_pages(chunk, slots, low_memory=low_memory)
            except TooLargeError as error:
                failure = error
                continue
            needed = least.footprint()
            if allowance is None or needed.total <= allowance:
                return self._with_more_pages(least, allowance or needed.total - needed.state + room)
            failure = self._refusal(least, allowance)
        assert failure is not None
        raise failure

    def _allowance(self) -> int | None:
        limits = self._limits
        if limits.budget is None and limits.free_bytes is not None:
            return int(limits.free_bytes * _SHARE_OF_FREE_MEMORY)
        return limits.budget

    def _slots(self, room: int) -> int:
        """Slots and their snapshots take at most half of the room, and each needs a page."""
        memory = self._memory
        each = sum(memory.slot_bytes.values()) + 2 * sum(memory.snapshot_bytes.values())
        return max(min(self._limits.most_slots(memory.layout.page_tokens), memory.most_slots(), room // 2 // each), 1)

    def _settings(self, slots: int) -> Iterator[tuple[int, int, bool]]:
        """A chunk, a number of slots, and whether to take lean routes: from the fastest to the smallest."""
        chunk = self._usual_chunk
        while True:
            yield chunk, slots, chunk < min(SLOW_CHUNK, self._usual_chunk)
            if chunk == 1 and slots == 1:
                return
            chunk = max(chunk // 4, 1) if chunk <= SLOW_CHUNK else chunk // 2
            slots = min(slots, max(chunk // 4, slots // 4, 1))

    def _with_least_pages(self, chunk: int, slots: int, *, low_memory: bool) -> Blueprint:
        decode, not_batched = self._decode_variants(slots, low_memory=low_memory)
        prefill = self._prefill_variants(chunk, decode[-1].kind.requests, low_memory=low_memory)
        verify, not_drafted = self._verify_variants(decode[-1].kind.requests, low_memory=low_memory)
        asked = self._limits.cache_tokens
        pages = self._least_pages if asked is None else -(-asked // self._memory.layout.page_tokens)
        return Blueprint(
            capacity=self._capacity(pages, chunk, slots),
            memory=self._memory,
            context=self._context,
            decode=decode,
            prefill=prefill,
            short_prefill=self._short_prefill_variants(chunk, decode[-1].kind.requests),
            verify=verify,
            not_drafted=not_drafted,
            not_batched=not_batched,
        )

    def _decode_variants(self, slots: int, *, low_memory: bool) -> tuple[tuple[Variants, ...], str | None]:
        """For as many requests as can share a pass, and the reason if none can."""
        found = [self._planned(PassKind(decode=True, requests=1, tokens=1))]
        for requests in sorted({min(each, slots) for each in _DECODE_REQUESTS[self._backend]} - {1}):
            try:
                found.append(self._planned(PassKind(decode=True, requests=requests, tokens=1, low_memory=low_memory)))
            except (Unsupported, TooLargeError) as reason:
                return tuple(found), str(reason) if len(found) == 1 else None
        return tuple(found), "there is one slot" if slots == 1 else None

    def _prefill_variants(self, chunk: int, requests: int, *, low_memory: bool) -> Variants | None:
        if min(chunk, self._context - 1) < 2:
            return None
        requests = min(requests, _PREFILL_REQUESTS[self._backend])
        kind = PassKind(decode=False, requests=requests, tokens=chunk, low_memory=low_memory)
        try:
            return self._planned(kind)
        except (Unsupported, TooLargeError):
            if requests == 1:
                raise
            return self._planned(replace(kind, requests=1))

    def _short_prefill_variants(self, chunk: int, requests: int) -> tuple[Variants, ...]:
        if self._limits.is_draft_model and min(chunk, self._context - 1) >= MAX_SCORED:
            counts = sorted({1, min(requests, chunk // MAX_SCORED)})
            return tuple(self._planned(PassKind.of_few_tokens(count, verifies=False)) for count in counts)
        tokens = _SHORT_PROMPT.get(self._backend)
        if tokens is None or tokens >= chunk:
            return ()
        return (self._planned(PassKind(decode=False, requests=1, tokens=tokens)),)

    def _verify_variants(self, most: int, *, low_memory: bool) -> tuple[tuple[Variants, ...], str | None]:
        """For as many requests as can share a pass, and the reason if not even one can be verified."""
        counts = VERIFIED_REQUESTS[self._backend] if self._limits.verifies else ()
        found: list[Variants] = []
        for requests in sorted({min(each, most) for each in counts}):
            kind = replace(PassKind.of_few_tokens(requests, verifies=True), low_memory=low_memory)
            try:
                found.append(self._planned(kind))
            except (Unsupported, TooLargeError) as reason:
                return tuple(found), None if found else str(reason)
        return tuple(found), None

    def _planned(self, kind: PassKind) -> Variants:
        if kind not in self._variants:
            variants = Variants(self._planner, kind)
            too_long = variants.complete(self._calls(kind))
            self._context = min(self._context, too_long or self._context)  # the last token is never fed
            self._variants[kind] = variants
        return self._variants[kind]

    def _calls(self, kind: PassKind) -> Lengths:
        longest = max(self._context - 1, 1)
        if kind.decode:
            return decode_lengths(longest)
        if kind.verifies:
            return few_token_lengths(1, longest)
        return prompt_lengths(longest, kind.sequence, after_past=self._can_cut)

    def _capacity(self, pages: int, chunk: int, slots: int) -> Capacity:
        """A layer's pool stays within one binding. If one request needs more, it has just that, as plans assume."""
        capacity = capacity_for(self._memory.layout, self._interface, pages=pages, chunk=chunk, slots=slots)
        groups = []
        for index, group in enumerate(capacity.groups):
            wanted = pages if index == 0 and self._limits.cache_tokens else group.pages
            most = self._memory.most_pages(index)
            of_one_request = self._planner.request_pages[index]
            groups.append(replace(group, pages=of_one_request if of_one_request > most else min(wanted, most)))
        return replace(capacity, groups=tuple(groups))

    def _with_more_pages(self, least: Blueprint, allowance: int) -> Blueprint:
        """As many as fit and the slots can use, unless the user has sized the pool."""
        asked = self._limits.cache_tokens
        most = least.capacity.cache_tokens
        if asked is not None and asked > most:
            raise TooLargeError(f"cache_tokens is {asked}, and this device's kernels can reach {most}; ask for fewer")
        if asked is not None:
            return least
        chunk = least.capacity.chunk
        slots = least.capacity.slots
        layout = self._memory.layout

        def sized(pages: int) -> Blueprint:
            return replace(least, capacity=self._capacity(pages, chunk, slots))

        choices = range(self._least_pages, max(slots, 2) * layout.pages_per_request + 1)
        fitting = bisect_right(choices, allowance, key=lambda pages: sized(pages).footprint().total)
        return sized(choices[max(fitting - 1, 0)])

    def _refusal(self, blueprint: Blueprint, allowance: int) -> TooLargeError:
        needed = blueprint.footprint()
        return TooLargeError(
            f"a cache of {blueprint.capacity.cache_tokens} tokens needs at least {needed.total} bytes "
            f"({shown_size(needed.total)}), of which the weights take {shown_size(needed.weights)}, "
            f"and {self._limit(allowance)}; lower max_context or cache_tokens"
        )

    def _limit(self, allowance: int) -> str:
        size = shown_size(allowance)
        return f"the memory budget is {size}" if self._limits.budget else f"the device has room for {size}"
