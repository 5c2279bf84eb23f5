"""Reading .npz, .npy and JSON files of feeds. A file is known by its contents, whatever its name."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import FeedError
from runtime.io.text_files import decoded

FORMAT_HINT = "write one array for each input with numpy.savez or as a JSON object, or a single one with numpy.save"
_ZIP_MAGIC = b"PK"


def read_feed_file(path: Path) -> Any:
    """A dict from names to arrays, or a single array. The arrays of a JSON file come as nested lists."""
    try:
        return _parse(path.read_bytes())
    except (ValueError, OSError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FeedError(f"cannot read feeds from {path}: {error}; {FORMAT_HINT}") from error


def _parse(raw: bytes) -> Any:
    if raw.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(raw))
    if raw.startswith(_ZIP_MAGIC):
        with np.load(io.BytesIO(raw)) as archive:
            return {name: archive[name] for name in archive.files}
    return json.loads(decoded(raw, "it"))
