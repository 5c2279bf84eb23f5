"""A model's weights, and the files beside it that hold them."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.facts import FOLD_LIMIT

LFS_POINTER = b"version https://git-lfs"


class _MappedFile(NamedTuple):
    path: Path
    contents: np.ndarray  # of bytes


class DiskTensor(ir.ExternalTensor):
    """External data behind one mapping per file. onnx-ir's own holds a file descriptor per tensor."""

    def __init__(self, tensor: ir.ExternalTensor, file: _MappedFile) -> None:
        super().__init__(
            location=file.path.name,
            offset=tensor.offset,
            length=tensor.nbytes,
            dtype=tensor.dtype,
            shape=tensor.shape,
            name=tensor.name or "",
            base_dir=file.path.parent,
        )
        self._mapping = file.contents

    def numpy(self) -> np.ndarray:
        if self.dtype.bitwidth < 8:
            return super().numpy()
        return self._mapped_bytes().view(self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self._mapped_bytes().tobytes()

    def drop_pages(self) -> None:
        """Let what has been read of the file leave this process's memory. Arrays stay valid."""
        if sys.platform != "win32" and isinstance(self._mapping.base, mmap.mmap):
            self._mapping.base.madvise(mmap.MADV_DONTNEED)

    def _mapped_bytes(self) -> np.ndarray:
        start = self.offset or 0
        return np.asarray(self._mapping[start : start + self.nbytes])


def release(tensor: ir.TensorProtocol | None) -> None:
    if isinstance(tensor, DiskTensor):
        tensor.drop_pages()


def weights(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def weight_files(model: ir.Model) -> set[Path]:
    tensors = (value.const_value for value in weights(model))
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def stand_in_for_absent(model: ir.Model, folder: Path) -> None:
    """Replace the external weights whose file is not in `folder`."""
    for seed, value in enumerate(weights(model)):
        tensor = value.const_value
        if not isinstance(tensor, ir.ExternalTensor) or (folder / tensor.location).exists():
            continue
        array = _stand_in(tensor, seed)
        if array is not None:
            value.const_value = ir.Tensor(array.reshape(tensor.shape.numpy()), tensor.dtype, name=tensor.name)


def _stand_in(tensor: ir.ExternalTensor, seed: int) -> np.ndarray | None:
    """A large weight gets pages that are never touched. A small one gets numbers that nothing can fold or share."""
    if tensor.dtype.bitwidth < 8:
        return None
    if tensor.size > FOLD_LIMIT:
        return np.frombuffer(mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_READ), tensor.dtype.numpy())
    if tensor.dtype.is_floating_point() or tensor.dtype.bitwidth == 8:  # other integers may be shapes
        return np.random.default_rng(seed).uniform(1, 99, tensor.size).astype(tensor.dtype.numpy())
    return None


def attach_weights(model: ir.Model, path: Path | None, *, may_be_here: bool = False) -> None:
    """Map the files of a model's external weights into memory. `path` is the model's own, if it has one.

    With `may_be_here`, a file without a folder may lie in the current one, as after `onnx_ir.load("model.onnx")`.
    """
    files: dict[tuple[str, str], _MappedFile] = {}
    for value in weights(model):
        tensor = value.const_value
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        if path is None and not tensor.base_dir and not (may_be_here and Path(tensor.location).is_file()):
            raise ModelError(f"the weights are in a separate file, {tensor.location}; pass the model's path instead")
        folder = str(path.parent if path else tensor.base_dir)
        location = str(tensor.location)
        if (folder, location) not in files:
            files[folder, location] = _map_file(_locate(Path(folder), location, path))
        file = files[folder, location]
        if not 0 <= (tensor.offset or 0) <= file.contents.size - tensor.nbytes:
            raise ModelError(f"the weights file {file.path} is too short for {value.name!r}; copy or download it again")
        value.const_value = DiskTensor(tensor, file)


def _map_file(path: Path) -> _MappedFile:
    contents = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.zeros(0, np.uint8)
    if contents[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
        raise ModelError(f"the weights file {path} is a Git LFS pointer; fetch it with `git lfs pull`")
    return _MappedFile(path, contents)


def _locate(folder: Path, location: str, model: Path | None) -> Path:
    """The real file behind `location`. It lies in the model's folder or, as in a hub cache, in its link target's."""
    file = Path(os.path.realpath(folder / location))  # which, unlike `resolve`, takes a loop of links
    roots = [folder.resolve()]
    if model:
        roots.append(model.resolve().parent)
    if not any(file.is_relative_to(root) for root in roots):
        raise ModelError(f"the weights file {location} lies outside the model's folder; copy it there")
    if not file.is_file():
        raise ModelError(f"the weights file {folder / location} is missing; it must be beside the model")
    return file
