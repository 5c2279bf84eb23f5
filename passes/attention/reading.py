"""Finding a graph's attentions, and trying each way to read one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from passes.attention.core import STAYS, Core
from passes.attention.from_operator import OPERATORS, read_operator
from passes.attention.from_softmax import looks_like_attention, readings
from passes.attention.summed_scores import with_one_product
from passes.axes import follow, gather_axes
from passes.builder import Builder
from passes.log import Miss, Record
from runtime.graph.facts import Unknown, op_name
from runtime.graph.inference import Analysis

_UNKNOWN = Miss("a shape around this attention is not known", "export with shapes, and without custom ops before it")


def anchors(build: Builder) -> list[ir.Node]:
    return [node for node in build.graph if is_anchor(build.analysis, node)]


def is_anchor(analysis: Analysis, node: ir.Node) -> bool:
    return op_name(node) in OPERATORS or (op_name(node) == "Softmax" and looks_like_attention(analysis, node))


def cores(build: Builder, anchor: ir.Node) -> Iterator[Core | Miss]:
    try:
        if anchor.op_type == "Softmax":
            for core in readings(build.analysis, anchor):
                yield with_one_product(build, core) if isinstance(core, Core) else core
        else:
            yield read_operator(build, anchor)
    except Miss as miss:
        yield miss
    except Unknown:
        yield _UNKNOWN


def first_fit(found: Iterable[Core | Miss], fuse: Callable[[Core], Record]) -> Record:
    """The record of the first reading that gets as far as the check. Without one, the first obstacle is raised."""
    misses = []
    for core in found:
        try:
            if isinstance(core, Miss):
                raise core
            return fuse(core)
        except Miss as miss:
            misses.append(miss)
        except Unknown:
            misses.append(_UNKNOWN)
    raise misses[0] if misses else Miss("the number of heads is not a constant", "export with fixed heads")


def sink_of(build: Builder, core: Core) -> ir.Value | None:
    """The sinks as `[heads]`."""
    if core.sink is None:
        return None
    for place in reversed(follow(build.analysis, core.sink)):
        if (sink := gather_axes(build, place, [[core.axes.h]])) is not None:
            return build.expand(sink, [core.axes.heads])
    raise Miss("the extra column of scores is not one sink for each head", STAYS)
