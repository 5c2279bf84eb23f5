"""Reading a rewrite log. What `read_log` returns has the fields and types of docs/formats.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from passes.log import LOG_VERSION, Record
from runtime.errors import ModelError
from runtime.io.json_values import has_type, parse_json

FAILED = ("missed", "rejected")  # statuses
_REQUIRED = {"pass": str, "status": str, "op": str | None, "anchor": str | None, "reason": str}
_OPTIONAL = {
    "node": str | None,
    "replaced": list[str],
    "facts": dict[str, Any],
    "error": float | None,
    "hint": str,
    "proved": list[str],
    "fixed_defaults": list[str],
    "requires": list[dict[str, Any]],
    "skipped_probes": list[Any] | dict[str, Any],
    "picture": dict[str, list[tuple[str, str | None, list[int]]]],
    "before": dict[str, int],
    "after": dict[str, int],
}
_STATUSES = ("fused", *FAILED, "note")


def read_log(path: Path) -> list[Record]:
    """No records if there is no such file."""
    if not path.is_file():
        return []
    lines = path.read_text("utf-8-sig", "replace").split("\n")
    return [_record(line, f"line {number} of {path}") for number, line in enumerate(lines, 1) if line.strip()]


def _record(line: str, where: str) -> Record:
    try:
        entry = parse_json(line)
    except ValueError:
        entry = None
    if not isinstance(entry, dict) or not entry.keys() >= _REQUIRED.keys():
        raise ModelError(f"{where} is not a log record; optimize the model again")
    if entry.get("version") != LOG_VERSION:
        raise ModelError(f"{where} has version {entry.get('version')!r}, and this release reads {LOG_VERSION}")
    if field := _damaged_field(entry):
        raise ModelError(f"{where} has a damaged field {field!r}; optimize the model again")
    return entry


def _damaged_field(entry: Record) -> str | None:
    for field, annotation in (_REQUIRED | _OPTIONAL).items():
        if field in entry and not has_type(entry[field], annotation):
            return field
    if entry["status"] not in _STATUSES:
        return "status"
    if not all(map(_is_sorted_graph, entry.get("picture", {}).values())):
        return "picture"
    for field in ("before", "after"):
        if any(count < 0 for count in entry.get(field, {}).values()):
            return field
    return None


def _is_sorted_graph(nodes: list[list[Any]]) -> bool:
    """Whether each node of a picture reads only earlier ones."""
    return all(0 <= source < index for index, (_, _, sources) in enumerate(nodes) for source in sources)
