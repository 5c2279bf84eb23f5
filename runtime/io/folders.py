"""Finding a model in a folder, and the tokenizer and generation files that belong to it."""

from __future__ import annotations

from pathlib import Path

from runtime.errors import ModelError

OPTIMIZED = ".opt.onnx"
_SUBFOLDER = "onnx"  # where Hugging Face repositories keep their exports


def model_file(path: Path, *, optimized: bool = True) -> Path:
    """`path`, or the model in it if it is a folder. `optimized` says which kind to take where it has both."""
    if not path.is_dir():
        return path
    found = _onnx_files(path) or _onnx_files(path / _SUBFOLDER)
    if not found:
        raise ModelError(f"the folder {path} holds no .onnx file")
    # Each preference narrows the choice, unless it would leave nothing.
    found = [file for file in found if file.name.endswith(OPTIMIZED) == optimized] or found
    found = [file for file in found if file.name in ("model.onnx", f"model{OPTIMIZED}")] or found
    if len(found) > 1:
        raise ModelError(f"the folder {path} holds several models; name one of {', '.join(map(str, found))}")
    return found[0]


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
