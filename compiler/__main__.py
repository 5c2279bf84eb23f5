"""Command line: `python -m compiler optimize`, `quantize`, `inspect`, `verify` and `estimate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from runtime.cli.terminal import FEEDS, add_backend_option, add_route_option, pair, run_command_line


def add_commands(commands: Any) -> str:
    """Add the subcommands, and return the name of the module that runs them."""

    optimize = commands.add_parser("optimize", help="write MODEL.opt.onnx and its rewrite log")
    optimize.add_argument("model", type=Path)
    optimize.add_argument("-o", "--output", type=Path, metavar="OUT")
    optimize.add_argument("--skip", default="", metavar="gqa,dsa,gdn,moe,norms,mha", help="fusions to leave out")
    optimize.add_argument(
        "--assume-unpadded", action="store_true", help="drop the padding mask: padded inputs become wrong"
    )
    optimize.add_argument("--require-fused", action="store_true", help="exit with 1 if any layer stays unfused")
    add_route_option(optimize)
    optimize.add_argument(
        "--role", type=pair, action="append", default=[], metavar="INPUT=ROLE",
        help="say what an input is for: tokens, mask, positions, past_length, segments or state:OUTPUT",
    )  # fmt: skip
    optimize.add_argument("--max-batch", type=int, default=1, metavar="N", help="for the recipes' bounds (default: 1)")
    optimize.add_argument(
        "--max-context", type=int, default=4096, metavar="N", help="for the recipes' bounds (default: 4096)"
    )

    quantize = commands.add_parser("quantize", help="write MODEL.int4.onnx, with weights of 4 bits")
    quantize.add_argument("model", type=Path)
    quantize.add_argument("-o", "--output", type=Path, metavar="OUT")
    quantize.add_argument("--weights", default="int4", metavar="int4|int8", help="default: int4")
    quantize.add_argument("--block", type=int, default=32, metavar="N", help="weights to a scale (default: 32)")
    quantize.add_argument(
        "--calibration", default="auto", metavar="TEXT_FILE|none",
        help="text like your own; none only rounds (default: text that the model samples itself)",
    )  # fmt: skip
    add_backend_option(quantize)

    inspect = commands.add_parser("inspect", help="show what was fused, what was missed, and why")
    inspect.add_argument("model", type=Path)
    inspect.add_argument("--missed", action="store_true", help="only what was not fused")
    inspect.add_argument("--json", action="store_true")
    inspect.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page")

    verify = commands.add_parser("verify", help="compare an optimized model with its original")
    verify.add_argument("original", type=Path)
    verify.add_argument("optimized", type=Path)
    add_backend_option(verify)
    verify.add_argument("--inputs", type=Path, metavar="FILE", help=f"{FEEDS} (default: seeded steps of many kinds)")
    verify.add_argument(
        "--rtol", type=float, metavar="X", help="default: 2e-4, or more for 16-bit and quantized models"
    )

    estimate = commands.add_parser("estimate", help="show the device memory that generation will take")
    estimate.add_argument("model", type=Path)
    add_backend_option(estimate)
    estimate.add_argument("--device", metavar="NAME", help="such as a100 or webgpu-baseline (default: the one present)")
    estimate.add_argument("--batch", type=int, default=1, metavar="N", help="default: 1")
    estimate.add_argument("--context", type=int, default=4096, metavar="N", help="default: 4096")
    estimate.add_argument("--cache-tokens", type=int, metavar="N", help="estimate an Engine with a cache of this size")
    estimate.add_argument("--requests", type=int, metavar="N", help="that Engine's max_requests")
    estimate.add_argument("--budget", metavar="SIZE", help="such as 8GiB: exit with 1 if it does not fit")
    add_route_option(estimate)
    estimate.add_argument("--json", action="store_true")
    return "compiler.commands"


def main(argv: list[str] | None = None) -> int:
    return run_command_line("python -m compiler", "Fuse the attention in ONNX language models.", argv, add_commands)


if __name__ == "__main__":
    sys.exit(main())
