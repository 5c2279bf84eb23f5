"""A template indexes its arrays from 0. In a plan for many requests, that is where the request's own part starts."""

from __future__ import annotations

import re

from runtime.plan.codegen.bindings import Bindings
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.scalar import Unsupported


def with_own_parts(body: str, kernel: Kernel, bindings: Bindings) -> str:
    """The template's text, with the start of the request's part added to each index into an array."""
    if bindings.stacking is None:
        return body
    for name, array in kernel.arrays.items():
        if array.width > 1 and not bindings.stacking.is_aligned(array.buffer):
            raise Unsupported(f"{kernel.label} reads vectors from rows that are not aligned for each request")
        if start := bindings.start_variable(array.buffer):
            body = _with_start(body, name, start if array.width == 1 else f"{start} / {array.width}")
    return body


def _with_start(text: str, array: str, start: str) -> str:
    for match in reversed(list(re.finditer(rf"\b{array}\[", text))):
        end = _closing_bracket(text, match.end())
        text = f"{text[: match.end()]}{start} + ({text[match.end() : end]}){text[end:]}"
    return text


def _closing_bracket(text: str, position: int) -> int:
    depth = 0
    while depth or text[position] != "]":
        depth += {"[": 1, "]": -1}.get(text[position], 0)
        position += 1
    return position
