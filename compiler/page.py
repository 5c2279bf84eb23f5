"""`inspect --html`: one self-contained page. The template escapes every name that comes from the model."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import networkx

from compiler.layer_text import groups, route_lines
from compiler.report import Inspection
from compiler.summary import summary
from passes.log import Record

# In pixels.
_MIN_BOX_WIDTH = 92
_BOX_HEIGHT = 20
_BOX_PADDING = 12
_LETTER_WIDTH = 7
_GAP = 10  # between the boxes of a row
_ROW_HEIGHT = 32


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: int
    label: str
    name: str | None
    input: bool

    @property
    def centre(self) -> float:
        return self.x + self.width / 2


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    edges: list[tuple[float, float, float, float]]  # x and y of the start, then of the end


class _OpCount(NamedTuple):
    op_type: str
    before: int
    after: int

    @property
    def larger(self) -> int:
        return max(self.before, self.after)


def draw(nodes: list[list[Any]]) -> Drawing:
    """Lay out `[label, name, [indices of inputs]]` top down, with each node as late as its readers allow."""
    reads = networkx.DiGraph()
    reads.add_nodes_from(range(len(nodes)))
    reads.add_edges_from((index, source) for index, (_, _, sources) in enumerate(nodes) for source in sources)
    widths = [max(_MIN_BOX_WIDTH, _LETTER_WIDTH * len(label) + _BOX_PADDING) for label, _, _ in nodes]
    rows = list(networkx.topological_generations(reads))  # from the outputs upward
    centres: dict[int, float] = {}
    for row in rows:
        centres |= _spread({index: _mean_of_readers(reads, index, centres) for index in row}, widths)
    left = min(centre - widths[index] / 2 for index, centre in centres.items()) - 1
    boxes = {}
    for depth, row in enumerate(reversed(rows)):
        for index in row:
            label, name, sources = nodes[index]
            x = centres[index] - widths[index] / 2 - left
            boxes[index] = Box(x, depth * _ROW_HEIGHT + 1, widths[index], label, name, input=not sources)
    edges = [
        (boxes[source].centre, boxes[source].y + _BOX_HEIGHT, boxes[reader].centre, boxes[reader].y)
        for reader, source in reads.edges
    ]
    width = int(max(box.x + box.width for box in boxes.values())) + 2
    return Drawing(width, len(rows) * _ROW_HEIGHT, list(boxes.values()), edges)


def _mean_of_readers(reads: networkx.DiGraph, index: int, centres: dict[int, float]) -> float:
    readers = list(reads.predecessors(index))
    return sum(centres[reader] for reader in readers) / max(len(readers), 1)


def _spread(wanted: dict[int, float], widths: list[int]) -> dict[int, float]:
    """Centres for the boxes of a row, near those that are wanted and with the same mean, at which none overlap."""
    centres = {}
    edge = -math.inf
    for index in sorted(wanted, key=lambda index: (wanted[index], index)):
        centres[index] = max(wanted[index], edge + widths[index] / 2)
        edge = centres[index] + widths[index] / 2 + _GAP
    drift = (sum(centres.values()) - sum(wanted.values())) / len(wanted)
    return {index: centre - drift for index, centre in centres.items()}


def render(found: Inspection) -> str:
    picture: Record = next((entry["picture"] for entry in found.log if "picture" in entry), {})
    before = found.counts["before"] or {}
    after = found.counts["after"] or {}
    counts = [_OpCount(name, before.get(name, 0), after.get(name, 0)) for name in before | after]
    fused = [layer for layer in found.layers if layer["status"] == "fused"]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("compiler", "."), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        name=found.path.name,
        summary=summary(found.model, found.log),
        groups=groups(found.layers),
        drawings={title: draw(nodes) for title, nodes in picture.items() if nodes},
        box_height=_BOX_HEIGHT,
        counts=sorted(counts, key=lambda count: (-count.larger, count.op_type)),
        most=max([1, *(count.larger for count in counts)]),
        routes={layer["node"]: list(route_lines(layer["route"])) for layer in fused},
        log=found.log,
        details=_details,
    )


def _details(entry: Record) -> str:
    return json.dumps({name: value for name, value in entry.items() if name != "picture"}, indent=1)
