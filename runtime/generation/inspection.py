"""A look inside a `Generator`, for the command line, the benchmarks and the tests. It is not a stable interface."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from runtime.backends.base import Device
from runtime.execution.profiling import Profile
from runtime.generation.generator import Generator
from runtime.generation.resident import ResidentEngine
from runtime.ops.routing import Target
from runtime.plan.plan import Plan


def device(generator: Generator) -> Device | None:
    return generator._device


def target(generator: Generator) -> Target | None:
    """What the steps are planned for: the device's target, with pins and perhaps without 64-bit integers."""
    return generator._options.target


def greedy_steps(generator: Generator, prompts: list[list[int]], num_steps: int) -> Iterator[dict[int, int]]:
    """Decode a batch greedily, with no end token. Each step yields a token for each row."""
    return generator._steps(prompts, num_steps)


def last_logits(generator: Generator) -> np.ndarray:
    """The logits of the step that was queued last, as [batch, vocabulary]."""
    with generator._lock:
        assert generator._last is not None, "nothing has been generated"
        return generator._last.logits()


def last_plan(generator: Generator) -> Plan:
    """The plan of the step that was queued last."""
    engine = generator._last
    assert isinstance(engine, ResidentEngine) and engine._last is not None, "no step has stayed on the device"
    return engine._last.plan


def profile(generator: Generator, *, prompt_length: int, total_length: int) -> Profile:
    """Time a prompt's first prefill chunk, and the decode step that ends at `total_length`. It spoils the state."""
    return generator._profile(prompt_length, total_length)
