"""The rewrite log: one record for each decision."""

from __future__ import annotations

from typing import Any, Literal

Record = dict[str, Any]
Status = Literal["fused", "missed", "rejected", "note"]
LOG_VERSION = 1


def record(
    stage: str, status: Status, reason: str, *, op: str | None = None, anchor: str | None = None, **more: Any
) -> Record:
    return {
        "version": LOG_VERSION,
        "pass": stage,
        "status": status,
        "op": op,
        "anchor": anchor,
        "reason": reason,
        **more,
    }


class Miss(Exception):
    """The first obstacle to a fusion, and what the user can do about it."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint
