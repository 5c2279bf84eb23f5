"""An optimized model with its log, and saving them so that the files always belong together."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from passes.log import Record
from runtime.graph.weight_data import weights
from runtime.io.files import refuse_overwrite, replacing

_EMBEDDED_BYTES = 256 << 20  # of weights in all; more go to a file of their own
_SMALL_BYTES = 1024  # a tensor that always stays in the model
_ALIGNMENT = 4096
_COPY_BYTES = 1 << 20  # at a time, from one file to the other


def log_path(model: Path) -> Path:
    return model.with_name(f"{model.name.removesuffix('.onnx')}.rewrites.jsonl")


@dataclass
class Result:
    """`model` is an `onnx_ir.Model`, and `log` a list of dicts as the log file holds them."""

    model: ir.Model
    log: list[Record]
    _inputs: tuple[Path, ...] = field(default=(), repr=False)
    _external: bool = field(default=False, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, its log, and `PATH.data` if the weights were external or are large."""
        path = Path(path)
        size = sum(value.const_value.nbytes for value in weights(self.model) if value.const_value is not None)
        targets = [log_path(path), path]
        if self._external or size > _EMBEDDED_BYTES:
            targets.insert(0, path.with_name(f"{path.name}.data"))
        refuse_overwrite(targets, self._inputs)
        originals = {value: value.const_value for value in weights(self.model)}
        try:
            with replacing(*targets) as (*data_files, log_file, model_file):
                for data_file in data_files:
                    _move_weights(self.model, data_file)
                log_file.write_text("".join(f"{json.dumps(entry)}\n" for entry in self.log), encoding="utf-8")
                model_file.write_bytes(ir.serde.serialize_model(self.model).SerializeToString(deterministic=True))
        finally:
            for value, tensor in originals.items():
                value.const_value = tensor


def _move_weights(model: ir.Model, path: Path) -> None:
    """Stream each weight into the file `path`, and point the model at it by the file's name."""
    with path.open("wb") as file:
        for value in weights(model):
            tensor = value.const_value
            if tensor is None or tensor.dtype.is_string():
                continue
            if tensor.nbytes > _SMALL_BYTES:
                offset = _append(tensor, file)
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    path.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
                )
            elif isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, name=value.name)


def _append(tensor: ir.TensorProtocol, file: BinaryIO) -> int:
    """Write a tensor at the next aligned offset, and return that offset."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    if isinstance(tensor, ir.ExternalTensor):
        with open(tensor.path, "rb") as source:
            source.seek(tensor.offset or 0)
            buffer = memoryview(bytearray(min(tensor.nbytes, _COPY_BYTES)))
            for start in range(0, tensor.nbytes, _COPY_BYTES):
                count = source.readinto(buffer[: tensor.nbytes - start])
                file.write(buffer[:count])
    elif isinstance(tensor, ir.LazyTensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())
    return offset
