"""Files that save work between processes: compiled kernels, and measured routes. Losing them only costs time."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from runtime.io.files import replacing

VARIABLE = "FUSEWRIGHT_CACHE"
_DIGEST_BYTES = 32


def _folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen)
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(home, "fusewright")


def path_of(kind: str, key: str) -> Path:
    return _folder() / kind / hashlib.sha256(key.encode()).hexdigest()


def recall(kind: str, key: str) -> bytes | None:
    """A file starts with the digest of the rest, so one that is damaged counts as absent."""
    with suppress(OSError):
        stored = path_of(kind, key).read_bytes()
        digest = stored[:_DIGEST_BYTES]
        contents = stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(contents).digest():
            return contents
    return None


def remember(kind: str, key: str, contents: bytes) -> None:
    """The file appears whole, so processes may race. Raises `OSError` if the folder cannot be written."""
    path = path_of(kind, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as (scratch,):
        scratch.write_bytes(hashlib.sha256(contents).digest() + contents)
