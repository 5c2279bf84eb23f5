"""Generation that stays on the device. The host queues a step, then reads the token of the step before."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from runtime.backends.base import Fetch, Span
from runtime.backends.executable import Constants, Executable
from runtime.generation.request import Request
from runtime.generation.step_plan import RING_STEPS, StepKind, plan_step
from runtime.graph.interface import PAST, SEQUENCE, Interface
from runtime.plan.graph import Graph
from runtime.plan.planner import LENGTHS
from runtime.plan.scalar import Buffer


class ResidentEngine:
    """Serves one batch size. Raises `Unsupported` at once if the model cannot stay on the device."""

    def __init__(
        self, graph: Graph, interface: Interface, constants: Constants, *, batch: int, context: int, chunk: int
    ) -> None:
        self._graph, self._interface, self._constants, self._device = graph, interface, constants, constants.device
        self.batch, self._context, self._chunk = batch, context, chunk
        small = {LENGTHS: 2, "next": batch, "pads": batch, "seeds": batch, "settings": 3, "prompt": batch * chunk}
        self._spans: dict[Hashable, Span] = {key: self._device.allocate(4 * count) for key, count in small.items()}
        self._spans["ring"] = self._device.allocate_mailbox(4 * RING_STEPS * batch)
        self._steps: dict[StepKind, list[tuple[Executable, Buffer]]] = defaultdict(list)
        self._last = self._step(StepKind(batch, decode=True, padded=False, filtered=False), context // 2, 1)

    def _step(self, kind: StepKind, past: int, sequence: int) -> tuple[Executable, Buffer]:
        sizes = {PAST: past, SEQUENCE: sequence}
        found = next((step for step in self._steps[kind] if step[0].plan.dims.allows(sizes)), None)
        if found is None:
            target = self._device.target
            made = plan_step(
                self._graph, self._interface, target, kind, context=self._context, chunk=self._chunk, example=sizes
            )
            for buffer, size in made.plan.sizes.items():
                if buffer.kind == "external" and buffer.key not in self._spans:
                    self._spans[buffer.key] = self._device.allocate(size)
            found = Executable(made.plan, self._constants, self._spans), made.logits
            self._steps[kind].append(found)
        found[0].check_lengths(sizes)
        self._last = found
        return found

    def _begin(self, request: Request) -> None:
        sampling, write = request.sampling, self._device.write
        write(self._spans["settings"], np.array([sampling.temperature, sampling.top_k, sampling.top_p], np.float32))
        write(self._spans["pads"], request.pads.astype(np.int32))
        write(self._spans["seeds"], request.seeds.astype(np.uint32))
        for key, span in self._spans.items():
            if isinstance(key, tuple) and not key[2]:  # state that does not grow starts as zeros
                self._device.clear(span)

    def run(self, request: Request, *, ahead: bool = True) -> Iterator[list[int]]:
        """Without `ahead`, no step is queued before its turn, so `logits` belongs to the token just given."""
        self._begin(request)
        decode, prefill = (
            StepKind(self.batch, d, bool(request.pads.any()), request.sampling.filters) for d in (True, False)
        )
        ring, length = self._spans["ring"], request.tokens.shape[1]
        for past in range(0, length, self._chunk):
            tokens = np.ascontiguousarray(request.tokens[:, past : past + self._chunk], np.int32)
            sizes = {PAST: past, SEQUENCE: tokens.shape[1]}
            executable, _ = self._step(decode if tokens.shape[1] == 1 else prefill, past, tokens.shape[1])
            self._device.write(self._spans["next" if tokens.shape[1] == 1 else "prompt"], tokens)
            executable.set_lengths(sizes)
            pending = executable.runner.run(sizes, ring)

        def queue(past: int) -> Fetch:
            return self._step(decode, past, 1)[0].runner.replay(ring)

        for total in range(length, length + request.steps):
            more = total + 1 < length + request.steps
            queued = queue(total) if more and ahead else None
            yield pending().view(np.int32)[total % RING_STEPS * self.batch :][: self.batch].tolist()
            if more:
                pending = queued or queue(total)

    def logits(self) -> np.ndarray:
        """Those of the step that was queued last."""
        executable, buffer = self._last
        assert isinstance(buffer.count, int)
        return self._device.read(
            executable.spans[buffer], buffer.dtype.numpy(), (self.batch, buffer.count // self.batch)
        )

    def report(self) -> dict[str, Any]:
        plan = self._last[0].plan
        arenas = sum(executable.size for steps in self._steps.values() for executable, _ in steps)
        return {
            "backend": self._device.target.backend,
            "device": self._device.name,
            "launches": len(plan.launches),
            "host_nodes": [],
            "routes": dict(plan.routes),
            "device_bytes": self._constants.size + arenas + sum(span.size for span in self._spans.values()),
            "replay": True,
        }
