"""Writing files whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from runtime.errors import FeedError


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield a scratch path beside each of `paths`. Once all are written, they take their places together."""
    for path in paths:
        require_writable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
    scratch = [path.with_name(f".{uuid.uuid4().hex}.partial") for path in paths]
    try:
        yield scratch
        _exchange(scratch, paths)
    finally:
        for partial in scratch:
            partial.unlink(missing_ok=True)


def _exchange(scratch: Sequence[Path], paths: Sequence[Path]) -> None:
    """Move all into place or none. The last move decides; until then the files that the others replace are kept."""
    kept = [
        (partial, partial.with_suffix(".earlier"), path) for partial, path in zip(scratch[:-1], paths, strict=False)
    ]
    try:
        for partial, earlier, path in kept:
            if os.path.lexists(path):
                os.replace(path, earlier)
            os.replace(partial, path)
        os.replace(scratch[-1], paths[-1])
    finally:
        undo = scratch[-1].exists()
        for partial, earlier, path in kept:
            if not undo:
                earlier.unlink(missing_ok=True)
            elif os.path.lexists(earlier):
                os.replace(earlier, path)
            elif not partial.exists():
                path.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    if path.is_dir():
        raise FeedError(f"{path} is a folder; name a file")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"the folder {folder} is read-only, so {path.name} cannot go there; name another output")


def refuse_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    sources = [source for source in inputs if source.exists()]
    for output in outputs:
        if output.exists() and any(output.samefile(source) for source in sources):
            raise FeedError(f"{output} is an input and would be overwritten; choose another output path")
