"""Command line: `python -m benchmarks.acceptance MODEL [--draft ngram|MODEL] [--backend B]`.

It tells how many tokens a pass gives on three kinds of request. That takes a chat model with real weights.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import runtime
from runtime.cli.terminal import add_backend_option, guarded

_PARAGRAPH = (
    "The lighthouse stood on a narrow ledge of granite, a mile from the nearest village. Every evening the keeper "
    "climbed one hundred and twelve steps, wound the clockwork that turned the lens, and wrote the weather in a green "
    "book. In winter the supply boat often stayed away for weeks, so he kept hens, dried his own fish and grew onions "
    "behind the boathouse. When the lamp was finally automated, he moved to the village and opened a small museum."
)
REQUESTS = {
    "repeat": f'Repeat this paragraph word for word, but change "green" to "red".\n\n{_PARAGRAPH}',
    "summary": f"{_PARAGRAPH}\n\nIn your own words, summarize that story in two sentences.",
    "chat": "What should I think about before I adopt a dog?",
}
_NEW_TOKENS = 128


def _reply(engine: runtime.Engine, request: str) -> tuple[list[int], int, float]:
    """The greedy tokens; and the passes and the seconds that those after the first took."""
    before = engine.report()["steps"]
    reply = engine.submit([{"role": "user", "content": request}], _NEW_TOKENS, 0.0)
    times = [time.perf_counter() for _ in reply]
    return reply.result().tokens, engine.report()["steps"] - before - 1, times[-1] - times[0]


def _run(model: Path, draft: str, backend: str) -> int:
    with runtime.Engine(model, backend, 512, max_requests=1) as engine:
        plain = {name: _reply(engine, request) for name, request in REQUESTS.items()}
    with runtime.Engine(model, backend, 512, draft=draft, max_requests=1) as engine:
        for name, request in REQUESTS.items():
            tokens, steps, seconds = _reply(engine, request)
            wanted, _, plain_seconds = plain[name]
            print(
                f"{name:8} {len(tokens):4} tokens  {(len(tokens) - 1) / max(steps, 1):.2f} a step  "
                f"{plain_seconds / seconds:.2f} times as fast  {'the same' if tokens == wanted else 'OTHER'} tokens"
            )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.acceptance", description="Count the tokens of a pass.")
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", default="ngram", metavar="ngram|MODEL")
    add_backend_option(parser)
    args = parser.parse_args()
    return guarded(lambda: _run(args.model, args.draft, args.backend))


if __name__ == "__main__":
    sys.exit(main())
