"""Finding a model in a folder, and the tokenizer and generation files that belong to it."""

from __future__ import annotations

from pathlib import Path

from runtime.errors import ModelError

OPTIMIZED = ".opt.onnx"
_SUBFOLDER = "onnx"  # where Hugging Face repositories keep their exports
_QUANTIZED = (".int4", ".int8")  # what `quantize` adds to a name


def model_file(path: Path, *, optimized: bool = True, takes_original: bool = False) -> Path:
    """`path`, or the model in it if it is a folder. `optimized` says which kind to take where it has both.

    A caller that `takes_original` needs no optimized model, so it never gets a quantized copy in the original's place.
    """
    if not path.is_dir():
        return path
    found = _onnx_files(path) or _onnx_files(path / _SUBFOLDER)
    if not found:
        raise ModelError(f"the folder {path} holds no .onnx file")
    if takes_original:
        found = _without_quantized_copies(found)
    # Each preference narrows the choice, unless it would leave nothing.
    found = [file for file in found if file.name.endswith(OPTIMIZED) == optimized] or found
    found = _without_quantized_copies(found)
    found = [file for file in found if file.name in ("model.onnx", f"model{OPTIMIZED}")] or found
    if len(found) > 1:
        raise ModelError(f"the folder {path} holds several models; name one of {', '.join(map(str, found))}")
    return found[0]


def model_stem(file: Path) -> str:
    """Its name without the ending, which a model and its optimized copy share."""
    return file.name.removesuffix(OPTIMIZED).removesuffix(".onnx")


def _without_quantized_copies(files: list[Path]) -> list[Path]:
    """A copy stays if its original is not among them."""
    stems = {file: model_stem(file) for file in files}
    copies = {stem + suffix for stem in stems.values() for suffix in _QUANTIZED}
    return [file for file, stem in stems.items() if stem not in copies]


def _onnx_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*.onnx") if not file.is_dir())


def companion(model: Path, name: str) -> Path:
    """The file `name` beside the model or, in a repository's layout, one folder up. It may not exist."""
    beside = model.with_name(name)
    folder = model.absolute().parent
    above = folder.parent / name
    if folder.name == _SUBFOLDER and not beside.exists() and above.exists():
        return above
    return beside
