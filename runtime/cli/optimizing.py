"""Where the commands keep the model that they optimize on its first use."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from runtime.cli.terminal import say
from runtime.generation.engine.opening import NGRAM, existing_draft
from runtime.graph.interface import Interface
from runtime.graph.loading import load
from runtime.graph.weight_data import weight_files
from runtime.io import cache_folder
from runtime.io.folders import OPTIMIZED, model_file
from runtime.session.optimizing import load_optimized, optimize_into

_COMPANIONS = ("*.json", "*.jinja", "additional_chat_templates/*.jinja", "[0-9]_*/config.json")


def optimized_path(model: Path) -> Path:
    """The file of the model if that is optimized, or else of an optimized copy, which is made if need be.

    The copy lies beside the model or, if that folder cannot be written, in the cache folder.
    """
    source = model_file(model, takes_original=True)
    loaded = load(source)
    if Interface.read_if_stored(loaded) is not None:
        original = source.with_name(source.name.removesuffix(OPTIMIZED) + ".onnx")
        if model.is_dir() and original.is_file() and not _is_newer(source, [original]):
            say(f"{source} is older than {original}; if that has changed, optimize it again")
        return source
    output = source.with_name(source.name.removesuffix(".onnx") + OPTIMIZED)
    inputs = [source, *weight_files(loaded)]
    if not _is_newer(output, inputs) and not os.access(source.parent, os.W_OK):
        output = cache_folder.path_of("models", str(source.absolute())) / output.name
        _copy_companions(source.absolute().parent, output.parent)
    if _is_newer(output, inputs) and load_optimized(output):
        say(f"{source} is not optimized; using {output}, which was made from it earlier")
    else:
        say(f"{source} is not optimized; optimizing it into {output}, which is done once")
        optimize_into(source, output, progress=True)
    return output


def draft_argument(flag: str | None) -> str | None:
    """What `--draft` stands for. A model is optimized on its first use, and a name that is none is refused at once."""
    if flag is None or flag == NGRAM:
        return flag
    return str(optimized_path(existing_draft(flag)).absolute())


def _is_newer(output: Path, inputs: list[Path]) -> bool:
    return output.is_file() and all(output.stat().st_mtime >= each.stat().st_mtime for each in inputs)


def _copy_companions(folder: Path, copy: Path) -> None:
    """The tokenizer and generation files, from beside the model or from above its `onnx` folder."""
    copy.mkdir(parents=True, exist_ok=True)
    for origin in (folder.parent, folder) if folder.name == "onnx" else (folder,):
        for file in (file for pattern in _COMPANIONS for file in origin.glob(pattern) if file.is_file()):
            target = copy / file.relative_to(origin)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
