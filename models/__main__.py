"""Command line: `python -m models export` and `python -m models shape`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

_DTYPES = ("float32", "float16", "bfloat16")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m models", description="Make ONNX models to optimize.")
    commands = parser.add_subparsers(dest="command", required=True)
    export = commands.add_parser("export", help="export a Hugging Face model")
    export.add_argument("source", metavar="HUB_NAME_OR_FOLDER")
    export.add_argument("--dtype", choices=_DTYPES, default="float32")
    export.add_argument("--random-weights", action="store_true", help="read only the configuration")
    shape = commands.add_parser("shape", help="build a real model's shape with seeded weights, offline")
    shape.add_argument("name", help="tiny, smollm2-135m, llama-3.2-1b or llama-3.1-8b")
    shape.add_argument("--dtype", choices=_DTYPES, default="float16")
    for command in (export, shape):
        command.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    return parser


def _run(args: argparse.Namespace) -> Path:
    if args.command == "export":
        from models.export import export

        return export(args.source, args.output, dtype=args.dtype, random_weights=args.random_weights)
    from models.shapes import SHAPES, build

    if args.name not in SHAPES:
        raise ValueError(f"no shape is named {args.name!r}; choose from {', '.join(SHAPES)}")
    return build(SHAPES[args.name], args.output, dtype=args.dtype)


def main() -> int:
    try:
        print(f"wrote {_run(_parser().parse_args())}")
    except ModuleNotFoundError as error:
        print(f"error: exporting needs {error.name}; install the extra: pip install '.[export]'", file=sys.stderr)
        return 2
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
