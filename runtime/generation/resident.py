"""Generation that stays on the device. The host queues a step, then reads the token of the step before."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from runtime.backends.base import Fetch, Span
from runtime.execution.constants import Constants
from runtime.execution.executable import Executable, Scratch
from runtime.execution.profiling import Profile, timed
from runtime.execution.run_stats import RunStats
from runtime.generation.plans import StepPlans
from runtime.generation.request import Request
from runtime.generation.step_plan import RING_STEPS, StateKey, StepPlan
from runtime.graph import expr
from runtime.graph.interface import PAST, SEQUENCE


class ResidentEngine:
    """Serves one batch size. It allocates what its plans declare, and all of them take turns in one arena."""

    def __init__(self, plans: StepPlans, constants: Constants) -> None:
        self.plans = plans
        self._constants = constants
        self._device = constants.device
        self._spans: dict[Hashable, Span] = {}
        self._scratch: Scratch | None = None
        self._loaded: dict[StepPlan, Executable] = {}
        self._last: StepPlan | None = None

    def _load(self, step: StepPlan) -> Executable:
        if step not in self._loaded:
            plans = self.plans.plans
            device = self._device
            self._constants.load(plans)
            for key, size in self.plans.externals().items():
                if key not in self._spans:
                    self._spans[key] = device.allocate_readback(size) if key == "ring" else device.allocate(size)
            if self._scratch is None or not all(map(self._scratch.holds, plans)):
                self._loaded = {}  # these are freed before the larger arena is made
                self._scratch = None
                self._scratch = Scratch(device, plans)
            self._loaded[step] = Executable(step.plan, self._constants, self._spans, self._scratch)
        return self._loaded[step]

    def _begin(self, request: Request) -> None:
        sampling = request.sampling
        write = self._device.write
        write(self._spans["settings"], np.array([sampling.temperature, sampling.top_k, sampling.top_p], np.float32))
        write(self._spans["pads"], request.pads.astype(np.int32))
        write(self._spans["seeds"], request.seeds.astype(np.uint32))
        for key, span in self._spans.items():
            if isinstance(key, StateKey) and not key.grows:  # state that does not grow starts as zeros
                self._device.clear(span)

    def run(self, request: Request, *, ahead: bool = True) -> Iterator[list[int]]:
        """Without `ahead`, no step is queued before its turn, so `logits` belongs to the token just given."""
        batch, length = request.tokens.shape
        chunk = self.plans.chunk
        kind = request.kind
        for step in self.plans.for_request(length, request.steps, **kind):  # so that decoding compiles nothing
            self._load(step)
        self._begin(request)
        ring = self._spans["ring"]

        def executable(past: int, sequence: int) -> Executable:
            self._last = self.plans.step(past, sequence, **kind)
            found = self._load(self._last)
            found.check_lengths({PAST: past, SEQUENCE: sequence})
            return found

        for past in range(0, length, chunk):
            tokens = np.ascontiguousarray(request.tokens[:, past : past + chunk], np.int32)
            sizes = {PAST: past, SEQUENCE: tokens.shape[1]}
            found = executable(past, tokens.shape[1])
            self._device.write(self._spans["next" if tokens.shape[1] == 1 else "prompt"], tokens)
            found.set_lengths(sizes)
            pending = found.runner.run(sizes, ring)

        def queue(past: int) -> Fetch:
            return executable(past, 1).runner.replay(ring)

        for total in range(length, length + request.steps):
            more = total + 1 < length + request.steps
            queued = queue(total) if more and ahead else None
            yield pending().view(np.int32)[total % RING_STEPS * batch :][:batch].tolist()
            if more:
                pending = queued or queue(total)

    def profile(self, length: int, total: int) -> Profile:
        """Of the first chunk of a prompt, and of the step that ends with `total` tokens. It spoils the state."""
        steps = {}
        for title, past, sequence in (("prefill", 0, min(length, self.plans.chunk)), ("decode", total - 1, 1)):
            executable = self._load(self.plans.step(past, sequence))
            steps[f"{title} of {sequence} after {past}"] = timed(executable, {PAST: past, SEQUENCE: sequence})
        return Profile(self._device, steps)

    def logits(self) -> np.ndarray:
        """Those of the step that was queued last."""
        assert self._last is not None
        buffer = self._last.logits
        batch = self.plans.batch
        (count,) = expr.fixed([buffer.count])
        return self._device.read(self._loaded[self._last].spans[buffer], buffer.dtype.numpy(), (batch, count // batch))

    @property
    def size(self) -> int:
        own = sum(span.size for key, span in self._spans.items() if key != "ring")  # which the host may hold
        return own + (self._scratch.size if self._scratch else 0)

    def report(self) -> dict[str, Any]:
        """Before any step, it tells of the decode step, and allocates nothing."""
        plan = (self._last or self.plans.step(self.plans.context // 2, 1)).plan
        return RunStats(len(plan.launches), [], plan.choices).report(self._device) | {
            "device_bytes": self._constants.size + self.size,
            "memory": self.plans.footprint().as_dict(),
            "prefill_chunk": self.plans.chunk,
            "replay": True,
        }
