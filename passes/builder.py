"""Adding nodes to a graph. Equal nodes and constants are shared, and every new value has its facts at once.

New nodes go to the end of the graph; `tidy` removes the unused ones and restores the order. Everything here is spelled
so that it is valid from opset 11.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import BuilderBase

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim
from runtime.graph.facts import FOLD_LIMIT, Fact
from runtime.graph.inference import Analysis, constant_fact
from runtime.graph.walk import cone, subgraphs

MIN_OPSET = 11
PREFIX = "fusewright."  # of the name of every new node and value
INT64 = ir.DataType.INT64
_ALLOWZERO_OPSET = 14
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def is_random(node: ir.Node) -> bool:
    return node.op_type.startswith(_RANDOM)


def attribute_key(attributes: Iterable[ir.Attr]) -> Hashable:
    def key(value: Any) -> Hashable:
        if not hasattr(value, "tobytes"):
            return repr(value)
        contents = tuple(value.string_data()) if value.dtype.is_string() else value.tobytes()
        return value.dtype, tuple(value.shape), contents

    return tuple(sorted((attribute.name, key(attribute.value)) for attribute in attributes))


def array_key(array: np.ndarray) -> Hashable:
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()


def by_slot(inputs: Mapping[Any, ir.Value | None]) -> list[ir.Value | None]:
    """A node's inputs in order, up to the last that is given."""
    last = max(slot for slot, value in inputs.items() if value is not None)
    return [inputs.get(slot) for slot in range(last + 1)]


def _maybe_empty(shape: Sequence[Dim]) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if not expr.nonnegative(dim - 1)]


