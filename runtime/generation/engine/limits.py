"""What a user allows an engine, and what follows from that and the model on any backend."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runtime.errors import ModelError
from runtime.generation.engine.capacity import Capacity, PageGroup
from runtime.generation.engine.layout import StateLayout
from runtime.graph.interface import SEQUENCE, Independence, Interface, Verdict

USUAL_REQUESTS = {"cuda": 256, "webgpu": 64, "cpu": 32}
# A pass that verifies drafts is planned for each of these numbers of requests. With more, none is drafted for.
VERIFIED_REQUESTS = {"cuda": (1, 4, 16, 32), "webgpu": (1, 8), "cpu": (32,)}
DRAFT_MODEL_CHUNK = 256  # which leaves the memory to the model itself
CHUNKS = {"cuda": 2048, "webgpu": 512, "cpu": 256}  # prompt tokens that go through the model at once, of all requests


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int
    requests: int  # that run at once
    cache_tokens: int | None = None
    budget: int | None = None  # in bytes
    free_bytes: int | None = None  # on the device, if it tells
    whole_contexts: bool = False  # each running request owns room for a whole context, and shares none of it
    verifies: bool = False  # drafts
    is_draft_model: bool = False  # which catches up on a few tokens at a time

    def most_slots(self, page_tokens: int) -> int:
        """Each running request needs a page."""
        if self.cache_tokens is None:
            return self.requests
        return min(self.requests, -(-self.cache_tokens // page_tokens))


def token_shape(interface: Interface) -> tuple[int | str | None, ...]:
    """The batch and the length of a model's token ids. Raises `ModelError` if the model cannot generate."""
    if obstacle := interface.obstacle() or (None if interface.logits else "no output holds logits"):
        raise ModelError(f"cannot generate from this model: {obstacle}")
    batch, length = (1, *interface.inputs[interface.named("tokens")[0]].shape)[-2:]
    if length not in (SEQUENCE, 1) or (length == 1 and not interface.state):
        raise ModelError(
            f"cannot generate from this model: it takes exactly {length} tokens; export it with a dynamic length"
        )
    return batch, length


def usual_chunk(interface: Interface, backend: str, most: int) -> int:
    return 1 if token_shape(interface)[1] == 1 else min(CHUNKS[backend], most)


def calls_of(interface: Interface) -> Independence:
    """How a request may be cut into calls. There is no choice if the model has no state, or takes one token."""
    assert interface.independence is not None
    if not interface.state:
        return replace(interface.independence, chunks=Verdict(False, "the model has no cache"), switches=())
    if token_shape(interface)[1] == 1:
        return replace(interface.independence, chunks=Verdict(True), switches=())
    return interface.independence


def usual_longest_call(interface: Interface, backend: str, context: int) -> int:
    """The usual chunk, or more if the first call of a prompt may need more."""
    longest_prompt = max(context - 1, 1)
    return max(usual_chunk(interface, backend, context), calls_of(interface).shortest_first_call(longest_prompt))


def capacity_for(layout: StateLayout, interface: Interface, *, pages: int, chunk: int, slots: int) -> Capacity:
    """Each group gets `pages`, but one with a window no more than two windows for each slot, and a chunk."""
    has_snapshots = layout.slotted and calls_of(interface).chunks.holds
    capacity = Capacity(
        page_tokens=layout.page_tokens, groups=(), slots=slots, snapshots=2 * slots if has_snapshots else 0, chunk=chunk
    )
    groups = []
    for window in layout.windows:
        group = PageGroup(window, pages)
        useful = 2 * slots * capacity.pages_needed(group, layout.context, 1) + capacity.pages_for(chunk)
        groups.append(group if window is None else PageGroup(window, min(pages, useful)))
    return replace(capacity, groups=tuple(groups))
