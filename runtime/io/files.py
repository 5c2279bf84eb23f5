"""Writing files whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from runtime.errors import FeedError
from runtime.io.scratch import Scratch, exclusive, scratch_folder


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield a scratch path for each of `paths`, which share a folder. Once all are written, they take their places.

    The last path is the one that refers to the others. It is absent while they change, so even a process that is
    killed leaves it only beside the files that were written with it. An exception puts all the earlier files back.
    """
    for path in paths:
        require_writable(path)
    folder = paths[-1].parent
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as scratch:
        yield [scratch.new / path.name for path in paths]
        if len(paths) == 1:
            os.replace(scratch.new / paths[0].name, paths[0])
        else:
            with exclusive(paths[-1]):
                _swap(scratch, paths)


def _swap(scratch: Scratch, paths: Sequence[Path]) -> None:
    try:
        for path in reversed(paths):
            if os.path.lexists(path):
                os.replace(path, scratch.earlier / path.name)
        for path in paths:
            os.replace(scratch.new / path.name, path)
    finally:
        if (scratch.new / paths[-1].name).exists():
            _put_back(scratch, paths)


def _put_back(scratch: Scratch, paths: Sequence[Path]) -> None:
    for path in paths:
        if os.path.lexists(scratch.earlier / path.name):
            os.replace(scratch.earlier / path.name, path)
        elif not (scratch.new / path.name).exists():  # it was moved to where no file had been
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
