"""Command line: `python -m models export` and `python -m models shape`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from runtime.cli.terminal import run_command_line

_DTYPES = ("float32", "float16", "bfloat16")


def add_commands(commands: Any) -> str:
    export = commands.add_parser("export", help="export a Hugging Face model")
    export.add_argument("source", metavar="HUB_NAME_OR_FOLDER")
    export.add_argument("--dtype", choices=_DTYPES, default="float32")
    export.add_argument("--random-weights", action="store_true", help="read only the configuration")
    shape = commands.add_parser("shape", help="build a real model's shape with seeded weights, offline")
    dense = "tiny, smollm2-135m, llama-3.2-1b, llama-3.1-8b, qwen3.5-0.8b"
    shape.add_argument("name", help=f"{dense}, qwen3-30b-a3b, gpt-oss-20b, deepseek-v2-lite or deepseek-v3.2")
    shape.add_argument("--layers", type=int, metavar="N", help="build only the first N layers")
    shape.add_argument("--dtype", choices=_DTYPES, default="float16")
    for command in (export, shape):
        command.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    return "models.commands"


def main(argv: list[str] | None = None) -> int:
    return run_command_line("python -m models", "Make ONNX models to optimize.", argv, add_commands)


if __name__ == "__main__":
    sys.exit(main())
