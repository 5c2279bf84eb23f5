"""A whole model through `serve`: many short requests, streamed over HTTP to clients in other processes."""

from __future__ import annotations

import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

import compiler
from benchmarks.decode import unfused_logits
from benchmarks.http_clients import count_words, stream_all
from benchmarks.row import Measurement
from models.shapes import SHAPES, build
from runtime.errors import BackendError
from runtime.ops.accuracy import relative_error

REQUESTS = 1024
CLIENTS = 256
PROMPT = 128
NEW_TOKENS = 128
CONTEXT = 2048  # more than a request needs, since it also bounds the prompt tokens that share a pass
CLIENT_PROCESSES = 4
RUNS = 3
PEER_TOKENS_PER_SECOND = 15_567  # that TensorRT-LLM 0.12 publishes for these lengths on an H100, without a server
_COMMAND = (sys.executable, "-m", "runtime")


def save_tokenizer(vocabulary: int, folder: Path) -> None:
    """A byte-level one, as Llama 3 has. Each token is a space and its id, so that a client can tell which it got."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġ{token}": token for token in range(vocabulary)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


@contextmanager
def _server(model: Path, backend: str) -> Iterator[str]:
    """The command that a user runs. Gives its URL."""
    flags = ["--backend", backend, "--port", "0", "--max-context", str(CONTEXT)]
    log = model.with_name("server.log")
    with log.open("w") as file:
        process = subprocess.Popen([*_COMMAND, "serve", model, *flags], stderr=file, cwd=Path(__file__).parents[1])
    try:
        while not (url := re.search(r"(http://\S+)/v1\s", log.read_text())):
            if process.poll() is not None:
                raise BackendError("the server has not started")
            time.sleep(0.1)
        yield url[1]
    finally:
        process.terminate()
        process.wait()
        print(log.read_text(), end="", file=sys.stderr)


def _bodies(random: np.random.Generator, vocabulary: int, count: int) -> list[dict[str, Any]]:
    prompts = random.integers(0, vocabulary, (count, PROMPT)).tolist()
    return [{"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True} for prompt in prompts]


def _seconds(pool: ProcessPoolExecutor, url: str, bodies: list[dict[str, Any]]) -> float:
    """From before the first connection until every client has counted its words."""
    shares = [bodies[first::CLIENT_PROCESSES] for first in range(CLIENT_PROCESSES)]
    start = time.perf_counter()
    counts = list(pool.map(partial(count_words, url, clients=CLIENTS // CLIENT_PROCESSES), shares))
    seconds = time.perf_counter() - start
    if {count for share in counts for count in share} != {NEW_TOKENS}:
        raise RuntimeError(f"not every reply has {NEW_TOKENS} tokens")
    print(f"{len(bodies)} requests in {seconds:.2f} s", file=sys.stderr, flush=True)
    return seconds


def _last_logprobs(url: str, bodies: list[dict[str, Any]]) -> tuple[list[int], dict[int, float]]:
    """Of a request among others: all its tokens but the last, and the likeliest that follow them."""
    checked = bodies[-1] | {"logprobs": 20}
    choices = stream_all(url, [*bodies[:-1], checked], len(bodies))[-1]
    tokens = [int(word) for word in "".join(choice["text"] for choice in choices).split()]
    top = [choice["logprobs"] for choice in choices if choice["logprobs"]][-1]["top_logprobs"][-1]
    return bodies[-1]["prompt"] + tokens[:-1], {int(word): logprob for word, logprob in top.items()}


def measure(work: str, folder: Path) -> Measurement:
    backend, shape_name = work.split()
    shape = SHAPES[shape_name]
    original = build(shape, folder)
    optimized = folder / "model.opt.onnx"
    compiler.optimize(original).save(optimized)
    save_tokenizer(shape.vocabulary, folder)
    bodies = partial(_bodies, np.random.default_rng(0), shape.vocabulary)
    fresh_processes = multiprocessing.get_context("spawn")
    with _server(optimized, backend) as url, ProcessPoolExecutor(CLIENT_PROCESSES, fresh_processes) as pool:
        _seconds(pool, url, bodies(CLIENTS))  # which starts the clients' processes
        seconds = float(np.median([_seconds(pool, url, bodies(REQUESTS)) for _ in range(RUNS)]))
        tokens, top = _last_logprobs(url, bodies(CLIENTS))
    logits = unfused_logits(original, optimized, tokens)[-1]
    error = relative_error(np.array([*top.values()]) + np.logaddexp.reduce(logits), logits[[*top]])
    return Measurement(1e6 * seconds, 1e6 * REQUESTS * NEW_TOKENS / PEER_TOKENS_PER_SECOND, error)
