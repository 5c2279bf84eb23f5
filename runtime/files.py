"""Writing files whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.errors import FeedError


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield a scratch path beside each of `paths`. They take their places, in order, once all are written."""
    for path in paths:
        if path.is_dir():
            raise FeedError(f"{path} is a folder; name a file")
        path.parent.mkdir(parents=True, exist_ok=True)
    scratch = [path.with_name(f".{uuid.uuid4().hex}.partial") for path in paths]
    try:
        yield scratch
        for partial, path in zip(scratch, paths, strict=True):
            os.replace(partial, path)
    finally:
        for partial in scratch:
            partial.unlink(missing_ok=True)


def refuse_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    sources = [source for source in inputs if source.exists()]
    for output in outputs:
        if output.exists() and any(output.samefile(source) for source in sources):
            raise FeedError(f"{output} is an input and would be overwritten; choose another output path")
