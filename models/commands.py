"""What `python -m models` does."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace


@contextmanager
def _extra_needed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(f"exporting needs {error.name}; install the extra: pip install '.[export]'") from error


def export(args: Namespace) -> int:
    with _extra_needed():
        from models.export import export

        print(f"wrote {export(args.source, args.output, dtype=args.dtype, random_weights=args.random_weights)}")
    return 0


def shape(args: Namespace) -> int:
    from models.shapes import SHAPES, build

    if args.name not in SHAPES:
        raise ValueError(f"no shape is named {args.name!r}; choose from {', '.join(SHAPES)}")
    chosen = SHAPES[args.name]
    if args.layers is not None:
        least = chosen.recurrent_layers + 1  # up to the first attention layer
        if not least <= args.layers <= chosen.layers:
            raise ValueError(f"--layers must be from {least} to {chosen.layers} for {args.name}, not {args.layers}")
        chosen = replace(chosen, layers=args.layers)
    with _extra_needed():
        print(f"wrote {build(chosen, args.output, dtype=args.dtype)}")
    return 0
