"""The plans of a model's generation steps, and the memory that they need. Nothing here touches a device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice

import numpy as np

from runtime.errors import ModelError
from runtime.generation.step_plan import RING_STEPS, StateKey, StepKind, StepPlan, plan_step
from runtime.graph import expr
from runtime.graph.interface import BATCH, PAST, SEQUENCE, Interface
from runtime.ops.routing import Target
from runtime.plan.footprint import Footprint, keyed, shared_arena_footprint
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.plan.plan import LENGTHS, Plan

CHUNKS = {"cuda": 2048, "webgpu": 512, "cpu": 256}  # prompt tokens that go through the model at once, over the batch
READBACK_COPIES = 4  # a backend may keep copies of the ring, through which the host reads it
_MOST_VARIANTS = 24  # of one kind of step: each serves the lengths at which the graph's shape arithmetic goes one way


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


def usual_chunk(interface: Interface, backend: str, batch: int, context: int) -> int:
    return 1 if token_shape(interface)[1] == 1 else min(max(CHUNKS[backend] // batch, 16), context)


class StepPlans:
    """For one batch size. Planning raises `Unsupported` if the model cannot stay on the device."""

    def __init__(
        self, graph: Graph, interface: Interface, target: Target, *, batch: int, context: int, chunk: int
    ) -> None:
        if not interface.state:
            raise Unsupported("the model has no cache")
        self._graph = graph
        self._interface = interface
        self.target = target
        self.batch = batch
        self.context = context
        self.chunk = chunk
        self._steps: dict[StepKind, list[StepPlan]] = defaultdict(list)

    @property
    def plans(self) -> list[Plan]:
        return [step.plan for steps in self._steps.values() for step in steps]

    def step(self, past: int, sequence: int, *, padded: bool = False, filtered: bool = False) -> StepPlan:
        kind = StepKind(self.batch, sequence == 1, padded, filtered)
        sizes = {PAST: past, SEQUENCE: sequence}
        found = next((step for step in self._steps[kind] if step.plan.dims.allows(sizes)), None)
        if found is None:
            limits = {"context": self.context, "chunk": self.chunk}
            found = plan_step(self._graph, self._interface, self.target, kind, **limits, example=sizes)
            self._steps[kind].append(found)
        return found

    def _variants(self, pasts: np.ndarray, sequences: np.ndarray, padded: bool, filtered: bool) -> Iterator[StepPlan]:
        """The plans that serve these pairs of lengths, in the order in which they are first needed."""
        while len(pasts):
            step = self.step(int(pasts[0]), int(sequences[0]), padded=padded, filtered=filtered)
            yield step
            other = (sequences == 1) != (sequences[0] == 1)
            for guard in step.plan.dims.guards:
                other |= expr.evaluate(guard, {PAST: pasts, SEQUENCE: sequences}) < 0
            pasts = pasts[other]
            sequences = sequences[other]

    def for_request(self, length: int, steps: int, *, padded: bool = False, filtered: bool = False) -> list[StepPlan]:
        """What a prompt and its new tokens need. Both kinds of step are planned, since memory is set aside for both."""
        pasts = np.concatenate([np.arange(0, length, self.chunk), np.arange(length, length + steps - 1)])
        sequences = np.clip(length - pasts, 1, self.chunk)
        needed = list(islice(self._variants(pasts, sequences, padded, filtered), _MOST_VARIANTS))
        for sequence in {1, max(min(self.chunk, self.context - 1), 1)}:
            if not any(steps for kind, steps in self._steps.items() if kind.decode == (sequence == 1)):
                self.step(min(length, self.context - 1) * (sequence == 1), sequence)
        return needed

    def complete(self) -> None:
        """Plan every step that any request can need. Filters change no step's memory."""
        tokens = np.arange(max(self.context - 1, 1))  # a step ends with one of these; the last token is never fed
        starts = tokens // self.chunk * self.chunk
        pasts = np.concatenate([starts, tokens])
        sequences = np.concatenate([tokens - starts + 1, np.ones_like(tokens)])
        ragged = self.batch > 1 and self._interface.honours_padding and token_shape(self._interface)[0] == BATCH
        for padded in {False, ragged}:
            variants = self._variants(pasts[::-1], sequences[::-1], padded, False)
            if len(list(islice(variants, 2 * _MOST_VARIANTS))) == 2 * _MOST_VARIANTS:
                raise Unsupported("its shape arithmetic differs from one length to the next")

    def externals(self) -> dict[Hashable, int]:
        """The bytes of the state, and of the little buffers through which the host steers a step."""
        counts = dict.fromkeys(("next", "pads", "seeds", "cuts"), self.batch) | {LENGTHS: 2, "settings": 3}
        counts |= {"prompt": self.batch * self.chunk, "ring": RING_STEPS * self.batch}
        state = {key: size for key, (_, size) in keyed(self.plans, "external").items() if isinstance(key, StateKey)}
        return state | {key: -(-count // 4) * 16 for key, count in counts.items()}

    def footprint(self) -> Footprint:
        """Of the steps that are planned so far."""
        externals = self.externals()
        state = sum(size for key, size in externals.items() if isinstance(key, StateKey))
        other = sum(externals.values()) - state + (READBACK_COPIES - 1) * externals["ring"]
        return shared_arena_footprint(self.plans, state=state, other=other)
