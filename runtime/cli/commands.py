"""What `python -m runtime` does: a function for each subcommand, which returns the exit status."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from runtime.cli.optimizing import draft_argument, optimized_path
from runtime.cli.prompt import from_argument, read_prompt
from runtime.cli.reply_output import ReplyOutput
from runtime.cli.sampling_flags import NEUTRAL, sampling_arguments, spelled
from runtime.cli.terminal import print_placement, printable, say
from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.profiling import Profile
from runtime.generation import arguments, settings
from runtime.generation.engine.driver import NOT_PROFILED
from runtime.generation.generator import Generator
from runtime.generation.sampling import Sampling
from runtime.generation.text import Text
from runtime.generation.text.reader import checked_stops
from runtime.graph.loading import load
from runtime.graph.weight_data import weight_files
from runtime.io.array_files import write_npz
from runtime.io.files import refuse_overwrite
from runtime.io.folders import companion, model_file
from runtime.session.file_feeds import read_feeds
from runtime.session.inference_session import InferenceSession
from runtime.session.sample_feeds import sample_feeds
from runtime.tuning import matmul_routes

_MAX_SHOWN_OUTPUTS = 6
_COMPANION_SUFFIXES = ("config.json", "tokenizer.json", "map.json", "template.json", ".jinja")  # that `generate` reads


def run(args: Namespace) -> int:
    path = model_file(args.model)
    model = load(path)
    read_files = [path, *weight_files(model), *_given(args.inputs)]
    refuse_overwrite(_given(args.outputs), read_files)
    refuse_overwrite(_given(args.trace), read_files + _given(args.outputs))
    feeds = read_feeds(args.inputs, model) if args.inputs else sample_feeds(model)
    session = InferenceSession(
        model, args.backend, strict=args.strict, routes=dict(args.route), memory_budget=args.budget
    )
    names = [output.name for output in session.get_outputs()]
    results = dict(zip(names, session.run(None, feeds), strict=True))
    report = session.report()
    print_placement(report, sys.stdout)
    if not args.inputs:
        print("no --inputs given: using seeded sample inputs")
    _print_outputs(results)
    if args.profile or args.trace:
        started = time.perf_counter()
        session.run(None, feeds)
        print(f"a second run took {1e3 * (time.perf_counter() - started):.2f} ms with its copies")
        if report["backend"] != "cpu" or args.trace:
            _print_profile(session.executor.profile(feeds), args.trace, sys.stdout)
    if args.outputs:
        write_npz(args.outputs, results)
        print(f"wrote {args.outputs}")
    return 0


def generate(args: Namespace) -> int:
    path = _existing_model(args.model)
    if args.trace:
        read_files = [path, *weight_files(load(path)), *_given(args.prompt_file)]
        if args.trace.name.endswith(_COMPANION_SUFFIXES):
            read_files.append(companion(path, args.trace.name))
        refuse_overwrite([args.trace], read_files)
    text = Text(path)
    stops = checked_stops(args.stop)
    prompt = _encode_prompt(text, args)
    max_new_tokens = arguments.DEFAULT_NEW_TOKENS if args.max_new_tokens is None else max(args.max_new_tokens, 1)
    generator = Generator(
        path,
        args.backend,
        max_context=args.max_context or len(prompt) + max_new_tokens,
        strict=args.strict,
        routes=dict(args.route),
        memory_budget=args.budget,
        draft=draft_argument(args.draft),
    )
    is_profiled = args.profile or args.trace
    if is_profiled and generator.driver.device is None:
        raise BackendError(NOT_PROFILED)
    end_tokens = settings.end_tokens(path) | text.end_tokens
    tokens = generator.generate(
        prompt, args.max_new_tokens, seed=args.seed, end_tokens=end_tokens, **sampling_arguments(args)
    )
    _mention_unused_settings(path, args)
    clock = _TokenClock()
    output = ReplyOutput()
    for piece in text.stream(prompt, clock.watch(tokens), stops=stops, on_reasoning=output.reasoning):
        output.answer(piece)
    output.close()
    report = generator.report()
    print_placement(report, sys.stderr)
    print(f"{len(prompt)} prompt tokens, {clock.summary()}", file=sys.stderr)
    if args.draft and not report["not_drafted"]:
        print(f"{report['accepted']} of {report['drafted']} drafted tokens were accepted", file=sys.stderr)
    if is_profiled and clock.num_tokens:
        total_length = len(prompt) + clock.num_tokens - 1  # the last token is never fed
        profile = generator.driver.profile(prompt_length=len(prompt), total_length=total_length)
        _print_profile(profile, args.trace, sys.stderr)
    return 0


def chat(args: Namespace) -> int:
    from runtime.cli.conversation import Conversation
    from runtime.generation.engine.engine import Engine

    _check_chat(args)
    draft = draft_argument(args.draft)
    with Engine(
        optimized_path(args.model),
        args.backend,
        args.max_context,
        memory_budget=args.budget,
        draft=draft,
        max_requests=1,
        strict=args.strict,
        routes=dict(args.route),
    ) as engine:
        print_placement(engine.report(), sys.stderr)
        Conversation(engine, args).hold()
    return 0


def serve(args: Namespace) -> int:
    try:
        from runtime.cli.serve import run

        return run(args)
    except ModuleNotFoundError as error:
        extra = "ray" if args.replicas else "serve"
        raise BackendError(f"serving needs {error.name}; install the extra: pip install '.[{extra}]'") from error


def tune(args: Namespace) -> int:
    for line in matmul_routes.tune(load(args.model), args.backend, args.max_rows):
        print(line, flush=True)
    return 0


def devices(args: Namespace) -> int:
    from runtime.cli.devices import check_device, list_devices

    return check_device(args) if args.check else list_devices()


class _TokenClock:
    """Notes when each token arrives, from the moment that it is made."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._arrivals: list[float] = []

    @property
    def num_tokens(self) -> int:
        return len(self._arrivals)

    def watch(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            self._arrivals.append(time.perf_counter())
            yield token

    def summary(self) -> str:
        summary = f"{self.num_tokens} new"
        if self.num_tokens > 0:
            summary += f"; the first after {self._arrivals[0] - self._started:.2f} s with start-up"
        if self.num_tokens > 1:
            decode_seconds = self._arrivals[-1] - self._arrivals[0]
            summary += f", then {(self.num_tokens - 1) / decode_seconds:.1f} tokens per second"
        return summary


def _existing_model(model: Path) -> Path:
    path = model_file(model)
    if not path.is_file():
        load(path)  # which says what is wrong with the path
    return path


def _encode_prompt(text: Text, args: Namespace) -> list[int]:
    if args.system is not None and (args.raw or not text.has_template):
        reason = "--raw leaves that out" if args.raw else "the model has none"
        raise FeedError(f"--system needs the chat template, and {reason}")
    prompt = read_prompt(args.prompt, args.prompt_file)
    if args.system is None:
        return text.encode(prompt, chat=not args.raw)
    system = from_argument(args.system)
    return text.encode_messages([{"role": "system", "content": system}, {"role": "user", "content": prompt}])


def _mention_unused_settings(model: Path, args: Namespace) -> None:
    """Name the flags that would make `generate` sample as the model's files ask."""
    try:
        asked = settings.sampling(model)
    except ModelError as error:
        say(f"generate does not use the model's sampling settings; {error}")
        return
    names = [name for name in NEUTRAL if asked.temperature or name.endswith("_penalty")]
    unused = [name for name in names if getattr(args, name) == NEUTRAL[name] != getattr(asked, name)]
    if unused:
        flags = " ".join(f"{spelled(name)} {getattr(asked, name):g}" for name in unused)
        say(f"generate does not use the sampling settings of {settings.sampling_file(model).name}; they are {flags}")


def _check_chat(args: Namespace) -> None:
    """Refuse what is wrong before the model is optimized and loaded, which may take minutes."""
    Sampling(**sampling_arguments(args))
    checked_stops(args.stop)
    arguments.seed(args.seed)
    arguments.whole("--max-context", args.max_context, 1)
    if args.max_new_tokens is not None:
        arguments.whole("--max-new-tokens", args.max_new_tokens, 1)
    if not Text(_existing_model(args.model)).has_template:
        raise ModelError(f"{args.model} has no chat template, so it cannot chat; use `generate`")


def _given(path: Path | None) -> list[Path]:
    """The path of an optional flag, as a list."""
    return [] if path is None else [path]


def _print_outputs(results: Mapping[str, Any]) -> None:
    for name, array in list(results.items())[:_MAX_SHOWN_OUTPUTS]:
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
    if len(results) > _MAX_SHOWN_OUTPUTS:
        print(f"and {len(results) - _MAX_SHOWN_OUTPUTS} more outputs")


def _print_profile(profile: Profile, trace: Path | None, file: TextIO) -> None:
    for line in profile.lines():
        print(line, file=file)
    if trace:
        profile.write_trace(trace)
        print(f"wrote {trace}", file=file)
