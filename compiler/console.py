"""The `fusewright` command, which offers the subcommands of `compiler`, `runtime` and `models` together."""

from __future__ import annotations

from compiler.__main__ import add_commands as compiler_commands
from models.__main__ import add_commands as model_commands
from runtime.cli.arguments import add_commands as runtime_commands
from runtime.cli.terminal import run_command_line


def main(argv: list[str] | None = None) -> int:
    about = "Fuse the attention in ONNX language models, and run them on CUDA, WebGPU or the CPU."
    return run_command_line("fusewright", about, argv, model_commands, compiler_commands, runtime_commands)
