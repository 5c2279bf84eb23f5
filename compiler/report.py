"""Views of the rewrite log: the summary that `optimize` prints, and what `inspect` shows."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from compiler.result import log_path
from passes.log import LOG_VERSION, Record
from runtime.errors import ModelError
from runtime.graph.interface import KEY
from runtime.graph.loading import load, op_counts
from runtime.graph.weight_data import weight_files
from runtime.io.sizes import shown_size
from runtime.ops.contracts import FUSED_OPS
from runtime.ops.metadata import complaints, current, fused_nodes
from runtime.ops.shape_rules import analyse

_FAILED = ("missed", "rejected")


def summary(model: ir.Model, log: list[Record]) -> Iterator[str]:
    yield from (entry["reason"] for entry in log if entry["pass"] == "summary")
    made = Counter(entry["op"] for entry in log if entry["status"] == "fused")
    tried = Counter(entry["op"] for entry in log if entry["status"] != "note")
    for op_type in sorted(tried, key=lambda name: name not in FUSED_OPS.values()):
        errors = [entry["error"] for entry in log if (entry["status"], entry["op"]) == ("fused", op_type)]
        checked = f" (largest error in the checks {max(errors):.0e})" if errors else ""
        yield f"fused {made[op_type]} of {tried[op_type]} {op_type}{checked}"
    for op_type, count in (Counter(node.op_type for node in fused_nodes(model)) - made).items():
        yield f"kept {count} {op_type} that the input already had"
    if not any(op_type in tried for op_type in FUSED_OPS.values()) and not fused_nodes(model):
        yield "no attention was fused"
    failures: dict[tuple[str, str, str], list[str]] = {}
    for entry in log:
        if entry["status"] in _FAILED:
            failures.setdefault((entry["status"], entry["reason"], entry["hint"]), []).append(entry["anchor"])
    for (status, reason, hint), anchors in failures.items():
        yield f"{status} {len(anchors)}, first at {anchors[0]!r}: {reason}"
        yield f"  hint: {hint}"
    notes = [entry for entry in log if entry["status"] == "note" and entry["pass"] != "summary"]
    yield from dict.fromkeys(f"note: {entry['op'] + ': ' if entry['op'] else ''}{entry['reason']}" for entry in notes)


def unfused_complaint(model: ir.Model, log: list[Record]) -> str | None:
    if failed := sum(entry["status"] in _FAILED and entry["op"] in FUSED_OPS.values() for entry in log):
        return f"{failed} layers were not fused"
    return None if fused_nodes(model) else "the model has no fused attention or recurrence"


@dataclass(frozen=True)
class Inspection:
    """`layers` has an entry for each fused node of the model, then one for each miss in its log."""

    path: Path
    model: ir.Model
    log: list[Record]
    layers: list[dict[str, Any]]

    @property
    def files(self) -> list[Path]:
        return [self.path, log_path(self.path), *weight_files(self.model)]

    @property
    def counts(self) -> dict[str, dict[str, int] | None]:
        before = next((entry.get("before") for entry in self.log if entry["pass"] == "summary"), None)
        return {"before": before, "after": op_counts(self.model)}

    def _shown(self, missed_only: bool) -> list[dict[str, Any]]:
        return [layer for layer in self.layers if not missed_only or layer["status"] in _FAILED]

    def as_json(self, *, missed_only: bool) -> dict[str, Any]:
        io = _parsed(self.model.metadata_props.get(KEY))
        return {"model": str(self.path), "layers": self._shown(missed_only), "op_counts": self.counts, "io": io}

    def lines(self, *, missed_only: bool) -> Iterator[str]:
        if not self.log:
            yield f"{log_path(self.path).name} is not beside the model, so facts and misses are not known"
        elif not missed_only:
            yield from (line for line in summary(self.model, self.log) if not line.startswith((*_FAILED, "  hint")))
        elif not self._shown(missed_only):
            yield "nothing was missed"
        for layer in self._shown(missed_only):
            if layer["status"] in _FAILED:
                yield f"{layer['op']} {layer['status']} at {layer['anchor']!r}"
                yield f"  obstacle: {layer['reason']}"
                yield f"  hint: {layer.get('hint')}"
                continue
            origin = f"from {len(layer['replaced'])} nodes around {layer['anchor']!r}" if layer["anchor"] else ""
            yield f"{layer['op']} {layer['node']!r} {origin}".rstrip()
            yield "  " + ", ".join(f"{name} {_short(value)}" for name, value in layer["facts"].items() if value)
            yield from (f"  {line}" for line in route_lines(layer["route"]))
            yield from (f"  {line}" for line in _bound_lines(layer["recipe"]))


def _short(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "yes" if value is True else str(value)


def route_lines(route: dict[str, Any]) -> list[str]:
    lines = []
    for backend, found in route["backends"].items():
        names = [
            each["name"] + ("" if each["when"] == "always" else f" if {each['when']}") for each in found["candidates"]
        ]
        others = [f"; not {name}: {reason}" for name, reason in found["ruled_out"].items()]
        lines.append(f"{backend}: {', else '.join(names) or 'on the host'}{''.join(others)}")
    return lines + ([f"pinned to {route['pinned']}"] if route["pinned"] else [])


def _bound_lines(recipe: dict[str, Any]) -> list[str]:
    if "unknown" in recipe:
        return [f"workspace unknown: {recipe['unknown']}"]
    bounds = ", ".join(f"{shown_size(found['bound'])} on {backend}" for backend, found in recipe["backends"].items())
    return [f"workspace up to batch {recipe['limits']['batch']} and context {recipe['limits']['sequence']}: {bounds}"]


def _parsed(text: str | None) -> Any:
    try:
        return json.loads(text or "null")
    except ValueError:
        return None


def read_log(path: Path) -> list[Record]:
    log = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else [], 1):
        if not line.strip():
            continue
        entry = _parsed(line)
        if not isinstance(entry, dict) or not entry.keys() >= {"pass", "status", "op", "anchor", "reason"}:
            raise ModelError(f"line {number} of {path} is not a log record; optimize the model again")
        if entry.get("version") != LOG_VERSION:
            raise ModelError(f"{path} has version {entry.get('version')}, and this release reads {LOG_VERSION}")
        log.append(entry)
    return log


def inspection(path: Path) -> Inspection:
    model, log = load(path), read_log(log_path(path))
    made = {entry.get("node"): entry for entry in log if entry["status"] == "fused"}
    analysis, layers = analyse(model), []
    for complaint in complaints(analysis):
        warnings.warn(complaint, stacklevel=2)
    for node in fused_nodes(model):
        attributes = {name: a.value for name, a in node.attributes.items() if isinstance(a.value, int | float | str)}
        entry = made.get(node.name) or {"status": "fused", "op": node.op_type, "anchor": None, "facts": attributes}
        metadata = current(analysis, node)._asdict()
        layers.append(
            {**{key: value for key, value in entry.items() if key != "picture"}, "node": node.name, **metadata}
        )
    return Inspection(path, model, log, layers + [entry for entry in log if entry["status"] in _FAILED])
