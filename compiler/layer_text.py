"""A fused layer or a miss in words, and layers that read the same as one group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from compiler.log_file import FAILED
from compiler.summary import without_serials
from passes.log import Record
from runtime.graph.requirements import Requirement, spelled
from runtime.io.sizes import shown_size

# Facts that are sentences, and the words that introduce each.
_REASONS = {
    "rotary_outside": "the rotary embedding stays outside",
    "bias_because": "the mask is passed as a bias",
    "expanded_because": "the cache is projected to heads in every call",
    "indexer_unfused_because": "the indexer's scores are computed node by node",
}
_PREMISES = {
    "binary": "input {input!r} holds only 0 and 1",
    "unpadded": "input {input!r} marks no token as padding",
    "count": "input {input!r} is a length or a position, from 0 up",
    "consecutive": "input {input!r} rises by 1 from each token to the next",
    "max_length": "no dimension of an input exceeds {length}",
    "equal": "{size} equals {other}",
    "at_least": "{size} is at least {other}",
    "broadcast": "{size} is 1 or equals {other}",
}


@dataclass(frozen=True)
class Group:
    title: str
    details: list[str]  # those of its first layer


def groups(layers: Sequence[Record]) -> list[Group]:
    """In the order of their first layers. The fused layers are numbered from 0, in the order in which they run."""
    members: dict[tuple[str, ...], list[int]] = {}
    for index, layer in enumerate(layers):
        key = (layer["status"], layer["op"], *map(without_serials, detail_lines(layer)))
        members.setdefault(key, []).append(index)
    return [
        Group(_title(layers[indices[0]], indices), list(detail_lines(layers[indices[0]])))
        for indices in members.values()
    ]


def _title(first: Record, indices: list[int]) -> str:
    count = len(indices)
    if first["status"] in FAILED:
        where = "at" if count == 1 else f"{count} times, first at"
        return f"{first['op']} {first['status']} {where} {first['anchor']!r}"
    name = repr(first["node"])
    if first["anchor"] and "replaced" in first:
        name += f" from {len(first['replaced'])} nodes around {first['anchor']!r}"
    if count == 1:
        return f"{first['op']} {name}"
    return f"{first['op']}, {count} identical layers ({_ranges(indices)}), first {name}"


def _ranges(numbers: list[int]) -> str:
    """Such as `0-2, 4`."""
    parts = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ", ".join(parts)


def detail_lines(layer: Record) -> Iterator[str]:
    if layer["status"] in FAILED:
        yield f"obstacle: {layer['reason']}"
        if "hint" in layer:
            yield f"hint: {layer['hint']}"
        return
    facts = {name: value for name, value in layer.get("facts", {}).items() if value}
    if brief := [f"{name} {_short(value)}" for name, value in facts.items() if name not in _REASONS]:
        yield ", ".join(brief)
    yield from (f"{words}: {facts[name]}" for name, words in _REASONS.items() if name in facts)
    yield from (f"proved: {claim}" for claim in layer.get("proved", ()))
    yield from (f"requires: {_premise(premise)}" for premise in layer.get("requires", ()))
    yield from route_lines(layer["route"])
    yield _workspace_line(layer["recipe"])


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "yes" if value is True else str(value)


def _premise(premise: Record) -> str:
    try:
        requirement = Requirement.from_json(premise)
        sizes = {"size": spelled(requirement.size), "other": spelled(requirement.other)}
        return _PREMISES[requirement.kind].format_map(premise | sizes)
    except (KeyError, TypeError):  # such as a kind that a later release has added
        return ", ".join(f"{name} {value}" for name, value in premise.items())


def route_lines(route: Record) -> Iterator[str]:
    for backend, found in route["backends"].items():
        candidates = ", else ".join(map(_candidate, found["candidates"])) or "on the host"
        others = "".join(f"; not {name}: {reason}" for name, reason in found["ruled_out"].items())
        yield f"{backend}: {candidates}{others}"
    if route["pinned"]:
        yield f"pinned to {route['pinned']}"


def _candidate(route: Record) -> str:
    return route["name"] if route["when"] == "always" else f"{route['name']} if {route['when']}"


def _workspace_line(recipe: Record) -> str:
    if "unknown" in recipe:
        return f"workspace unknown: {recipe['unknown']}"
    bounds = ", ".join(f"{shown_size(found['bound'])} on {backend}" for backend, found in recipe["backends"].items())
    return f"workspace up to batch {recipe['limits']['batch']} and context {recipe['limits']['sequence']}: {bounds}"
