"""The lines in which `quantize` sums up its log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from compiler.quantization.selection import PASS
from passes.log import Record


def summary(log: list[Record]) -> Iterator[str]:
    """Equal decisions are counted together."""
    counts = Counter((entry["op"], entry["reason"]) for entry in log if entry["pass"] == PASS)
    for (op_type, reason), count in counts.items():
        yield f"{count} {op_type}: {reason}" if op_type else reason
