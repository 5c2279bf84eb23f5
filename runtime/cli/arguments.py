"""The subcommands of `python -m runtime`, and their flags."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from runtime.cli.cuda_warm_up import start_cuda
from runtime.cli.serve_arguments import add_serve_arguments
from runtime.cli.terminal import FEEDS, add_backend_option, add_route_option


def add_commands(commands: Any) -> str:
    """Add the subcommands to argparse's subparsers, and name the module that has a function for each."""
    _add_run_arguments(commands.add_parser("run", help="run a model once"))
    _add_generate_arguments(commands.add_parser("generate", help="stream text from a prompt"))
    add_serve_arguments(commands.add_parser("serve", help="answer OpenAI clients over HTTP"))
    _add_tune_arguments(
        commands.add_parser("tune", help="time a model's products on a WebGPU adapter, and remember the best routes")
    )
    commands.add_parser("devices", help="list the backends that are present")
    return "runtime.cli.commands"


def _add_run_arguments(command: ArgumentParser) -> None:
    command.add_argument("--inputs", type=Path, metavar="FILE", help=f"{FEEDS} (default: seeded samples)")
    command.add_argument("--outputs", type=Path, metavar="OUT.npz", help="where to save the outputs")
    _add_model_arguments(command)


def _add_generate_arguments(command: ArgumentParser) -> None:
    prompt = command.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="default, or -: read standard input")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE")
    command.add_argument("--raw", action="store_true", help="do not put the prompt into the chat template")
    command.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 256, or what the context allows")
    command.add_argument("--max-context", type=int, metavar="N", help="default: the prompt and the new tokens")
    command.add_argument("--temperature", type=float, default=0.0, metavar="X", help="default: 0, which is greedy")
    command.add_argument("--top-k", type=int, default=0, metavar="N", help="sample among the N likeliest tokens")
    command.add_argument(
        "--top-p", type=float, default=1.0, metavar="X", help="sample among the likeliest X of the probability"
    )
    command.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    _add_model_arguments(command)


def _add_model_arguments(command: ArgumentParser) -> None:
    """What `run` and `generate` share: the model, and how to run it."""
    command.set_defaults(before_imports=start_cuda)
    command.add_argument("model", type=Path)
    add_backend_option(command)
    command.add_argument("--strict", action="store_true", help="fail where a node would run on the host")
    command.add_argument("--budget", metavar="SIZE", help="the most device memory to allocate, such as 8GiB")
    add_route_option(command)
    command.add_argument("--profile", action="store_true", help="show each launch's time and share of the limit")
    command.add_argument("--trace", type=Path, metavar="FILE.json", help="profile, and write a trace for Perfetto")


def _add_tune_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", type=Path)
    add_backend_option(command, "webgpu")
    command.add_argument("--max-rows", type=int, default=256, metavar="N", help="the most rows to time (default: 256)")
