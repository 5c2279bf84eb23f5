"""Reading what a user says to `generate` and `chat`, from an argument, a file or standard input."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from runtime.errors import FeedError
from runtime.io.text_files import decoded

_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how Python holds a byte of an argument that is not UTF-8


def read_prompt(argument: str | None, file: Path | None) -> str:
    """From `--prompt` or `--prompt-file`. `-`, or neither flag, means standard input."""
    if argument is not None and argument != "-":
        text = from_argument(argument)
    elif file is not None and file != Path("-"):
        text = _from_bytes(file.read_bytes(), file)
    elif sys.stdin is None or (sys.stdin.isatty() and argument is None and file is None):
        text = ""
    else:
        text = _from_bytes(sys.stdin.buffer.read(), "standard input")
    if not text:
        raise FeedError("the prompt is empty; give it with --prompt, with --prompt-file or on standard input")
    return text


def read_turn(invitation: str) -> str | None:
    """The next line of standard input that is not blank, or None at its end."""
    while sys.stdin is not None:
        try:
            line = input(invitation)
        except EOFError:
            break
        if "\0" in line:
            raise FeedError("standard input is not UTF-8 text; if it is UTF-16, save it as UTF-8")
        line = from_argument(line).removeprefix("\ufeff").removesuffix("\r")
        if line.strip():
            return line
    return None


def from_argument(argument: str) -> str:
    if _STRAY_BYTE.search(argument):
        return decoded(os.fsencode(argument), "the prompt")
    return argument


def _from_bytes(raw: bytes, label: object) -> str:
    """The end of the last line is no part of the prompt."""
    return decoded(raw, label).removesuffix("\n")
