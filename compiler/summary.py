"""The few lines in which `optimize` and `inspect` sum up a model and its rewrite log."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from compiler.log_file import FAILED
from passes.log import Record
from passes.provenance import is_unproved
from runtime.ops import matmul
from runtime.ops.contracts import FUSED_OPS
from runtime.ops.metadata import fused_nodes

_QUOTED = re.compile(r"(?<!\w)'[^']*'")
_SERIAL = re.compile(r"[_.]*\d+")


def summary(model: ir.Model, log: list[Record]) -> list[str]:
    return [*count_lines(model, log), *_failure_lines(log), *note_lines(model, log)]


def unfused_complaint(model: ir.Model, log: list[Record]) -> str | None:
    if failed := sum(entry["status"] in FAILED and entry["op"] in FUSED_OPS.values() for entry in log):
        return f"{failed} layers were not fused"
    return None if fused_nodes(model) else "the model has no fused attention or recurrence, and no fused experts"


def without_serials(text: str) -> str:
    """`text` without the numbers in its quoted names, which is all that tells one layer's from the next's."""
    return _QUOTED.sub(lambda name: _SERIAL.sub("", name[0]), text)


def count_lines(model: ir.Model, log: list[Record]) -> Iterator[str]:
    yield from (entry["reason"] for entry in log if entry["pass"] == "summary")
    fused = [entry for entry in log if entry["status"] == "fused"]
    made = Counter(entry["op"] for entry in fused)
    tried = Counter(entry["op"] for entry in log if entry["status"] != "note")
    for op_type in sorted(tried, key=lambda name: name not in FUSED_OPS.values()):
        errors = [entry["error"] for entry in fused if entry["op"] == op_type and entry.get("error") is not None]
        checked = f" (largest error in the checks {max(errors):.0e})" if errors else ""
        yield f"fused {made[op_type]} of {tried[op_type]} {op_type}{checked}"
    present = Counter(node.op_type for node in fused_nodes(model))
    for op_type, count in (present - made).items():
        yield f"kept {count} {op_type} that the input already had"
    if not present and not any(op_type in tried for op_type in FUSED_OPS.values()):
        yield "no attention was fused"


def _failure_lines(log: list[Record]) -> Iterator[str]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for entry in log:
        if entry["status"] in FAILED:
            key = (entry["status"], without_serials(entry["reason"]), without_serials(entry.get("hint", "")))
            groups.setdefault(key, []).append(entry)
    for entries in groups.values():
        first = entries[0]
        yield f"{first['status']} {len(entries)}, first at {first['anchor']!r}: {first['reason']}"
        if "hint" in first:
            yield f"  hint: {first['hint']}"


def note_lines(model: ir.Model, log: list[Record]) -> list[str]:
    notes = [_note_text(entry) for entry in log if entry["status"] == "note" and entry["pass"] != "summary"]
    if _multiplies_in_float32(model):
        notes.append("float32 weights rule out CUDA's tensor-core routes; for speed, export in float16 or bfloat16")
    return [f"note: {note}" for note in dict.fromkeys(notes)] + advice_lines(model, log)


def _note_text(entry: Record) -> str:
    return f"{entry['op']}: {entry['reason']}" if entry["op"] else entry["reason"]


def advice_lines(model: ir.Model, log: list[Record]) -> list[str]:
    """Optimizing such a model again does not help, because the nodes that the proofs are about are gone."""
    logged = {entry.get("node") for entry in log if entry["status"] == "fused" and "proved" not in entry}
    count = sum(is_unproved(node) or node.name in logged for node in fused_nodes(model))
    if not count:
        return []
    nodes = "node" if count == 1 else "nodes"
    return [
        f"advice: an earlier release fused {count} {nodes} without proofs, so some inputs may give other results; "
        "optimize the original model again"
    ]


def _multiplies_in_float32(model: ir.Model) -> bool:
    """Whether most matmuls do. A 16-bit model has a few as well, such as for its rotary tables."""
    dtypes: Counter[ir.DataType] = Counter()
    for node in model.graph.all_nodes():
        if node.op_type in matmul.OP_TYPES:
            weights = [value for value in map(_weight_behind, node.inputs) if value is not None]
            dtypes.update(value.dtype for value in weights if value.dtype and value.dtype.is_floating_point())
    return 2 * dtypes[ir.DataType.FLOAT] > dtypes.total()


def _weight_behind(value: ir.Value | None) -> ir.Value | None:
    """`value`, if it is an initializer or one that is transposed, cast or dequantized."""
    if value is None or value.is_initializer():
        return value
    node = value.producer()
    if node is None or node.op_type not in ("Transpose", "Cast", "DequantizeLinear"):
        return None
    return value if node.inputs[0] is not None and node.inputs[0].is_initializer() else None
