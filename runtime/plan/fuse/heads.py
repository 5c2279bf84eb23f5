"""Fewer launches in a decode step: a kernel that works head by head takes over the small kernels around it.

A kernel's `HeadOptions` say what it can take over. This module finds the candidates, and checks that nothing else needs
the buffer between two kernels. `head_prologue.py` and `head_epilogue.py` build the fused kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from runtime.plan.fuse.head_epilogue import with_epilogue
from runtime.plan.fuse.head_prologue import with_prologue
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.options import HeadOptions
from runtime.plan.ir.program import Program, Step
from runtime.plan.ir.scalar import Buffer

_MAX_LOOKBACK = 10  # the steps before a kernel that are searched for the producers of its inputs


def fuse_heads(steps: list[Step], outputs: Collection[Buffer], program: Program) -> list[Step]:
    if not any(_accepts_prologue(step) or _accepts_epilogue(step) for step in steps):
        return steps
    fusion = _HeadFusion(steps, outputs, program)
    for step in steps:
        fusion.add(step)
    return fusion.steps


class _HeadFusion:
    """Builds the new list of steps. Whatever is fused goes into the last one."""

    def __init__(self, steps: list[Step], outputs: Collection[Buffer], program: Program) -> None:
        self.steps: list[Step] = []
        self._program = program
        # The steps that read or write each buffer. Being an output of the plan counts as one more.
        self._users = Counter(outputs)
        for step in steps:
            self._users.update(_buffers(step))

    def add(self, step: Step) -> None:
        if self._fuse_as_epilogue(step):
            return
        self.steps.append(step)
        if _accepts_prologue(step):
            self._fuse_producers()

    def _fuse_as_epilogue(self, consumer: Step) -> bool:
        last = self.steps[-1] if self.steps else None
        if not isinstance(last, Kernel) or not isinstance(consumer, Kernel) or not _accepts_epilogue(last):
            return False
        intermediate = last.functions["put"].stores[0].buffer
        return self._replace_last(with_epilogue(last, consumer), absorbed=consumer, intermediate=intermediate)

    def _fuse_producers(self) -> None:
        """Walks back from the last step. Fusing delays a producer, so its inputs must not be overwritten meanwhile."""
        last = len(self.steps) - 1
        overwritten = self.steps[last].writes()
        for position in reversed(range(max(last - _MAX_LOOKBACK, 0), last)):
            earlier = self.steps[position]
            if earlier.reads().isdisjoint(overwritten) and self._fuse_as_prologue(earlier):
                del self.steps[position]
            else:
                overwritten |= earlier.writes()

    def _fuse_as_prologue(self, producer: Step) -> bool:
        last = self.steps[-1]
        assert isinstance(last, Kernel)
        if not isinstance(producer, Kernel) or len(producer.writes()) != 1:
            return False
        (intermediate,) = producer.writes()
        if intermediate not in last.reads():
            return False
        return self._replace_last(with_prologue(last, producer), absorbed=producer, intermediate=intermediate)

    def _replace_last(self, fused: Kernel | None, *, absorbed: Kernel, intermediate: Buffer) -> bool:
        """Puts `fused` in the last step's place, if `intermediate` only went between that step and `absorbed`."""
        is_private = intermediate.kind == "scratch" and self._users[intermediate] == 2
        if fused is None or not is_private or intermediate in fused.reads() or not self._program.can_bind(fused):
            return False
        self._users.subtract(_buffers(self.steps[-1]))
        self._users.subtract(_buffers(absorbed))
        self._users.update(_buffers(fused))
        self.steps[-1] = fused
        return True


def _buffers(step: Step) -> set[Buffer]:
    return step.reads() | step.writes()


def _accepts_prologue(step: Step) -> bool:
    return isinstance(step, Kernel) and isinstance(step.options, HeadOptions) and bool(step.options.head_functions)


def _accepts_epilogue(step: Step) -> bool:
    return isinstance(step, Kernel) and isinstance(step.options, HeadOptions) and step.options.accepts_epilogue
