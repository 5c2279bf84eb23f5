"""The runs of an axis that a tensor is put together from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from passes.axes import SCALED, Place, extent, follow, overwritten_run
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis

ASSEMBLED = SCALED | {"ScatterND"}


@dataclass(frozen=True)
class Span:
    """A run of an axis."""

    start: Dim
    size: Dim

    def of(self, place: Place, axis: Dim, name: str) -> tuple[Place, Dim]:
        """`place` on this run of `axis` alone, and the variable that counts within the run."""
        inner = expr.index(name, self.size)
        return place.where(axis, self.start + inner), inner


def spans_of(
    analysis: Analysis, place: Place, axis: Dim, is_whole: Callable[[Dim], bool] = lambda _: False
) -> list[Span]:
    """The pieces that `place` is put together from along `axis`."""
    end = follow(analysis, place, ASSEMBLED)[-1]
    size = extent(axis)
    cuts = []
    if end.op == "Concat" and not is_whole(size):
        op = analysis.op(end.node)
        if end.at[along := op.axis(op.attr("axis"))] == axis and analysis.shape(end.value)[along] == size:
            cuts = list(accumulate(op.shape(slot)[along] for slot in range(len(op.inputs) - 1)))
    elif end.op == "ScatterND" and (run := overwritten_run(analysis, end.node)) and end.at[run.axis] == axis:
        ends = (run.start, run.stop)
        cuts = [cut for cut in ends if isinstance(size, int) and isinstance(cut, int) and 0 < cut < size]
    spans = [Span(start, stop - start) for start, stop in pairwise([0, *cuts, size]) if stop != start]
    if len(spans) < 2:
        return [Span(0, size)]
    return [
        Span(span.start + inner.start, inner.size)
        for span in spans
        for inner in spans_of(analysis, *span.of(place, axis, "piece"), is_whole)
    ]
