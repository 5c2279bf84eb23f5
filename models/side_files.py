"""Copy the files that say how a model's inputs are prepared, and how its embeddings are pooled."""

from __future__ import annotations

import shutil
from pathlib import Path

from transformers.utils import cached_file

from runtime.io.module_list import ENCODER_CONFIG, MODULE_LIST, read_modules


def copy_pooling_files(source: str, folder: Path) -> None:
    """From a hub name or a local folder, as far as it has them."""
    if _copy(source, MODULE_LIST, folder):
        _copy(source, ENCODER_CONFIG, folder)
        if pooling := read_modules(folder / MODULE_LIST).get("Pooling"):
            _copy(source, f"{pooling}/config.json", folder)


def copy_preprocessor_files(source: str, folder: Path) -> None:
    for name in ("preprocessor_config.json", "processor_config.json"):
        _copy(source, name, folder)


def _copy(source: str, name: str, folder: Path) -> bool:
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    if found:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(found, folder / name)
    return bool(found)
