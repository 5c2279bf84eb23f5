"""The subcommands of `python -m runtime`, and their flags."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from runtime.cli.cuda_warm_up import start_cuda
from runtime.cli.sampling_flags import add_sampling_flags
from runtime.cli.serve_arguments import add_serve_arguments
from runtime.cli.terminal import FEEDS, add_backend_option, add_budget_option, add_draft_option, add_route_option


def add_commands(commands: Any) -> str:
    """Add the subcommands to argparse's subparsers, and name the module that has a function for each."""
    _add_run_arguments(commands.add_parser("run", help="run a model once"))
    _add_generate_arguments(commands.add_parser("generate", help="stream text from a prompt"))
    _add_chat_arguments(commands.add_parser("chat", help="hold a conversation with a model"))
    add_serve_arguments(commands.add_parser("serve", help="answer OpenAI clients over HTTP"))
    _add_tune_arguments(
        commands.add_parser("tune", help="time a model's products on a WebGPU adapter, and remember the best routes")
    )
    _add_devices_arguments(commands.add_parser("devices", help="list the backends that are present, or test one"))
    return "runtime.cli.commands"


def _add_devices_arguments(command: ArgumentParser) -> None:
    command.add_argument("--check", action="store_true", help="run each route on the GPU, and compare it with the CPU")
    add_backend_option(command)


def _add_run_arguments(command: ArgumentParser) -> None:
    command.add_argument("--inputs", type=Path, metavar="FILE", help=f"{FEEDS} (default: seeded samples)")
    command.add_argument("--outputs", type=Path, metavar="OUT.npz", help="where to save the outputs")
    _add_model_arguments(command)
    _add_profile_arguments(command)


def _add_generate_arguments(command: ArgumentParser) -> None:
    prompt = command.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="default, or -: read standard input")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE")
    command.add_argument("--raw", action="store_true", help="do not put the prompt into the chat template")
    command.add_argument("--system", metavar="TEXT", help="a system prompt")
    command.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 256, or what the context allows")
    command.add_argument("--max-context", type=int, metavar="N", help="default: the prompt and the new tokens")
    add_sampling_flags(command, defaults_from_files=False)
    add_draft_option(command)
    _add_model_arguments(command)
    _add_profile_arguments(command)


def _add_chat_arguments(command: ArgumentParser) -> None:
    command.add_argument("--system", metavar="TEXT", help="a system prompt")
    command.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="for a reply (default: what there is room for)"
    )
    command.add_argument("--max-context", type=int, default=4096, metavar="N", help="default: 4096")
    add_sampling_flags(command, defaults_from_files=True)
    add_draft_option(command)
    _add_model_arguments(command)


def _add_model_arguments(command: ArgumentParser) -> None:
    """The model, and how to run it."""
    command.set_defaults(before_imports=start_cuda)
    command.add_argument("model", type=Path)
    add_backend_option(command)
    command.add_argument("--strict", action="store_true", help="fail where a node would run on the host")
    add_budget_option(command)
    add_route_option(command)


def _add_profile_arguments(command: ArgumentParser) -> None:
    command.add_argument("--profile", action="store_true", help="show each launch's time and share of the limit")
    command.add_argument("--trace", type=Path, metavar="FILE.json", help="profile, and write a trace for Perfetto")


def _add_tune_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", type=Path)
    add_backend_option(command, "webgpu")
    command.add_argument("--max-rows", type=int, default=256, metavar="N", help="the most rows to time (default: 256)")
