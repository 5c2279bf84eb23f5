"""Showing a reply: its answer on standard output, and its reasoning on standard error."""

from __future__ import annotations

import sys
from typing import TextIO

# The control characters that a terminal obeys, except tab and line feed.
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


class ReplyOutput:
    def __init__(self) -> None:
        self._is_reasoning = False

    def reasoning(self, text: str) -> None:
        if text and not self._is_reasoning:
            self._is_reasoning = True
            _write("[reasoning]\n", sys.stderr)
        _write(text, sys.stderr)

    def answer(self, text: str) -> None:
        if text and self._is_reasoning:
            self._is_reasoning = False
            _write("\n[end of reasoning]\n", sys.stderr)
        _write(text, sys.stdout)

    def close(self) -> None:
        self.answer("\n")


def _write(text: str, file: TextIO) -> None:
    if text:
        print(text.translate(_ESCAPES) if file.isatty() else text, end="", file=file, flush=True)
