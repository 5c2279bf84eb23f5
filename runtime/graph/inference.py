"""Symbolic inference of shapes and shape values over a whole graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph import expr
from runtime.graph.bodies import BODY_RULES
from runtime.graph.dims import UNRESOLVED, Dims, Mismatch, is_resolved
from runtime.graph.expr import Dim
from runtime.graph.facts import FOLD_LIMIT, Fact, Facts, Op, Rules, Unknown, tidy
from runtime.graph.rules import apply_rule

_ROUNDS = 6


def constant_fact(tensor: ir.TensorProtocol) -> Fact:
    small = tensor.size <= FOLD_LIMIT and not tensor.dtype.is_string()
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if small else None)


def initializer_facts(graph: ir.Graph) -> Facts:
    return {v: constant_fact(v.const_value) for v in graph.initializers.values() if v.const_value is not None}


def declared_dims(value: ir.Value) -> list[int | str]:
    """An input's dimensions as sizes and names. An anonymous one is named after its place."""
    dims: list[int | str] = []
    for axis, dim in enumerate(value.shape or ()):
        text = str(dim) if isinstance(dim, int) else dim.value or ""
        dims.append(int(text) if text.isdecimal() else text if text not in ("", "-1") else f"{value.name}[{axis}]")
    return dims


@contextmanager
def blaming(op: Op, error_type: type[ValueError]) -> Iterator[None]:
    """Report shapes that do not fit as bad input, with the node's name."""
    try:
        yield
    except (Mismatch, IndexError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, ValueError) and type(error) is not ValueError:
            raise
        sizes = getattr(op.dims, "example", None)
        shapes = [[expr.evaluate(d, sizes) if sizes else d for d in f.shape or ()] for f in op.inputs if f is not None]
        raise error_type(f"{op.node.op_type} node {op.node.name!r} cannot take shapes {shapes}: {error}") from error


@dataclass
class Analysis:
    """The facts of every value in a model's main graph, valid for every input that the model accepts."""

    model: ir.Model
    facts: Facts
    dims: Dims
    rules: Rules

    def op(self, node: ir.Node) -> Op:
        return Op(node, self.facts, self.dims, self.model.opset_imports.get("", 0))

    def add(self, node: ir.Node) -> None:
        """Infer the facts of a node's outputs."""
        op = self.op(node)
        with blaming(op, ModelError):
            try:
                found = apply_rule(op, self.rules)
            except Unknown:
                found = self._from_bodies(op) or self._guess(op)
        self.facts.update(zip(node.outputs, map(self._resolved, found), strict=False))

    def _resolved(self, fact: Fact) -> Fact:
        """Exporters write clamps and related symbols into shape arithmetic too."""
        if not self.dims.relations or fact.dtype is None or fact.contents is None or fact.contents.dtype != object:
            return fact
        return replace(fact, contents=tidy(np.frompyfunc(self.dims.resolve, 1, 1)(fact.contents), fact.dtype))

    def shape(self, value: ir.Value) -> expr.Shape:
        shape = self.facts[value].shape
        if shape is None:
            raise Unknown
        return shape

    def unresolved(self) -> list[ir.Value]:
        return [
            value
            for node in self.model.graph
            for value in node.outputs
            if value.name and not is_resolved(self.facts[value].shape)
        ]

    def _from_bodies(self, op: Op) -> list[Fact] | None:
        if (
            op.node.op_type == "Constant"
            and (tensor := ir.convenience.get_const_tensor(op.node.outputs[0])) is not None
        ):
            return [constant_fact(tensor)]
        if op.node.domain or op.node.op_type not in BODY_RULES:
            return None
        try:
            found = BODY_RULES[op.node.op_type](op, self._analyse_body, self.facts)
        except (Unknown, ModelError, KeyError):  # a body that cannot take these shapes may be one that never runs
            return None
        return [own if own.shape is not None else guess for own, guess in zip(found, self._guess(op), strict=False)]

    def _analyse_body(self, body: ir.Graph, inputs: Sequence[Fact]) -> Facts:
        """What a body requires holds only while it runs, so it relates no symbols outside."""
        own = initializer_facts(body)
        dims = copy(self.dims)
        dims.relations = dict(dims.relations)
        inner = Analysis(self.model, self.facts | own | dict(zip(body.inputs, inputs, strict=True)), dims, self.rules)
        for node in body:
            inner.add(node)
        return inner.facts

    def _guess(self, op: Op) -> list[Fact]:
        """Fall back on ONNX's own rule for the op, then on what the file declares."""
        given = (dim for value in self.model.graph.inputs for dim in self.facts[value].shape or ())
        names: dict[str, Dim] = {str(dim): dim for dim in given}
        inferred = _infer_with_onnx(op, self.model, names)
        facts = []
        for value in op.node.outputs:
            dtype, shape = inferred.get(value.name or "", (None, None))
            shape = value.shape if shape is None else shape
            known = [dim if isinstance(dim, int) else names.get(str(dim)) for dim in shape or ()]
            dims = tuple(
                self.dims.symbol(f"{UNRESOLVED}{value.name}[{axis}]", 0) if dim is None else dim
                for axis, dim in enumerate(known)
            )
            facts.append(Fact(dtype or value.dtype, None if shape is None else dims))
        return facts


