"""Lower one call of a language model: inputs made on the device, state updated in place, and the last logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.generation.tail import tail_of
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.interface import BATCH, PAST, TOTAL, Interface, Port, lengths, port_shape
from runtime.graph.walk import operands
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import STORABLE, Buffer, Scalar, Unsupported
from runtime.plan.ir.tensor import StateBuffer, Tensor, from_buffer
from runtime.plan.planner import Planner


@dataclass(frozen=True)
class StateKey:
    """The key of the external buffer that holds a state input. Other external buffers have a string for a key."""

    name: str
    grows: bool  # with the sequence, as a KV cache does and a recurrent state does not


@dataclass(frozen=True, kw_only=True)
class Call:
    """The lengths of a call, and where its inputs lie."""

    sizes: Mapping[str, Dim]  # the four lengths
    context: int  # the tokens for which state has room
    tokens: Callable[[Shape, ir.DataType], Tensor]
    state: Callable[[StateKey, ir.DataType, Shape], Buffer]  # is given the state's greatest shape


State = tuple[StateBuffer, Port]


def lower_call(planner: Planner, interface: Interface, call: Call) -> Buffer:
    """Returns the buffer that starts with the logits. Raises `Unsupported` if the call cannot stay on the device."""
    lowering = CallLowering(planner, interface, call)
    states = lowering.bind_inputs()
    tail = tail_of(planner.graph, lowering.logits, {cache.successor for cache, _ in states})
    late = set(tail)
    planner.lower_all([node for node in planner.graph.nodes if node not in late])
    _keep_last_position(planner, tail)
    planner.lower_all(tail)
    every = planner.tensor(lowering.logits)
    last = _last_position(every) if len(every.shape) == 3 and every.shape[1] != 1 else every
    buffer = planner.program.materialize(last)
    lowering.carry(states)
    return buffer


def _keep_last_position(planner: Planner, tail: list[ir.Node]) -> None:
    inside = {value for node in tail for value in node.outputs}
    read = (value for node in tail for value in operands(node) if value not in inside)
    shapes = {value: planner.fact(value).shape or () for value in read if not planner.graph.is_constant(value)}
    if max(map(len, shapes.values()), default=0) == 3:
        long = [value for value, shape in shapes.items() if len(shape) > 1 and shape[-2] != 1]
        tensors = list(map(planner.tensor, long))  # a deferred node must still read whole tensors
        for value, tensor in zip(long, tensors, strict=True):
            planner.bind(value, _last_position(tensor))


def _last_position(tensor: Tensor) -> Tensor:
    *batch, length, width = tensor.shape
    return Tensor((*batch, 1, width), tensor.dtype, lambda at: tensor.at((*at[:-2], length - 1, at[-1])), (tensor,))


class CallLowering:
    """What comes before a call's nodes, and after them."""

    def __init__(self, planner: Planner, interface: Interface, call: Call) -> None:
        self._planner = planner
        self._program = planner.program
        self._interface = interface
        self._call = call
        self._outputs = {value.name: value for value in planner.graph.model.graph.outputs}
        self.logits = self._outputs[interface.logits]

    def bind_inputs(self, *, is_tentative: bool = False) -> list[State]:
        states = []
        for value in self._planner.graph.model.graph.inputs:
            port = self._interface.inputs[value.name or ""]
            tensor = self._input(value, port)
            self._planner.bind(value, tensor)
            if tensor.cache:
                tensor.cache = replace(tensor.cache, is_tentative=is_tentative)
                states.append((tensor.cache, port))
        return states

    def _input(self, value: ir.Value, port: Port) -> Tensor:
        call = self._call
        dtype = value.dtype
        shape = port_shape(port, call.sizes)
        if dtype is None or dtype not in STORABLE:
            raise Unsupported(f"no kernel takes the type of input {value.name!r}")
        if port.output is not None:
            capacity = port_shape(port, lengths(call.sizes[BATCH], 0, call.context))
            buffer = call.state(StateKey(value.name or "", port.grows), dtype, capacity)
            tensor = from_buffer(buffer, shape, dtype, capacity)
            tensor.cache = StateBuffer(buffer, capacity, self._outputs[port.output])
            return tensor
        if port.role == "tokens":
            return self._tokens(shape, dtype)
        kind = scalar.kind_of(dtype)
        return Tensor(shape, dtype, lambda at: scalar.convert(self._element(port, at), kind))

    def _tokens(self, shape: Shape, dtype: ir.DataType) -> Tensor:
        """A model whose batch is fixed gets the one request in each of its rows."""
        if len(shape) != 2 or shape[0] == self._call.sizes[BATCH]:
            return self._call.tokens(shape, dtype)
        row = self._call.tokens((1, shape[1]), dtype)
        return Tensor(shape, dtype, lambda at: row.broadcast(at, shape), (row,))

    def _element(self, port: Port, at: Index) -> Scalar:
        """Of an input that follows from the lengths."""
        sizes = self._call.sizes
        if port.role == "mask":
            return scalar.less(at[1], sizes[TOTAL])
        if port.role == "positions":
            return scalar.dim(sizes[PAST] + at[-1])
        return scalar.dim(sizes[PAST] if port.role == "past_length" else 0)

    def carry(self, states: list[State]) -> None:
        """Copy back the state that was not updated in place, once nothing reads the old state any more."""
        following = {**self._call.sizes, PAST: self._call.sizes[TOTAL]}
        copies = []
        for cache, port in states:
            tensor = self._planner.tensor(cache.successor)
            if tensor.shape != port_shape(port, following):
                raise Unsupported(f"output {cache.successor.name!r} does not grow as its description says")
            if tensor.cache is not cache and cache.buffer not in self._program.updated:
                fresh, buffer = self._program.result(tensor.shape, tensor.dtype)
                self._program.copy(self._program.inline(tensor), buffer)
                copies.append((fresh, cache))
        for fresh, cache in copies:
            self._program.copy(fresh, cache.buffer, cache.capacity)
