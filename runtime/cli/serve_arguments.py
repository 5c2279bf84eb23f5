"""The flags of `serve`."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runtime.cli.terminal import add_backend_option, add_budget_option, add_draft_option
from runtime.errors import FeedError

_KEY_VARIABLE = "FUSEWRIGHT_API_KEY"


def add_serve_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", type=Path)
    command.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    command.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add_backend_option(command)
    command.add_argument(
        "--max-context", type=int, default=4096, metavar="N", help="the most tokens of one request (default: 4096)"
    )
    add_budget_option(command)
    add_draft_option(command)
    command.add_argument(
        "--api-key",
        default=os.environ.get(_KEY_VARIABLE),
        metavar="KEY",
        help=f"that clients must send (default: ${_KEY_VARIABLE})",
    )
    command.add_argument(
        "--max-waiting", type=int, default=512, metavar="N", help="choices that may wait for a place (default: 512)"
    )
    command.add_argument("--replicas", type=int, metavar="N", help="run N copies on Ray Serve, one to a GPU")


def check_serve_arguments(args: Namespace) -> None:
    """Before the model is optimized or loaded, which may take minutes."""
    if not 0 <= args.port < 2**16:
        raise FeedError(f"--port must be from 0 to 65535, not {args.port}")
    for flag, number, least in (
        ("--max-context", args.max_context, 1),
        ("--max-waiting", args.max_waiting, 0),
        ("--replicas", args.replicas, 1),
    ):
        if number is not None and number < least:
            raise FeedError(f"{flag} must be at least {least}, not {number}")
    key = args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        origin = f"${_KEY_VARIABLE}" if key == os.environ.get(_KEY_VARIABLE) else "--api-key"
        raise FeedError(f"{origin} must be printable ASCII, not empty, and with no space at either end")
