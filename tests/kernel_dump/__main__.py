"""Command line: `python -m tests.kernel_dump write` and `compare`. It shows that a refactor changes no kernel."""

import argparse
import sys
from pathlib import Path

from tests.kernel_dump.compare import compare


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.kernel_dump", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    write = commands.add_parser("write", help="plan every workload on the described devices, and write the result")
    write.add_argument("folder", type=Path)
    write.add_argument("--only", default="", metavar="REGEX", help="the names to take, such as 'gdn.*h100'")
    write.add_argument(
        "--models", type=Path, default=Path("build/dump-models"), help="where optimized models are kept between runs"
    )
    both = commands.add_parser("compare", help="exit with 1 unless they agree, names and white space aside")
    both.add_argument("before", type=Path)
    both.add_argument("after", type=Path)
    both.add_argument("--partial", action="store_true", help="AFTER was written with --only")
    args = parser.parse_args(argv)
    if args.command == "compare":
        return 0 if compare(args.before, args.after, partial=args.partial) else 1

    from tests.kernel_dump.write import write_dump

    write_dump(args.folder, args.only, args.models)
    return 0


if __name__ == "__main__":
    sys.exit(main())
