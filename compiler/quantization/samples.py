"""The token sequences that a model is calibrated on, and those that it is then measured on."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from compiler.quantization.progress import Progress
from runtime.errors import FeedError
from runtime.generation.generator import Generator
from runtime.generation.text import Text
from runtime.graph.interface import SEQUENCE, Interface
from runtime.io.folders import companion
from runtime.io.text_files import decoded

_LENGTH = 256  # of a sequence, at most
_SAMPLED = 36  # sequences
_SAMPLED_LENGTH = 160
_PASSAGES = 54
_PASSAGE_CHARACTERS = 1200
_MIN_PASSAGES = 9
_MIN_CHARACTERS = 200
_HELD_OUT = 9  # one sequence in so many
_COMMON_TOKENS = 8000  # vocabularies list the frequent ones first
_CHAT_EVERY = 4
_OWN_TEXT = "text that the model sampled"


class Samples(NamedTuple):
    for_calibration: list[list[int]]
    held_out: list[list[int]]
    origin: str

    @classmethod
    def split(cls, sequences: list[list[int]], origin: str) -> Samples:
        kept = [each for number, each in enumerate(sequences, 1) if number % _HELD_OUT]
        return cls(kept, sequences[_HELD_OUT - 1 :: _HELD_OUT], origin)


def read_text(file: Path, model: Path | None) -> Samples:
    if not file.is_file() and not file.is_fifo():
        raise FeedError(f"the calibration file {file} does not exist; name a text file, or none")
    if model is None:
        raise FeedError("calibrating on a text needs the model's tokenizer, so pass the model's path")
    contents = decoded(file.read_bytes(), file).strip()
    if len(contents) < _MIN_CHARACTERS:
        raise FeedError(
            f"the calibration file {file} has {len(contents)} characters; give it {_MIN_CHARACTERS} or more"
        )
    return Samples.split(_passages(contents, Text(model)), file.name)


def _passages(contents: str, text: Text) -> list[list[int]]:
    """From all over the text. None overlaps another."""
    count = min(max(len(contents) // _PASSAGE_CHARACTERS, _MIN_PASSAGES), _PASSAGES)
    stride = len(contents) // count
    starts = range(0, count * stride, stride)
    passages = (contents[start : start + min(stride, _PASSAGE_CHARACTERS)] for start in starts)
    sequences = [tokens for passage in passages if (tokens := text.encode(passage, chat=False))]
    if len(sequences) < _MIN_PASSAGES:
        raise FeedError("the calibration text gives too few tokens; give it more")
    return sequences


def all_samples(
    given: Samples | None, model: ir.Model, interface: Interface, path: Path | None, backend: str, progress: Progress
) -> Samples:
    """Text that the model writes is added to what is given, which may be short or narrow.

    A model that cannot write, and is given nothing, gets Python's manual or else random tokens.
    """
    if given is not None:
        _refuse_unknown_tokens([*given.for_calibration, *given.held_out], interface)
    text = Text(path) if path and companion(path, "tokenizer.json").is_file() else None
    random = np.random.default_rng(0)
    vocabulary = interface.vocabulary or 1
    if interface.state and interface.logits and _tokens_per_call(interface) in (SEQUENCE, 1):
        firsts = random.integers(0, min(vocabulary, _COMMON_TOKENS), _SAMPLED).tolist()
        prompts = [_prompt(first, text, as_chat=number % _CHAT_EVERY == 0) for number, first in enumerate(firsts)]
        own = _continued(model, interface, prompts, backend, progress)
        if given is None:
            return Samples.split(own, _OWN_TEXT)
        return Samples([*given.for_calibration, *own], given.held_out, f"{given.origin}, and {_OWN_TEXT}")
    if given is not None:
        return given
    if text is None:
        return Samples.split(random.integers(0, vocabulary, (_SAMPLED, _SAMPLED_LENGTH)).tolist(), "random tokens")
    passages = _passages("\n\n".join(topics.values()), text)
    _refuse_unknown_tokens(passages, interface)
    return Samples.split(passages, "passages of Python's manual")


def _prompt(first: int, text: Text | None, *, as_chat: bool) -> list[int]:
    if text is None:
        return [first]
    word = text.tokenizer.decode([first]).strip()
    if as_chat and text.has_template:
        return text.encode(f"Write something about: {word}", chat=True)
    return text.encode(word, chat=False) or [first]


def _continued(
    model: ir.Model, interface: Interface, prompts: list[list[int]], backend: str, progress: Progress
) -> list[list[int]]:
    """Short prompts first catch up with the longer ones, because on the CPU only equal lengths share a pass."""
    length = min(_SAMPLED_LENGTH, interface.max_context or _SAMPLED_LENGTH)
    sequences = [prompt[-(length // 2) :] for prompt in prompts]
    _refuse_unknown_tokens(sequences, interface)
    generator = Generator(model, backend, length)
    for goal in progress(sorted({*map(len, sequences), length})[1:], "sampling", "round"):
        short = [sequence for sequence in sequences if len(sequence) < goal]
        replies = generator.generate_batch(short, goal - len(short[0]), 1.0, seed=goal, end_tokens=())
        for sequence, reply in zip(short, replies, strict=True):
            sequence += reply
    return sequences


def _tokens_per_call(interface: Interface) -> int | str | None:
    return interface.inputs[interface.named("tokens")[0]].shape[-1]


def _refuse_unknown_tokens(sequences: list[list[int]], interface: Interface) -> None:
    greatest = max(map(max, sequences))
    if interface.vocabulary is not None and greatest >= interface.vocabulary:
        raise FeedError(
            f"the tokenizer gives token {greatest}, and the model knows {interface.vocabulary}; is it this model's?"
        )


def cut_to_fit(sequence: list[int], interface: Interface) -> np.ndarray:
    """A model that takes a fixed number of tokens gets a short sequence repeated."""
    fixed = _tokens_per_call(interface)
    if isinstance(fixed, int) and (fixed > 1 or not interface.state):
        return np.resize(sequence, fixed)
    return np.array(sequence[: min(_LENGTH, interface.max_context or _LENGTH)])
