"""A region of a graph as plain data for the log, so that `inspect` can draw it without the original model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from runtime.graph.walk import cone


def picture(outputs: Sequence[ir.Value], sources: Mapping[ir.Value, str]) -> list[list[Any]]:
    """`[label, name, [indices of inputs]]` for each source, then for each node that is computed from one."""
    entries: list[list[Any]] = [[label, value.name, []] for value, label in sources.items()]
    numbers = {value: index for index, value in enumerate(sources)}
    for node in cone(outputs, sources)[0]:
        inputs = sorted({numbers[value] for value in node.inputs if value in numbers})
        if inputs and node.op_type not in ("Shape", "Size"):
            numbers.update(dict.fromkeys(node.outputs, len(entries)))
            entries.append([node.op_type, node.name, inputs])
    return entries
