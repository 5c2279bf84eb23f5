"""What the user says of a server, and the limits that hold for every one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

MAX_BODY_BYTES = 8 << 20
MAX_SCHEMA_BYTES = 128 << 10  # of `response_format`, and of all `tools` together
MAX_CHARACTERS_PER_TOKEN = 32  # of the context. A longer text is refused without the work of tokenizing it
MAX_CHOICES = 128  # of one request: `n` for each prompt
MAX_STOP_STRINGS = 4
MAX_EMBEDDING_INPUTS = 2048
PATIENCE_SECONDS = 30  # with a client that neither sends the rest of its request nor takes its reply


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that it takes to open a model, in this process or on a replica."""

    model: Path  # the optimized file
    name: str  # as clients see it
    backend: str
    max_context: int
    memory_budget: str | None
    max_waiting: int
    draft: str | None = None  # "ngram", or an optimized model's file
