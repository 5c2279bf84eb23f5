"""What `python -m models` does."""

from __future__ import annotations

from argparse import Namespace


def export(args: Namespace) -> int:
    try:
        from models.export import export

        print(f"wrote {export(args.source, args.output, dtype=args.dtype, random_weights=args.random_weights)}")
    except ModuleNotFoundError as error:
        raise ValueError(f"exporting needs {error.name}; install the extra: pip install '.[export]'") from error
    return 0


def shape(args: Namespace) -> int:
    from models.shapes import SHAPES, build

    if args.name not in SHAPES:
        raise ValueError(f"no shape is named {args.name!r}; choose from {', '.join(SHAPES)}")
    print(f"wrote {build(SHAPES[args.name], args.output, dtype=args.dtype)}")
    return 0
