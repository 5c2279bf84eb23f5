"""Command line: `python -m runtime run`, `generate`, `tune` and `devices`."""

from __future__ import annotations

import sys

from runtime.cli.arguments import add_commands
from runtime.cli.terminal import run_command_line


def main(argv: list[str] | None = None) -> int:
    return run_command_line("python -m runtime", "Run ONNX models on CUDA, WebGPU or the CPU.", argv, add_commands)


if __name__ == "__main__":
    sys.exit(main())
