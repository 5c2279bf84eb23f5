"""The entry point that earlier installs have for the `fusewright` command, which `fusewright.py` holds."""

from __future__ import annotations

from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def main(argv: list[str] | None = None) -> int:
    # By its path, because an earlier editable install knows only the top-level names that there were then.
    path = str(Path(__file__).parents[1] / "fusewright.py")
    command = ModuleType("fusewright")
    command.__file__ = path
    SourceFileLoader("fusewright", path).exec_module(command)
    return command.main(argv)
