"""What `python -m runtime` does."""

from __future__ import annotations

import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from runtime.backends.devices import open_device
from runtime.cli.terminal import host_lines, printable
from runtime.errors import BackendError, FeedError
from runtime.execution.profiling import Profile
from runtime.generation import inspection
from runtime.generation.generator import DEFAULT_NEW_TOKENS, Generator
from runtime.generation.text import Text
from runtime.graph.loading import load
from runtime.graph.weight_data import weight_files
from runtime.io.array_files import write_npz
from runtime.io.files import refuse_overwrite
from runtime.io.folders import companion, model_file
from runtime.io.text_files import decoded
from runtime.session.file_feeds import read_feeds
from runtime.session.inference_session import InferenceSession
from runtime.session.sample_feeds import sample_feeds
from runtime.tuning import matmul_routes

_SHOWN_OUTPUTS = 6
_COMPANIONS = ("config.json", "tokenizer.json", "map.json", "template.json", ".jinja")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how Python holds a byte of an argument that is not UTF-8


def _where(report: dict[str, Any]) -> str:
    lines = [f"backend {report['backend']} ({report['device']})"]
    lines += host_lines(report)
    lines += [f"state passes through the host: {report['fallback']}"] if report.get("fallback") else []
    return "\n".join(map(printable, lines))


def _options(args: Namespace) -> dict[str, Any]:
    return {"strict": args.strict, "routes": dict(args.route), "memory_budget": args.budget}


def _show(profile: Profile, trace: Path | None, file: TextIO) -> None:
    print(*profile.lines(), sep="\n", file=file)
    if trace:
        profile.write_trace(trace)
        print(f"wrote {trace}", file=file)


def run(args: Namespace) -> int:
    model = load(path := model_file(args.model))
    inputs = [path, *weight_files(model), *filter(None, [args.inputs])]
    refuse_overwrite(list(filter(None, [args.outputs])), inputs)
    refuse_overwrite(list(filter(None, [args.trace])), [*inputs, *filter(None, [args.outputs])])
    feeds = read_feeds(args.inputs, model) if args.inputs else sample_feeds(model)
    session = InferenceSession(model, args.backend, **_options(args))
    results = dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))
    report = session.report()
    print(_where(report))
    if not args.inputs:
        print("no --inputs given: using seeded sample inputs")
    for name, array in list(results.items())[:_SHOWN_OUTPUTS]:
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
    if len(results) > _SHOWN_OUTPUTS:
        print(f"and {len(results) - _SHOWN_OUTPUTS} more outputs")
    if args.profile or args.trace:
        started = time.perf_counter()
        session.run(None, feeds)
        print(f"a second run took {1e3 * (time.perf_counter() - started):.2f} ms with its copies")
        if report["backend"] != "cpu" or args.trace:
            _show(session.executor.profile(feeds), args.trace, sys.stdout)
    if args.outputs:
        write_npz(args.outputs, results)
        print(f"wrote {args.outputs}")
    return 0


def _prompt(args: Namespace) -> str:
    """That of a file or of standard input comes without the end of its last line."""
    if args.prompt not in (None, "-"):
        text = decoded(os.fsencode(args.prompt), "the prompt") if _STRAY_BYTE.search(args.prompt) else args.prompt
    elif args.prompt_file not in (None, Path("-")):
        text = decoded(args.prompt_file.read_bytes(), args.prompt_file).removesuffix("\n")
    elif sys.stdin is None or (sys.stdin.isatty() and not (args.prompt or args.prompt_file)):
        text = ""
    else:
        text = decoded(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not text:
        raise FeedError("the prompt is empty; give it with --prompt, with --prompt-file or on standard input")
    return text


def generate(args: Namespace) -> int:
    if not (path := model_file(args.model)).is_file():
        load(path)  # which says what is wrong with the path
    if args.trace:
        beside = [companion(path, args.trace.name)] * args.trace.name.endswith(_COMPANIONS)
        refuse_overwrite([args.trace], [path, *weight_files(load(path)), *beside, *filter(None, [args.prompt_file])])
    text = Text(path)
    prompt = text.encode(_prompt(args), chat=not args.raw)
    wanted = DEFAULT_NEW_TOKENS if args.max_new_tokens is None else max(args.max_new_tokens, 1)
    generator = Generator(path, args.backend, args.max_context or len(prompt) + wanted, **_options(args))
    tokens = generator.generate(
        prompt, args.max_new_tokens, args.temperature, top_k=args.top_k, top_p=args.top_p, seed=args.seed
    )
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    for piece in text.stream(prompt, timed()):
        print(printable(piece, keep="\n\t\u00a0\u200d"), end="", flush=True)
    print()
    print(_where(generator.report()), file=sys.stderr)
    summary = f"{len(prompt)} prompt tokens, {len(times) - 1} new"
    if len(times) > 1:
        summary += f"; the first after {times[1] - times[0]:.2f} s with start-up"
    if len(times) > 2:
        summary += f", then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens per second"
    print(summary, file=sys.stderr)
    if (args.profile or args.trace) and len(times) > 1:
        _show(
            inspection.profile(generator, prompt_length=len(prompt), total_length=len(prompt) + len(times) - 2),
            args.trace,
            sys.stderr,
        )
    return 0


def tune(args: Namespace) -> int:
    for line in matmul_routes.tune(load(args.model), args.backend, args.max_rows):
        print(line, flush=True)
    return 0


def devices(_args: Namespace) -> int:
    from runtime.backends.webgpu_adapters import adapters

    for backend in ("cuda", "webgpu"):
        try:
            device = open_device(backend)
            print(f"{backend:8}{device and device.name}")
        except BackendError as error:
            print(f"{backend:8}absent: {error}")
    for place, adapter in list(enumerate(adapters()))[1:]:
        print(f"webgpu:{place} {adapter.info['device']}")
    chosen = open_device("auto")
    print(f"{'cpu':8}onnxruntime\nauto chooses {chosen.target.backend if chosen else 'cpu'}")
    return 0
