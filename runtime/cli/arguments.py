"""The subcommands of `python -m runtime`, and their flags."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from runtime.cli.cuda_warm_up import start_cuda
from runtime.cli.terminal import FEEDS, add_backend_option, add_route_option


def add_commands(commands: Any) -> str:
    run = commands.add_parser("run", help="run a model once")
    run.add_argument("--inputs", type=Path, metavar="FILE", help=f"{FEEDS} (default: seeded samples)")
    run.add_argument("--outputs", type=Path, metavar="OUT.npz", help="where to save the outputs")
    generate = commands.add_parser("generate", help="stream text from a prompt")
    prompt = generate.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="default, or -: read standard input")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE")
    generate.add_argument("--raw", action="store_true", help="do not put the prompt into the chat template")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 256, or what the context allows")
    generate.add_argument("--max-context", type=int, metavar="N", help="default: the prompt and the new tokens")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="X", help="default: 0, which is greedy")
    generate.add_argument("--top-k", type=int, default=0, metavar="N", help="sample among the N likeliest tokens")
    generate.add_argument(
        "--top-p", type=float, default=1.0, metavar="X", help="sample among the likeliest X of the probability"
    )
    generate.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    for command in (run, generate):
        command.set_defaults(before_imports=start_cuda)
        command.add_argument("model", type=Path)
        add_backend_option(command)
        command.add_argument("--strict", action="store_true", help="fail where a node would run on the host")
        command.add_argument("--budget", metavar="SIZE", help="the most device memory to allocate, such as 8GiB")
        add_route_option(command)
        command.add_argument("--profile", action="store_true", help="show each launch's time and share of the limit")
        command.add_argument("--trace", type=Path, metavar="FILE.json", help="profile, and write a trace for Perfetto")
    tune = commands.add_parser("tune", help="time a model's products on a WebGPU adapter, and remember the best routes")
    tune.add_argument("model", type=Path)
    add_backend_option(tune, "webgpu")
    tune.add_argument("--max-rows", type=int, default=256, metavar="N", help="the most rows to time (default: 256)")
    commands.add_parser("devices", help="list the backends that are present")
    return "runtime.cli.commands"
