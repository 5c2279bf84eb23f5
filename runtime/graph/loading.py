"""Read a model, check that it is whole, and bring it into the form that the analyses expect."""

from __future__ import annotations

import mmap
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from runtime.errors import ModelError
from runtime.folders import model_file
from runtime.graph import validation
from runtime.graph.facts import FOLD_LIMIT, MICROSOFT
from runtime.graph.rules import RULES

ORIGINAL_OPS = "original_ops"  # in `model.meta`: the op counts of the file, before anything was inlined or lifted
_LFS = b"version https://git-lfs"
ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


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


def model_path(source: ModelSource, *, optimized: bool = True) -> Path | None:
    return model_file(Path(source), optimized=optimized) if isinstance(source, str | os.PathLike) else None


def load(source: ModelSource, *, need_weights: bool = True) -> ir.Model:
    """A private copy of the model: functions inlined, constants as initializers, nodes sorted, names unique.

    Without `need_weights`, stand-ins take the place of external weights whose file is not there.
    """
    path = model_path(source)
    label = str(path or "the model")
    if isinstance(source, ir.Model):
        model = source.clone()
    else:
        proto = source if isinstance(source, onnx.ModelProto) else _parse(path or source, label)
        try:
            model = ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            raise ModelError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error
    if not len(model.graph.outputs):
        raise ModelError(f"{label} is not an ONNX model, or is cut short: it has no outputs")
    validation.check_size(model, label)
    model.meta[ORIGINAL_OPS] = op_counts(model)
    try:
        _prepare(model)
    except ir.passes.PassError as error:
        raise ModelError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error
    validation.check_defined(model, label)
    validation.check_ops(model, label)
    validation.check_operands(model, label)
    for value in weights(model):
        validation.check_weight(value, label)
    if not need_weights and path:
        _stand_in(model, path.parent)
    _attach_weights(model, path)
    return model


def op_counts(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in model.graph.all_nodes()).items()))


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _parse(source: Any, label: str) -> onnx.ModelProto:
    if isinstance(source, Path):
        if not source.is_file():
            raise ModelError(f"{source} does not exist")
        source = source.read_bytes()
    if not isinstance(source, bytes):
        raise ModelError(f"a model is a path, bytes, a ModelProto or an onnx_ir.Model, not {type(source).__name__}")
    if source.startswith(_LFS):
        raise ModelError(f"{label} is a Git LFS pointer; fetch the model with `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(source)
    except DecodeError as error:
        raise ModelError(f"{label} is not an ONNX model, or is cut short; export or download it again") from error


def _prepare(model: ir.Model) -> None:
    # Like onnxruntime, prefer a known op to a local function of the same name.
    for key in [key for key in model.functions if key[0] == MICROSOFT and f"{key[0]}.{key[1]}" in RULES]:
        del model.functions[key]
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.ir_version = max(model.ir_version, 10)  # the first with metadata on nodes
    passes: list[ir.passes.PassBase] = [common.InlinePass()] if model.functions else []
    passes += [common.NameFixPass(), common.RemoveInitializersFromInputsPass(), common.TopologicalSortPass()]
    ir.passes.Sequential(*passes)(model)
    lift_constants(model.graph)


def literal(node: ir.Node) -> ir.TensorProtocol | None:
    """What a Constant node holds, if it is a dense tensor of numbers."""
    if not node.attributes.keys().isdisjoint(("sparse_value", "value_string", "value_strings")):
        return None
    return ir.convenience.get_const_tensor(node.outputs[0])


def lift_constants(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "Constant" and not node.domain]:
        old, tensor = node.outputs[0], literal(node)
        if tensor is None or old.is_graph_output():
            continue
        new = ir.Value(
            name=old.name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy())
        )
        old.replace_all_uses_with(new)
        graph.remove(node, safe=True)
        graph.register_initializer(new)


def weights(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def weight_files(model: ir.Model) -> set[Path]:
    tensors = (value.const_value for value in weights(model))
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def _stand_in(model: ir.Model, folder: Path) -> None:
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


def _attach_weights(model: ir.Model, path: Path | None) -> None:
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
        if mapping[: len(_LFS)].tobytes() == _LFS:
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
