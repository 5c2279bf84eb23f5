"""What the command lines share."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from runtime.backends.names import BACKENDS

FEEDS = "an .npz, .npy or JSON file"


def printable(text: object, keep: str = "") -> str:
    """Escape control characters, so that a name from a model cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def host_lines(report: dict[str, Any]) -> list[str]:
    return [f"on the host: {each['op']} node {each['node']!r}: {each['reason']}" for each in report["host_nodes"]]


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value.strip()


def add_backend_option(command: argparse.ArgumentParser, default: str = "auto") -> None:
    about = f"{', '.join(BACKENDS)}, or webgpu:ADAPTER as `devices` lists it (default: {default})"
    command.add_argument("--backend", type=str.lower, default=default, metavar="B", help=about)


def add_route_option(command: argparse.ArgumentParser) -> None:
    about = "pin the route of gqa, dsa, gdn or matmul"
    command.add_argument("--route", type=pair, action="append", default=[], metavar="OP=ROUTE", help=about)


def guarded(command: Callable[[], int]) -> int:
    """Run a command. Bad input becomes one line on standard error and exit status 2."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {printable(message)}", file=sys.stderr)  # type: ignore[assignment]
            return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError) as error:
        print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def run_command_line(name: str, about: str, argv: list[str] | None, *sources: Callable[[Any], str]) -> int:
    """Each source adds subcommands, and names the module with a function for each, which is imported on use."""
    parser = argparse.ArgumentParser(prog=name, description=about)
    commands, homes = parser.add_subparsers(dest="command", required=True), dict[str, str]()
    for add_commands in sources:
        home = add_commands(commands)
        homes = dict.fromkeys(commands.choices, home) | homes
    args = parser.parse_args(argv)
    getattr(args, "before_imports", lambda _: None)(args)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a console that lacks a character must not end the command
            stream.reconfigure(errors="backslashreplace")
    return guarded(lambda: getattr(import_module(homes[args.command]), args.command)(args))
