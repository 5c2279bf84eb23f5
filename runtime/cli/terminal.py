"""What the command lines share."""

from __future__ import annotations

import argparse
import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, TextIO

from runtime.backends.names import BACKENDS

_OBJECTS_PER_COLLECTION = 100_000  # imports and graphs make many that last, which Python would search again and again
FEEDS = "an .npz, .npy or JSON file"


def printable(text: object) -> str:
    """Escape control characters, so that a name from a model cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(line: str) -> None:
    """Tell the user something that is no part of the command's output."""
    print(printable(line), file=sys.stderr, flush=True)


def host_lines(report: dict[str, Any]) -> list[str]:
    """A line for each node that a GPU backend left to the host."""
    return [f"on the host: {entry['op']} node {entry['node']!r}: {entry['reason']}" for entry in report["host_nodes"]]


def print_placement(report: dict[str, Any], file: TextIO) -> None:
    """Say which backend ran the model, and what it left to the host."""
    lines = [f"backend {report['backend']} ({report['device']})", *host_lines(report)]
    if report.get("fallback"):
        lines.append(f"state passes through the host: {report['fallback']}")
    if report.get("draft_fallback"):
        lines.append(f"the draft model's state passes through the host: {report['draft_fallback']}")
    if report.get("not_drafted"):
        lines.append(f"nothing is drafted: {report['not_drafted']}")
    for line in lines:
        print(printable(line), file=file)


def pair(text: str) -> tuple[str, str]:
    """An argparse type for NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value.strip()


def add_backend_option(command: argparse.ArgumentParser, default: str = "auto") -> None:
    help_text = f"{', '.join(BACKENDS)}, or webgpu:ADAPTER as `devices` lists it (default: {default})"
    command.add_argument("--backend", type=str.lower, default=default, metavar="B", help=help_text)


def add_draft_option(command: argparse.ArgumentParser) -> None:
    help_text = "guess tokens from the text so far, or with a smaller model; the output stays the same"
    command.add_argument("--draft", metavar="ngram|MODEL", help=help_text)


def add_budget_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--budget", metavar="SIZE", help="the most device memory to allocate, such as 8GiB")


def add_route_option(command: argparse.ArgumentParser) -> None:
    help_text = "pin the route of gqa, mha, dsa, gdn, moe, indexer or matmul"
    command.add_argument("--route", type=pair, action="append", default=[], metavar="OP=ROUTE", help=help_text)


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    """As `warnings.showwarning`, without the place in the code."""
    print(f"warning: {printable(message)}", file=sys.stderr)


def guarded(command: Callable[[], int]) -> int:
    """Run a command. Bad input becomes one line on standard error and exit status 2."""
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)  # it describes a model's faults before the readers do
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return command()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python flushes standard output at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError) as error:
        one_line = " ".join(str(error).split())
        print(f"error: {printable(one_line)}", file=sys.stderr)
        return 2
    except MemoryError as error:
        print(f"error: out of memory: {printable(error) or 'the model or its inputs are too large'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def run_command_line(name: str, about: str, argv: list[str] | None, *sources: Callable[[Any], str]) -> int:
    """Parse `argv` and run its subcommand.

    Each source adds subcommands, and returns the name of a module with a function for each. Only the module that is
    needed is imported, after the subcommand's `before_imports`, if it has one, is called with the arguments.
    """
    parser = argparse.ArgumentParser(prog=name, description=about)
    commands = parser.add_subparsers(dest="command", required=True)
    modules: dict[str, str] = {}  # by subcommand
    for add_commands in sources:
        module = add_commands(commands)
        for command in commands.choices:
            modules.setdefault(command, module)
    args = parser.parse_args(argv)
    if hasattr(args, "before_imports"):
        args.before_imports(args)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a console that lacks a character must not end the command
            stream.reconfigure(errors="backslashreplace")

    def import_and_run() -> int:
        function = getattr(import_module(modules[args.command]), args.command)
        return function(args)

    atexit.register(gc.freeze)  # so that the process does not take its graphs apart before it ends
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        return guarded(import_and_run)
    finally:
        gc.set_threshold(*thresholds)
