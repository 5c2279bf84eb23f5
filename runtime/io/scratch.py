"""Scratch folders beside the files that are being written, and clearing those that a killed process left.

A process holds a lock on `.fusewright-ID.lock` for as long as it uses `.fusewright-ID.partial`. The system drops the
lock however the process ends, so a folder whose lock is free is a leftover.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_LOCK_NAME = re.compile(r"\.fusewright-[0-9a-f]{32}\.lock")
_FIRST_RELEASE_NAME = re.compile(r"\.[0-9a-f]{32}\.(partial|earlier)")  # its scratch files, which had no lock
_ABANDONED_SECONDS = 24 * 3600  # where there is no lock to ask


@dataclass(frozen=True)
class Scratch:
    root: Path

    @property
    def new(self) -> Path:
        """The folder for the files that are being written."""
        return self.root / "new"

    @property
    def earlier(self) -> Path:
        """The folder for the files that they replace, until all are in place."""
        return self.root / "earlier"

    @property
    def _journal(self) -> Path:
        return self.root / "journal"

    def add_together(self, files: list[Path]) -> None:
        """Move all the files of `new`, in this order, to names that are free in the folder beside it.

        If that is cut short, the files that were moved are deleted with the scratch folder.
        """
        self._journal.write_text("\n".join(map(_identity, files)))
        for file in files:
            os.replace(file, self.root.parent / file.name)

    def remove(self) -> None:
        if self._journal.exists() and self.new.exists() and any(self.new.iterdir()):
            identities = self._journal.read_text(errors="replace").splitlines()
            for path in self.root.parent.iterdir():
                with suppress(FileNotFoundError):
                    if _identity(path) in identities:
                        _delete(path)
        if self.root.exists():
            shutil.rmtree(self.root)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Scratch]:
    """Clear the leftovers in `folder`, and make a scratch folder there that no other process will clear."""
    clear_leftovers(folder)
    lock = folder / f".fusewright-{uuid.uuid4().hex}.lock"
    scratch = Scratch(lock.with_suffix(".partial"))
    with _holding(lock):
        try:
            scratch.new.mkdir(parents=True)
            scratch.earlier.mkdir()
            yield scratch
        finally:
            scratch.remove()


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait until no other process or thread is moving files into place for `path`."""
    digest = hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()
    with _holding(path.with_name(f".fusewright-{digest[:32]}.lock")):
        yield


def clear_leftovers(folder: Path) -> None:
    """What cannot be cleared, such as another user's files, is no obstacle to a save."""
    for path in list(folder.glob(".*")):
        with suppress(OSError):
            if _LOCK_NAME.fullmatch(path.name):
                _clear_if_free(path)
            elif _FIRST_RELEASE_NAME.fullmatch(path.name) and _is_old(path):
                path.unlink()


def _clear_if_free(lock: Path) -> None:
    with lock.open("r+b") as file:
        locked = _lock(file.fileno(), wait=False)
        if _is_at(file.fileno(), lock) and (locked or _is_old(lock)):
            Scratch(lock.with_suffix(".partial")).remove()
            if not locked:
                file.close()  # Windows does not delete an open file
            lock.unlink()


@contextmanager
def _holding(lock: Path) -> Iterator[None]:
    """Create the file `lock`, hold its lock, and delete it."""
    while True:
        with lock.open("ab") as file:
            locked = _lock(file.fileno(), wait=True)
            if not _is_at(file.fileno(), lock):  # another process deleted it before the lock was taken
                continue
            if not locked:
                file.close()
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def _lock(descriptor: int, *, wait: bool) -> bool:
    """False if the system or the file system has no locks. Without `wait`, `BlockingIOError` if the lock is held."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _is_old(path: Path) -> bool:
    return time.time() - path.lstat().st_ctime > _ABANDONED_SECONDS


def _identity(path: Path) -> str:
    """What a file keeps when it is moved, and loses when it is changed or replaced."""
    status = path.lstat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
