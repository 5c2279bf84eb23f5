"""Optimizing a model on its first use. This is the one place where the runtime calls the compiler."""

from __future__ import annotations

import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

from runtime.cli.terminal import printable
from runtime.errors import ModelError
from runtime.graph.interface import Interface
from runtime.graph.loading import load
from runtime.graph.weight_data import weight_files
from runtime.io import cache_folder
from runtime.io.folders import OPTIMIZED, model_file

_COMPANIONS = ("*.json", "*.jinja", "additional_chat_templates/*.jinja", "[0-9]_*/config.json")


def optimized_path(model: Path) -> Path:
    """The file of the model if that is optimized, or else of an optimized copy, which is made if need be.

    The copy lies beside the model or, if that folder cannot be written, in the cache folder.
    """
    named = model_file(model)
    source = model_file(model, optimized=False)
    if named not in (source, _beside(source)):
        return named
    if named != source and _is_newer(named, [source]):
        return named
    loaded = load(source)
    if Interface.read_if_stored(loaded) is not None:
        return source
    output = _beside(source)
    inputs = [source, *weight_files(loaded)]
    if not _is_newer(output, inputs) and not os.access(source.parent, os.W_OK):
        output = cache_folder.path_of("models", str(source.absolute())) / output.name
        _copy_companions(source.absolute().parent, output.parent)
    if _is_newer(output, inputs) and _opens(output):
        _say(f"{source} is not optimized; using {output}, which was made from it earlier")
    else:
        _say(f"{source} is not optimized; optimizing it into {output}, which is done once")
        import_module("compiler").optimize(source, progress=True).save(output)
    return output


def _beside(source: Path) -> Path:
    return source.with_name(source.name.removesuffix(".onnx") + OPTIMIZED)


def _is_newer(output: Path, inputs: list[Path]) -> bool:
    return output.is_file() and all(output.stat().st_mtime >= each.stat().st_mtime for each in inputs)


def _opens(path: Path) -> bool:
    try:
        Interface.read(load(path))
    except ModelError:
        return False
    return True


def _copy_companions(folder: Path, copy: Path) -> None:
    """The tokenizer and generation files, from beside the model or from above its `onnx` folder."""
    copy.mkdir(parents=True, exist_ok=True)
    for origin in (folder.parent, folder) if folder.name == "onnx" else (folder,):
        for file in (file for pattern in _COMPANIONS for file in origin.glob(pattern) if file.is_file()):
            target = copy / file.relative_to(origin)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
