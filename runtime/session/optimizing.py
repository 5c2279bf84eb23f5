"""Optimizing a model on its first use. This is the one place where the runtime calls the compiler."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.interface import Interface
from runtime.graph.loading import ModelSource, load, model_path
from runtime.graph.weight_data import weight_files
from runtime.io import cache_folder
from runtime.io.folders import OPTIMIZED

_INSTALL_FOLDER = Path(__file__).parents[2]
_PACKAGES = ("compiler", "passes", "runtime")


def optimize_into(source: ModelSource, output: Path, *, progress: bool) -> None:
    from compiler.pipeline import optimize

    optimize(source, progress=progress).save(output)


def load_optimized(path: Path) -> ir.Model | None:
    """None if the file is absent or damaged."""
    try:
        model = load(path)
        Interface.read(model)
    except ModelError:
        return None
    return model


def optimized_copy(source: ModelSource, loaded: ir.Model) -> ir.Model:
    """The model from the cache folder, where it is put first if need be. Raises `OSError` if that fails."""
    output = cache_folder.path_of("models", _identity(source, loaded)) / f"model{OPTIMIZED}"
    model = load_optimized(output)
    if model is None:
        output.parent.mkdir(parents=True, exist_ok=True)
        optimize_into(source, output, progress=False)
        model = load(output)
    return model


def _identity(source: ModelSource, loaded: ir.Model) -> str:
    """Text that changes whenever the model or this package does."""
    path = model_path(source)
    files = sorted(weight_files(loaded))
    parts = [_source_digest(_INSTALL_FOLDER)]
    if path is not None:
        files.append(path)
    elif isinstance(source, bytes):
        parts.append(hashlib.sha256(source).hexdigest())
    else:
        parts.append(hashlib.sha256(ir.to_proto(loaded).SerializeToString()).hexdigest())
    for file in files:
        status = file.stat()
        parts.append(f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return "\n".join(parts)


@cache
def _source_digest(folder: Path) -> str:
    """Of the code that fuses. A version number would not do: it stays the same while a checkout changes."""
    digest = hashlib.sha256()
    for file in sorted(file for package in _PACKAGES for file in (folder / package).rglob("[!.]*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
