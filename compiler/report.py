"""What `inspect` finds in a model and in the rewrite log beside it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from compiler.layer_text import groups
from compiler.log_file import FAILED, read_log
from compiler.result import log_path
from compiler.summary import advice_lines, count_lines, note_lines
from passes.log import Record
from passes.provenance import stored_proof
from runtime.graph.inference import Analysis
from runtime.graph.interface import KEY
from runtime.graph.loading import load, op_counts
from runtime.graph.weight_data import weight_files
from runtime.io.json_values import parse_json
from runtime.ops.metadata import complaints, current, fused_nodes
from runtime.ops.shape_rules import analyse


@dataclass(frozen=True)
class Inspection:
    """`layers` has an entry for each fused node of the model, then one for each miss in its log."""

    path: Path
    model: ir.Model
    log: list[Record]
    layers: list[Record]

    @property
    def files(self) -> list[Path]:
        return [self.path, log_path(self.path), *weight_files(self.model)]

    @property
    def counts(self) -> dict[str, dict[str, int] | None]:
        before = next((entry.get("before") for entry in self.log if entry["pass"] == "summary"), None)
        return {"before": before, "after": op_counts(self.model)}

    def as_json(self, *, missed_only: bool) -> dict[str, Any]:
        return {
            "model": str(self.path),
            "layers": self._shown(missed_only),
            "op_counts": self.counts,
            "io": _stored_interface(self.model),
            "advice": next(iter(advice_lines(self.model, self.log)), "").removeprefix("advice: ") or None,
        }

    def lines(self, *, missed_only: bool) -> Iterator[str]:
        if self.log and not missed_only:
            yield from count_lines(self.model, self.log)
            yield from note_lines(self.model, self.log)
        else:
            if not self.log and KEY not in self.model.metadata_props:
                yield f"{self.path.name} is not optimized; `optimize` finds what can be fused, and what is missed"
            elif not self.log:
                yield f"{log_path(self.path).name} is not beside the model, so facts and misses are not known"
            elif not self._shown(missed_only):
                yield "nothing was missed"
            yield from advice_lines(self.model, self.log)
        for group in groups(self._shown(missed_only)):
            yield group.title
            yield from (f"  {line}" for line in group.details)

    def _shown(self, missed_only: bool) -> list[Record]:
        return [layer for layer in self.layers if not missed_only or layer["status"] in FAILED]


def inspection(path: Path) -> Inspection:
    model = load(path)
    log = read_log(log_path(path))
    analysis = analyse(model)
    for complaint in complaints(analysis):
        warnings.warn(complaint, stacklevel=2)
    records = {entry.get("node"): entry for entry in log if entry["status"] == "fused"}
    fused = [_layer(analysis, node, records.get(node.name)) for node in fused_nodes(model)]
    missed = [entry for entry in log if entry["status"] in FAILED]
    return Inspection(path, model, log, fused + missed)


def _layer(analysis: Analysis, node: ir.Node, record: Record | None) -> Record:
    """A node that the log does not know has its attributes for facts."""
    if record is None:
        values = {name: attribute.value for name, attribute in node.attributes.items()}
        facts = {name: value for name, value in values.items() if isinstance(value, int | float | str)}
        record = {"status": "fused", "op": node.op_type, "anchor": None, "facts": facts, **stored_proof(node)}
    fields = {name: value for name, value in record.items() if name != "picture"}
    return fields | {"node": node.name} | current(analysis, node)._asdict()


def _stored_interface(model: ir.Model) -> Any:
    try:
        return parse_json(model.metadata_props.get(KEY, "null"))
    except ValueError:
        warnings.warn(f"the model's {KEY} is damaged; `python -m compiler optimize` writes it anew", stacklevel=2)
        return None