def _infer_with_onnx(
    op: Op, model: ir.Model, names: dict[str, Dim]
) -> dict[str, tuple[ir.DataType | None, ir.Shape | None]]:
    types, contents = {}, {}
    for value, fact in zip(op.node.inputs, op.inputs, strict=True):
        if value is None or fact is None:
            continue
        if fact.dtype is None:
            return {}
        names.update({str(dim): dim for dim in fact.shape or ()})
        dims = None if fact.shape is None else [dim if isinstance(dim, int) else str(dim) for dim in fact.shape]
        types[value.name or ""] = onnx.helper.make_tensor_type_proto(fact.dtype, dims)
        if fact.constant is not None:
            contents[value.name or ""] = onnx.numpy_helper.from_array(fact.constant)
    if any(
        attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) for attribute in op.node.attributes.values()
    ):
        return {}
    try:
        schema = onnx.defs.get_schema(op.node.op_type, model.opset_imports.get(op.node.domain, 1), op.node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(op.node), types, contents)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {
        name: (ir.DataType(proto.tensor_type.elem_type), ir.serde.deserialize_type_proto_for_shape(proto))
        for name, proto in found.items()
        if proto.tensor_type.elem_type
    }


def infer_shapes(model: ir.Model, rules: Rules) -> Analysis:
    """Infer everything, again after each round that finds input dimensions to be related."""
    graph, dims = model.graph, Dims()
    constants = initializer_facts(graph)
    inputs = sorted((value for value in graph.inputs if value not in constants), key=_is_float)
    named = _input_symbols(inputs)
    # A cache starts empty. The batch, the first input, and tokens, masks and positions never are.
    filled = {dim for v in inputs for dim in named[v][: 1 if _is_float(v) and v is not inputs[0] else None]}
    for _ in range(_ROUNDS):
        related = len(dims.relations)
        analysis = Analysis(model, dict(constants), dims, rules)
        for value in inputs:
            shape = tuple(d if isinstance(d, int) else dims.symbol(d, int(d in filled)) for d in named[value])
            analysis.facts[value] = Fact(value.dtype, None if value.shape is None else shape)
        for node in graph:
            analysis.add(node)
        if len(dims.relations) == related:
            break
    return analysis


def _input_symbols(inputs: Sequence[ir.Value]) -> dict[ir.Value, list[int | str]]:
    """Nothing enforces a declared name, and exports do call the tokens, the mask and the past all "sequence".

    So a length of an integer input is a symbol of its own, and only the ops relate it to others.
    """
    owners: dict[int | str, ir.Value | None] = {}

    def symbol(value: ir.Value, axis: int, dim: int | str) -> int | str:
        owner = None if axis == 0 or _is_float(value) else value
        if isinstance(dim, int) or owners.setdefault(dim, owner) is owner:
            return dim
        return f"{dim} of {owner.name if owner else 'the floats'}"

    return {value: [symbol(value, axis, dim) for axis, dim in enumerate(declared_dims(value))] for value in inputs}


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
