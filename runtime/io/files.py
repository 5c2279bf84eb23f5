"""Writing files whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import FeedError


@dataclass(frozen=True)
class _Move:
    partial: Path  # the new file
    path: Path  # where it goes

    @property
    def backup(self) -> Path:
        """Where the file that it replaces is kept meanwhile."""
        return self.partial.with_suffix(".earlier")


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield a scratch path beside each of `paths`. Once all are written, they take their places together."""
    for path in paths:
        require_writable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
    scratch = [path.with_name(f".{uuid.uuid4().hex}.partial") for path in paths]
    try:
        yield scratch
        _move_all([_Move(partial, path) for partial, path in zip(scratch, paths, strict=True)])
    finally:
        for partial in scratch:
            partial.unlink(missing_ok=True)


def _move_all(moves: Sequence[_Move]) -> None:
    """Move all into place or none. The last move decides; until then the files that the others replace are kept."""
    *others, last = moves
    try:
        for move in others:
            if os.path.lexists(move.path):
                os.replace(move.path, move.backup)
            os.replace(move.partial, move.path)
        os.replace(last.partial, last.path)
    finally:
        succeeded = not last.partial.exists()
        for move in others:
            if succeeded:
                move.backup.unlink(missing_ok=True)
            else:
                _undo(move)


def _undo(move: _Move) -> None:
    if os.path.lexists(move.backup):
        os.replace(move.backup, move.path)
    elif not move.partial.exists():  # it was moved to where no file had been
        move.path.unlink(missing_ok=True)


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
