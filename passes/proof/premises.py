"""What a proof may take for granted about a model's inputs. Each premise is checked when the model runs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from runtime.graph.requirements import MAX_LENGTH, Requirement

FLOAT32_LENGTH = 1 << 23  # two such lengths still add up exactly in float32


@dataclass(frozen=True)
class Premises:
    binary: frozenset[ir.Value] = frozenset()  # inputs that hold only 0 and 1
    counts: frozenset[ir.Value] = frozenset()  # integer inputs that lie between 0 and `max_length`
    consecutive: frozenset[ir.Value] = frozenset()  # those that also rise by 1 along their last axis
    max_length: int = MAX_LENGTH  # of any dimension of an input
    bounds: frozenset[Requirement] = frozenset()  # each says that a dimension is `at_least` some size

    @classmethod
    def from_requirements(cls, requirements: Sequence[dict[str, Any]], graph: ir.Graph) -> Premises:
        def inputs(kind: str) -> frozenset[ir.Value]:
            names = {each["input"] for each in requirements if each["kind"] == kind}
            return frozenset(value for value in graph.inputs if value.name in names)

        length = min((each["length"] for each in requirements if "length" in each), default=MAX_LENGTH)
        bounds = frozenset(Requirement.from_json(each) for each in requirements if each["kind"] == "at_least")
        return cls(inputs("binary"), inputs("count"), inputs("consecutive"), length, bounds)

    def include(self, other: Premises) -> bool:
        has_values = other.binary <= self.binary and other.counts <= self.counts
        has_sizes = other.bounds <= self.bounds and self.max_length <= other.max_length
        return has_values and other.consecutive <= self.consecutive and has_sizes

    def requirements(self) -> list[dict[str, Any]]:
        """As the log and `fusewright.io` hold them."""
        kinds = {"binary": self.binary, "count": self.counts, "consecutive": self.consecutive}
        found: list[dict[str, Any]] = [
            {"kind": kind, "input": name}
            for kind, inputs in kinds.items()
            for name in sorted(value.name or "" for value in inputs)
        ]
        if self.max_length < MAX_LENGTH:
            found.append({"kind": "max_length", "length": self.max_length})
        return [*found, *(as_logged(bound) for bound in sorted(self.bounds, key=repr))]


def as_logged(requirement: Requirement) -> dict[str, Any]:
    """With lists for tuples, as when it is read back from a log."""
    record: dict[str, Any] = json.loads(json.dumps(requirement.to_json()))
    return record
