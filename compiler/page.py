"""`inspect --html`: one self-contained page. The template escapes every name that comes from the model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import jinja2
import networkx

from compiler.report import Inspection, route_lines, summary

_BOX_WIDTH, _BOX_HEIGHT, _GAP_X, _GAP_Y = 92, 20, 10, 12
_LETTER_WIDTH = 7


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[dict[str, Any]]
    edges: list[tuple[float, float, float, float]]


def draw(nodes: list[list[Any]]) -> Drawing:
    """Lay out `[label, name, [indices of inputs]]` top down, with each node as late as its readers allow."""
    graph = networkx.DiGraph()
    graph.add_nodes_from(range(len(nodes)))
    graph.add_edges_from((index, source) for index, (_, _, sources) in enumerate(nodes) for source in sources)
    widths = [max(_BOX_WIDTH, _LETTER_WIDTH * len(label) + 12) for label, _, _ in nodes]
    centres: dict[int, tuple[float, float]] = {}
    rows = list(networkx.topological_generations(graph))
    for depth, row in enumerate(rows):  # from the outputs upward, each node above the mean of its readers
        wanted = {i: sum(centres[r][0] for r in graph.predecessors(i)) / max(graph.in_degree(i), 1) for i in row}
        places, edge = {}, -float("inf")
        for index in sorted(row, key=lambda index: (wanted[index], index)):
            places[index] = max(wanted[index], edge + widths[index] / 2)
            edge = places[index] + widths[index] / 2 + _GAP_X
        drift = sum(places[index] - wanted[index] for index in row) / len(row)
        centres |= {
            index: (places[index] - drift, (len(rows) - 1 - depth) * (_BOX_HEIGHT + _GAP_Y) + 1) for index in row
        }
    left = min(x - widths[index] / 2 for index, (x, _) in centres.items()) - 1
    boxes = [
        {
            "x": x - left - widths[i] / 2,
            "y": y,
            "width": widths[i],
            "label": nodes[i][0],
            "name": nodes[i][1],
            "input": not nodes[i][2],
        }
        for i, (x, y) in centres.items()
    ]
    edges = [
        (centres[a][0] - left, centres[a][1] + _BOX_HEIGHT, centres[b][0] - left, centres[b][1]) for b, a in graph.edges
    ]
    return Drawing(
        int(max(box["x"] + box["width"] for box in boxes)) + 2, len(rows) * (_BOX_HEIGHT + _GAP_Y), boxes, edges
    )


def render(found: Inspection) -> str:
    picture: dict[str, Any] = next((entry["picture"] for entry in found.log if "picture" in entry), {})
    before, after = found.counts["before"] or {}, found.counts["after"] or {}
    counts = [(name, before.get(name, 0), after.get(name, 0)) for name in before | after]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("compiler", "."), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        name=found.path.name,
        summary=list(summary(found.model, found.log)),
        drawings={title: draw(nodes) for title, nodes in picture.items()},
        box_height=_BOX_HEIGHT,
        counts=sorted(counts, key=lambda row: (-max(row[1:]), row[0])),
        most=max((max(row[1:]) for row in counts), default=1),
        routes={layer["node"]: route_lines(layer["route"]) for layer in found.layers if "route" in layer},
        log=found.log,
        details=lambda entry: json.dumps({key: value for key, value in entry.items() if key != "picture"}, indent=1),
    )
