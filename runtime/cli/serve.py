"""The `serve` command."""

from __future__ import annotations

import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp

from runtime.cli.optimizing import draft_argument, optimized_path
from runtime.cli.serve_arguments import check_serve_arguments
from runtime.cli.terminal import print_placement, printable, say
from runtime.io.folders import model_stem
from runtime.serving import server
from runtime.serving.access import Guarded, is_loopback
from runtime.serving.app import ModelApp
from runtime.serving.settings import Settings


def run(args: Namespace) -> int:
    check_serve_arguments(args)
    if args.replicas:
        import_module("ray.serve")  # so that its absence is found before the model is optimized
    signal.signal(signal.SIGTERM, _exit)
    with server.bind(args.host, args.port) as listener:
        if args.api_key is None and not is_loopback(listener.getsockname()[0]):
            warnings.warn(f"anyone who can reach {args.host} can use this server; set --api-key", stacklevel=1)
        draft = draft_argument(args.draft)
        path = optimized_path(args.model)
        settings = Settings(
            model=path,
            name=_name(path),
            backend=args.backend,
            max_context=args.max_context,
            memory_budget=args.budget,
            max_waiting=args.max_waiting,
            draft=draft,
        )
        with _on_replicas(settings, args.replicas) if args.replicas else _in_this_process(settings) as app:
            server.listen(listener)
            say(f"serving {settings.name} at {server.url_of(listener)}/v1")
            server.run(Guarded(app, args.api_key), listener)
    return 0


def _exit(*_: object) -> None:
    sys.exit(0)


def _name(model: Path) -> str:
    """The file's own name if it has one, and else its folder's."""
    stem = model_stem(model)
    names = [stem, *(folder.name for folder in model.resolve().parents)]
    return printable(next(name for name in names if name not in ("model", "onnx")) or stem)


@contextmanager
def _in_this_process(settings: Settings) -> Iterator[ASGIApp]:
    model = ModelApp(settings)
    with closing(model.service):
        _introduce(model.service.report(), model.service.notes())
        server.favour_the_engine()
        yield model.app


@contextmanager
def _on_replicas(settings: Settings, count: int) -> Iterator[ASGIApp]:
    from runtime.serving.gateway import gateway
    from runtime.serving.replicas import deployed

    with deployed(settings, count) as replicas:
        signal.signal(signal.SIGTERM, _exit)  # Ray has set its own
        _introduce(*replicas.describe.remote().result())
        yield gateway(replicas)


def _introduce(report: dict[str, Any], notes: list[str]) -> None:
    print_placement(report, sys.stderr)
    for note in notes:
        say(f"note: {note}")
