"""What `python -m compiler` does: a function for each subcommand, which imports what only it needs."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from compiler.report import inspection
from compiler.result import log_path
from compiler.summary import summary, unfused_complaint
from runtime.cli.terminal import printable
from runtime.io.files import refuse_overwrite, replacing, require_writable
from runtime.io.folders import OPTIMIZED, model_file, model_stem
from runtime.io.sizes import parse_size


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def _output_path(source: Path, given: Path | None, default_name: str) -> Path:
    """Checked before the work starts."""
    output = given or source.parent
    if output.is_dir():
        output /= default_name
    refuse_overwrite([output], [source])
    if source.is_file():
        require_writable(output)
    return output


def optimize(args: Namespace) -> int:
    from compiler import pipeline

    source = model_file(args.model, optimized=False)
    output = _output_path(source, args.output, f"{source.name.removesuffix('.onnx')}{OPTIMIZED}")
    result = pipeline.optimize(
        source,
        skip=[part for part in args.skip.split(",") if part.strip()],
        assume_unpadded=args.assume_unpadded,
        routes=dict(args.route),
        roles=dict(args.role),
        max_batch=args.max_batch,
        max_context=args.max_context,
        progress=True,
    )
    result.save(output)
    _show([*summary(result.model, result.log), f"wrote {output} and {log_path(output).name}"])
    if args.require_fused and (complaint := unfused_complaint(result.model, result.log)):
        print(f"--require-fused: {complaint}", file=sys.stderr)
        return 1
    return 0


def quantize(args: Namespace) -> int:
    from compiler.quantization import pipeline
    from compiler.quantization.summary import summary as decisions

    source = model_file(args.model, takes_original=True)
    output = _output_path(source, args.output, f"{model_stem(source)}.{args.weights}.onnx")
    refuse_overwrite([output], [Path(args.calibration)])
    result = pipeline.quantize(
        source,
        weights=args.weights,
        block=args.block,
        calibration=args.calibration,
        backend=args.backend,
        progress=True,
    )
    result.save(output)
    _show([*decisions(result.log), f"wrote {output} and {log_path(output).name}"])
    return 0


def inspect(args: Namespace) -> int:
    found = inspection(model_file(args.model))
    if args.html:
        from compiler.page import render

        refuse_overwrite([args.html], found.files)
        with replacing(args.html) as (scratch,):
            scratch.write_text(render(found), encoding="utf-8", errors="backslashreplace")
    if args.json:
        print(json.dumps(found.as_json(missed_only=args.missed), indent=2))
    else:
        _show(found.lines(missed_only=args.missed))
        if args.html:
            _show([f"wrote {args.html}"])
    return 0


def verify(args: Namespace) -> int:
    from compiler.verify import compare

    original = model_file(args.original, optimized=False)
    optimized = model_file(args.optimized)
    outcome = compare(original, optimized, backend=args.backend, inputs=args.inputs, tolerance=args.rtol)
    _show(outcome.lines())
    return 0 if outcome.passed else 1


def estimate(args: Namespace) -> int:
    from compiler.estimate import estimate

    budget = None if args.budget is None else parse_size(args.budget)
    found = estimate(
        args.model,
        backend=args.backend,
        device=args.device,
        batch=args.batch,
        context=args.context,
        budget=budget,
        routes=dict(args.route),
        cache_tokens=args.cache_tokens,
        requests=args.requests,
    )
    if args.json:
        print(json.dumps(found.as_json(), indent=2))
    else:
        _show(found.lines())
    if budget and not found.fits:
        verdict = "it does not fit" if found.fits is False else "whether it fits is not known"
        print(f"--budget: {verdict}", file=sys.stderr)
        return 1
    return 0
