"""Find the layers of a model that compute the same function of their inputs, states and weights.

The model is rehearsed while every operation is written down, with its constants and the origin of each operand. Two
layers are twins when these records are equal, and so are their settings. A layer that shares a tensor with another in
any way but through its arguments and results has no twin.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from models.cache import Slot
from models.rehearsal import without_data
from models.weights import weights_of

_SETTING_TYPES = (int, float, str, type(None))


@dataclass(frozen=True)
class Twin:
    """A layer, and the first that computes the same. `slots` are the tensors of the cache that it replaces."""

    layer: Any
    first: Any
    slots: tuple[Slot, ...]


def find_twins(model: Any, slots: Sequence[Slot], run: Callable[[], Any]) -> list[Twin]:
    """`run` calls the model once. The first layer of each group is listed too, as its own twin."""
    recorder = _Recorder(model, slots)
    with without_data(model), recorder, intercepted(_layers(model), recorder.call):
        recorder.note_uses(run())
    groups = defaultdict(list)
    for record in recorder.records.values():
        if record.is_sealed:
            groups[tuple(record.steps)].append(record)
    return [
        Twin(record.layer, group[0].layer, record.slots)
        for group in groups.values()
        if len(group) > 1
        for record in group
    ]


@contextmanager
def intercepted(layers: Sequence[Any], call: Callable[..., Any]) -> Iterator[None]:
    """Each layer's `forward(...)` becomes `call(layer, forward, ...)`."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(patch.object(layer, "forward", partial(call, layer, layer.forward)))
        yield


def cache_among(leaves: Sequence[Any]) -> Any:
    return next((leaf for leaf in leaves if isinstance(leaf, transformers.Cache)), None)


def tensors_among(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _layers(model: Any) -> list[Any]:
    """The members of the outermost lists of modules."""
    if isinstance(model, torch.nn.ModuleList):
        return list(model.children())
    return list(dict.fromkeys(layer for child in model.children() for layer in _layers(child)))


@dataclass
class _Record:
    """What a layer did. It is sealed if it met the rest of the model only through arguments, results and own slots."""

    layer: Any
    steps: list[str] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)  # by the `id` of a tensor
    slots: tuple[Slot, ...] = ()
    is_sealed: bool = True


class _Recorder(TorchDispatchMode):
    def __init__(self, model: Any, slots: Sequence[Slot]) -> None:
        super().__init__()
        self.records: dict[Any, _Record] = {}
        self._slots = slots
        self._weights = {id(weight) for weight in weights_of(model).values()}
        self._current: _Record | None = None
        self._private: dict[int, _Record] = {}  # the tensors that a layer made and did not hand out
        self._alive: list[Any] = []  # so that no `id` is used twice

    def call(self, layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        self.note_uses(leaves)
        record = _Record(layer, is_sealed=layer not in self.records and self._current is None)
        number = len(self.records)
        self.records[layer] = record
        state = cache_among(leaves)
        before = {} if state is None else {slot: slot.read(state) for slot in self._slots}
        inputs = tensors_among(leaves)
        versions = [tensor._version for tensor in inputs]
        self._name(record, [*inputs, *weights_of(layer).values()])
        record.steps += [str(structure), *_settings(layer, leaves, number)]
        # Which slots are the layer's own shows only afterwards, so they are named after the layer that they are of.
        own = [slot for slot in before if slot.layer == number]
        self._name(record, [before[slot] for slot in own])
        outer, self._current = self._current, record
        result = forward(*args, **kwargs)
        self._current = outer
        record.slots = tuple(own)
        results, structure = pytree.tree_flatten(result)
        results += [slot.read(state) for slot in own]
        record.steps += [str(structure), *(self._describe(record, leaf) for leaf in results)]
        for tensor in results:
            self._private.pop(id(tensor), None)
        wrote_elsewhere = any(slot.read(state) is not before[slot] for slot in before if slot not in own)
        if wrote_elsewhere or versions != [tensor._version for tensor in inputs]:
            record.is_sealed = False
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "prim":  # asks for a tensor's device
            return result
        self.note_uses((args, kwargs))
        if record := self._current:
            operands = pytree.tree_map(partial(self._describe, record), (args, kwargs))
            record.steps.append(f"{func}{operands}")
            made = [tensor for tensor in tensors_among(pytree.tree_leaves(result)) if id(tensor) not in record.names]
            self._name(record, made)
            self._private.update({id(tensor): record for tensor in made})
            if func._schema.is_mutable and self._private.get(id(args[0])) is not record:
                record.is_sealed = False
        return result

    def note_uses(self, operands: Any) -> None:
        for tensor in tensors_among(pytree.tree_leaves(operands)):
            maker = self._private.get(id(tensor))
            if maker is not None and maker is not self._current:
                maker.is_sealed = False

    def _name(self, record: _Record, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            name = record.names.setdefault(id(tensor), f"%{len(record.names)}")
            record.steps.append(f"{name}: {tensor.dtype}{list(tensor.shape)}")
            self._alive.append(tensor)

    def _describe(self, record: _Record, operand: Any) -> str:
        if not isinstance(operand, torch.Tensor):
            return repr(operand)
        if id(operand) in record.names:
            return record.names[id(operand)]
        if isinstance(operand, FakeTensor) or id(operand) in self._weights:
            record.is_sealed = False
            return "foreign"
        with torch.utils._python_dispatch._disable_current_modes():
            data = operand.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return f"{operand.dtype}{list(operand.shape)} {hashlib.sha256(data).hexdigest()}"


def _settings(layer: Any, arguments: Sequence[Any], number: int) -> Iterator[str]:
    """The layer's classes and plain attributes. One such as a window may change the trace only at greater lengths."""
    for path, module in layer.named_modules():
        yield f"{path}: {type(module)}"
        for name, value in vars(module).items():
            is_own_number = name.startswith("layer_") and value == number
            if isinstance(value, _SETTING_TYPES) and not is_own_number:
                yield f"{name} = {value!r}"
    yield from (repr(value) for value in arguments if isinstance(value, _SETTING_TYPES))
