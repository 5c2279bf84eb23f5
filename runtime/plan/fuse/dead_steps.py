"""Dead code elimination: drop the steps whose results nothing reads."""

from __future__ import annotations

from collections.abc import Collection

from runtime.plan.ir.program import Step
from runtime.plan.ir.scalar import Buffer


def drop_dead_steps(steps: list[Step], outputs: Collection[Buffer]) -> list[Step]:
    """Keep the steps that lead to `outputs`, or to an external buffer such as the KV cache."""
    needed = set(outputs)
    live = []
    for step in reversed(steps):
        if any(buffer in needed or buffer.kind == "external" for buffer in step.writes()):
            needed |= step.reads()
            live.append(step)
    return live[::-1]
