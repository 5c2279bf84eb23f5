"""Keep a model's weights out of memory, and out of the exporter's sight."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype

_SPILLED_BYTES = 1 << 20


@contextmanager
def spilled(folder: Path) -> Iterator[None]:
    """Move each large parameter, as a module receives it, to a nameless file in `folder`, and map that file."""

    def spill(_module: Any, _name: str, parameter: Any) -> None:
        if parameter.is_meta or parameter.nbytes < _SPILLED_BYTES:
            return
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(parameter.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
        parameter.data = mapped.view(parameter.dtype).view(parameter.shape)

    with torch.nn.modules.module.register_module_parameter_registration_hook(spill):
        yield


def weights_of(module: Any) -> dict[str, Any]:
    """What a checkpoint holds: parameters, and buffers that are not computed from the configuration."""
    saved = module.state_dict()
    buffers = {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name in saved}
    return dict(module.named_parameters(remove_duplicate=False)) | buffers


class Weights:
    """Turns a graph's weights into inputs until `restore`, so that no clean-up reads, merges or folds them."""

    def __init__(self, graph: ir.Graph, module: Any) -> None:
        self._graph = graph
        self._values: dict[int, ir.Value] = {}
        self._tensors: dict[ir.Value, Any] = {}
        for name, tensor in weights_of(module).items():
            if id(tensor) not in self._values:
                dtype = ir.TensorType(from_torch_dtype(tensor.dtype))
                self._values[id(tensor)] = ir.Value(name=name, type=dtype, shape=ir.Shape(tensor.shape))
                self._tensors[self._values[id(tensor)]] = tensor
            if name in graph.initializers:
                graph.initializers.pop(name).replace_all_uses_with(self._values[id(tensor)])
        graph.inputs.extend(self._tensors)

    def of(self, module: Any) -> list[ir.Value]:
        return [self._values[id(tensor)] for tensor in weights_of(module).values()]

    def restore(self) -> None:
        """A matrix that is only read transposed is stored so. No weight is read before the graph is saved."""
        for _ in self._tensors:
            self._graph.inputs.pop()
        for value, tensor in self._tensors.items():
            readers = value.consumers()
            if len(readers) == 1 and readers[0].op_type == "Transpose" and readers[0].graph is self._graph:
                tensor = tensor.permute(readers[0].attributes["perm"].as_ints())
                value.shape = ir.Shape(tensor.shape)
                readers[0].outputs[0].replace_all_uses_with(value)
                self._graph.remove(readers[0], safe=True)
            if readers:
                read = partial(TorchTensor, tensor.detach())
                dtype = from_torch_dtype(tensor.dtype)
                value.const_value = ir.LazyTensor(read, dtype, ir.Shape(tensor.shape), name=value.name)
                self._graph.register_initializer(value)