class _Writer(BuilderBase):
    """onnxscript's builder, with the analysis in place of its own shape inference and constant folding."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__()
        self._analysis = analysis
        self._graph = analysis.model.graph

    def _add_node(self, node: ir.Node) -> None:
        self._graph.append(node)
        self._analysis.add(node)

    def _add_initializer(self, value: ir.Value) -> None:
        self._graph.register_initializer(value)

    def _record_opset(self, domain: str, version: int | None) -> None:
        self._graph.opset_imports.setdefault(domain, version or 1)


class Builder:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.graph = analysis.model.graph
        self.facts = analysis.facts
        self.opset = analysis.model.opset_imports.get("", 0)
        self._writer = _Writer(analysis)
        self._nodes: dict[Hashable, ir.Node] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._counts: Counter[str] = Counter()  # of the names tried for each stem
        self._names = {value.name for value in self.facts} | {node.name for node in self.graph}
        self._names |= {value.name for node in self.graph.all_nodes() for value in node.outputs}
        self._axes: dict[Dim, tuple[ir.Value, int]] = {}  # for each dimension, an input and an axis that have it
        for value in self.graph.inputs:
            for axis, dim in enumerate(self.facts[value].shape or ()):
                self._axes.setdefault(dim, (value, axis))
        for value in self.graph.initializers.values():
            self.twin_constant(value)

    def _name(self, stem: str) -> str:
        while True:
            name = f"{PREFIX}{stem}.{self._counts[stem]}"
            self._counts[stem] += 1
            if name not in self._names:
                return name

    def twin_constant(self, value: ir.Value) -> ir.Value:
        """The first small initializer with the contents of `value`."""
        array = self.facts[value].constant
        return value if array is None else self._constants.setdefault(array_key(array), value)

    def twin(self, node: ir.Node) -> ir.Node:
        """The first node that computes what `node` does, which may be `node` itself."""
        if is_random(node) or subgraphs(node):
            return node
        named = tuple(bool(value.name) for value in node.outputs)
        key = (node.domain, node.op_type, tuple(node.inputs), attribute_key(node.attributes.values()), named)
        if self._nodes.setdefault(key, node).graph is None:
            self._nodes[key] = node
        return self._nodes[key]

    def constant(self, contents: Any, dtype: ir.DataType = INT64) -> ir.Value:
        array = np.array(contents, dtype.numpy(), order="C")
        key = array_key(array)
        if key not in self._constants or self._constants[key].graph is None:
            tensor = ir.tensor(array, name=self._name("constant"))
            value = self._writer.initializer(tensor)
            self.facts[value] = constant_fact(tensor) if array.size > FOLD_LIMIT else Fact(dtype, array.shape, array)
            self._constants[key] = value
        return self._constants[key]

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        """An initializer that is not read here unless it is small."""
        tensor.name = self._name("weight")
        value: ir.Value = self._writer.initializer(tensor)
        self.facts[value] = constant_fact(tensor)
        return value

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], *, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        converted = ir.convenience.convert_attributes(attributes)
        key = (domain, op_type, tuple(inputs), attribute_key(converted), (True,) * outputs)
        twin = self._nodes.get(key)
        if twin is not None and twin.graph is not None and tuple(twin.inputs) == tuple(inputs):
            return twin
        self._nodes[key] = self._new_node(op_type, inputs, attributes, domain, outputs)
        return self._nodes[key]

    def _new_node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], domain: str, outputs: int
    ) -> ir.Node:
        name = self._name(op_type)
        names = [f"{name}.out{slot}" for slot in range(outputs)]
        self._writer.call_op(op_type, inputs, attributes, domain=domain, outputs=names, name=name)
        return self.graph[-1]

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        value = self.node(op_type, inputs, **attributes).outputs[0]
        fact = self.facts[value]
        return value if fact.constant is None or fact.dtype is None else self.constant(fact.constant, fact.dtype)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.facts[value].dtype == dtype else self.op("Cast", value, to=int(dtype))

    def can_compute(self, *dims: Dim) -> bool:
        return all(expr.of_atom(symbol) in self._axes for symbol in expr.symbols(*dims))

    def _atom(self, atom: Atom) -> ir.Value:
        if not isinstance(atom, Call):
            value, axis = self._axes[expr.of_atom(atom)]
            return self.op("Gather", self.op("Shape", value), self.constant([axis]))
        a, b = (self._dim(arg) for arg in atom.args)
        if atom.function == "floordiv":  # Div rounds toward zero
            return self.op("Div", a if expr.nonnegative(atom.args[0]) else self.op("Sub", a, self.op("Mod", a, b)), b)
        if self.opset < 12:  # no integer Min and Max yet
            return self.op("Where", self.op("Less", a, b), *((a, b) if atom.function == "min" else (b, a)))
        return self.op(atom.function.capitalize(), a, b)

    def _dim(self, dim: Dim) -> ir.Value:
        total = None
        for monomial, coefficient in sorted(expr.terms(dim).items()):
            factors = [self._atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.constant([coefficient]))
            term = factors[0]
            for factor in factors[1:]:
                term = self.op("Mul", term, factor)
            total = term if total is None else self.op("Add", total, term)
        assert total is not None
        return total

    def vector(self, dims: Sequence[Dim]) -> ir.Value:
        """Integers that may depend on the sizes of the graph's inputs."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(list(dims))
        parts = [self._dim(dim) for dim in dims]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def scalar(self, dim: Dim) -> ir.Value:
        return self.reshape(self.vector([dim]), ())

    def can_reshape(self, shape: Sequence[Dim]) -> bool:
        """Whether `reshape` is right for an empty tensor too, whatever its shape was."""
        return self.opset >= _ALLOWZERO_OPSET or len(_maybe_empty(shape)) <= 1

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        source = self.analysis.shape(value)
        if tuple(shape) == source:
            return value
        copied = [isinstance(dim, expr.Expr) and source[axis : axis + 1] == (dim,) for axis, dim in enumerate(shape)]
        target = [0 if copy else dim for dim, copy in zip(shape, copied, strict=True)]
        dynamic = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
        maybe_empty = _maybe_empty(shape)
        if len(dynamic) == 1 and set(maybe_empty) <= set(dynamic):
            target[dynamic[0]] = -1
        elif not all(copied[axis] for axis in maybe_empty):
            if self.opset >= _ALLOWZERO_OPSET:
                return self.op("Reshape", value, self.vector(shape), allowzero=1)
            if len(maybe_empty) == 1:  # a 0 there would copy another axis
                target[maybe_empty[0]] = -1
        return self.op("Reshape", value, self.vector(target))

    def concat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self.op("Transpose", value, perm=list(order))

    def expand(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        return value if self.analysis.shape(value) == tuple(shape) else self.op("Expand", value, self.vector(shape))

    def slice(self, value: ir.Value, axis: int, start: Dim, end: Dim, step: int = 1) -> ir.Value:
        if (start, end, step) == (0, self.analysis.shape(value)[axis], 1):
            return value
        return self.op("Slice", value, *(self.vector([dim]) for dim in (start, end, axis, step)))

    def widen(self, value: ir.Value, size: Dim) -> ir.Value:
        """With zeros at the end of its last axis."""
        shape = self.analysis.shape(value)
        spare = size - shape[-1]
        return self.op("Pad", value, self.vector([0] * (2 * len(shape) - 1) + [spare])) if spare else value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make every user of `old` read `new`. A graph output keeps its name and declared type."""
        if old is new:
            return
        if old.is_graph_output():
            if new.producer() is None or new.is_graph_output():
                new = self._new_node("Identity", [new], {}, "", 1).outputs[0]
            name = old.name
            old.name = self._name("replaced")
            new.name = name
            new.type = old.type
            new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def detach(node: ir.Node) -> None:
    """Make a node and its subgraphs read nothing, so that they are no longer among any value's users."""
    nested = [inner for subgraph in subgraphs(node) for inner in subgraph.all_nodes()]
    for reader in (node, *nested):
        for slot in range(len(reader.inputs)):
            reader.replace_input_with(slot, None)


def tidy(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no output needs, and put the rest in an order that runs."""
    live, sources = cone(graph.outputs)
    needed = set(live) | set(sources)
    dead = [node for node in graph if node not in needed]
    for node in dead:
        detach(node)
    graph.remove(dead)
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]
    graph.sort()
