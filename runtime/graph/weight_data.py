"""A model's weights, and the files beside it that hold them."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.facts import FOLD_LIMIT

LFS_POINTER = b"version https://git-lfs"


class DiskTensor(ir.ExternalTensor):
    """External data behind one mapping per file. onnx-ir's own holds a file descriptor per tensor."""

    mapping: np.ndarray

    def numpy(self) -> np.ndarray:
        if self.dtype.bitwidth < 8:
            return super().numpy()
        start = self.offset or 0
        return (
            np.asarray(self.mapping[start : start + self.nbytes]).view(self.dtype.numpy()).reshape(self.shape.numpy())
        )

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self.mapping[self.offset or 0 :][: self.nbytes].tobytes()


def weights(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def weight_files(model: ir.Model) -> set[Path]:
    tensors = (value.const_value for value in weights(model))
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def stand_in_for_absent(model: ir.Model, folder: Path) -> None:
    """A large weight gets pages that are never touched. A small one gets numbers that nothing can fold or share."""
    for seed, value in enumerate(weights(model)):
        tensor = value.const_value
        if (
            isinstance(tensor, ir.ExternalTensor)
            and not (folder / tensor.location).exists()
            and tensor.dtype.bitwidth >= 8
        ):
            if tensor.size > FOLD_LIMIT:
                array = np.frombuffer(mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_READ), tensor.dtype.numpy())
            elif tensor.dtype.is_floating_point() or tensor.dtype.bitwidth == 8:  # other integers may be shapes
                array = np.random.default_rng(seed).uniform(1, 99, tensor.size).astype(tensor.dtype.numpy())
            else:
                continue
            value.const_value = ir.Tensor(array.reshape(tensor.shape.numpy()), tensor.dtype, name=tensor.name)


def attach_weights(model: ir.Model, path: Path | None) -> None:
    files: dict[tuple[str, str], tuple[Path, np.ndarray]] = {}
    for value in weights(model):
        tensor = value.const_value
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        if path is None and not tensor.base_dir:
            raise ModelError(f"the weights are in a separate file, {tensor.location}; pass the model's path instead")
        key = (str(path.parent if path else tensor.base_dir), str(tensor.location))
        if key not in files:
            file = _locate(Path(key[0]), key[1], path)
            files[key] = file, np.memmap(file, np.uint8, "r") if file.stat().st_size else np.zeros(0, np.uint8)
        file, mapping = files[key]
        if mapping[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
            raise ModelError(f"the weights file {file} is a Git LFS pointer; fetch it with `git lfs pull`")
        if not 0 <= (tensor.offset or 0) <= mapping.size - tensor.nbytes:
            raise ModelError(f"the weights file {file} is too short for {value.name!r}; copy or download it again")
        disk = DiskTensor(
            file.name, tensor.offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name or "",
            base_dir=file.parent,
        )  # fmt: skip
        disk.mapping = mapping
        value.const_value = disk


def _locate(folder: Path, location: str, model: Path | None) -> Path:
    """The real file behind `location`. It lies in the model's folder or, as in a hub cache, in its link target's."""
    file = (folder / location).resolve()
    roots = [folder.resolve(), *([model.resolve().parent] if model else [])]
    if not any(file.is_relative_to(root) for root in roots):
        raise ModelError(f"the weights file {location} lies outside the model's folder; copy it there")
    if not file.is_file():
        raise ModelError(f"the weights file {folder / location} is missing; it must be beside the model")
    return file
