"""Write a model folder whole or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from models.errors import ExportError
from runtime.io.scratch import clear_leftovers, exclusive, scratch_folder

MODEL_FILE = "model.onnx"
_EMBEDDED_BYTES = 16 << 20


@contextmanager
def staged(folder: Path, model_file: str = MODEL_FILE) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` on success. Existing files are never replaced."""
    clear_leftovers(folder)
    _refuse_existing(folder, [model_file])
    with _created(folder), scratch_folder(folder) as scratch:
        yield scratch.new
        # The model goes last: once it is there, so is everything that it needs.
        files = sorted(scratch.new.iterdir(), key=lambda file: file.name == model_file)
        with exclusive(folder / model_file):
            _refuse_existing(folder, [file.name for file in files])
            scratch.add_together(files)


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents, and on failure remove those that were made."""
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file; name a folder with -o")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in new:
                path.rmdir()
        raise


def _refuse_existing(folder: Path, names: list[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise ExportError(f"{folder / name} already exists; remove it or choose another folder with -o")


def save_model(model: ir.Model, folder: Path, name: str = MODEL_FILE) -> None:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    ir.save(model, folder / name, external_data=f"{name}.data" if size > _EMBEDDED_BYTES else None)
