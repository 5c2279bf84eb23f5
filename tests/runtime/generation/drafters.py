"""Drafters that know what the model will say, and a way to make the engine use all of their drafts."""

import numpy as np
import pytest

from runtime.generation.engine import speculation
from runtime.generation.engine.governor import FullWidth

KINDS = ("right", "wrong", "random", "partly right")


@pytest.fixture
def full_width(monkeypatch):
    monkeypatch.setattr(speculation, "Governor", FullWidth)


class Oracle:
    """`texts` are prompts with their replies. Its `kind` may be changed between requests."""

    def __init__(self, vocabulary, texts=(), kind="partly right"):
        self.vocabulary = vocabulary
        self.texts = list(texts)
        self.kind = kind
        self.random = np.random.default_rng(0)

    def __call__(self, tokens, count):
        tokens = list(tokens)
        truth = next((text[len(tokens) :][:count] for text in self.texts if text[: len(tokens)] == tokens), [])
        if self.kind == "random":
            return self.random.integers(0, self.vocabulary, self.random.integers(0, count + 1))
        right = {"right": count, "wrong": 0, "partly right": self.random.integers(0, count + 1)}[self.kind]
        return truth[:right] + [(token + 1) % self.vocabulary for token in truth[right:]]
