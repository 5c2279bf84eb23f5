"""Symbolic inference of shapes and shape values over a whole graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph import expr
from runtime.graph.bodies import BODY_RULES
from runtime.graph.defaults import constant_tensor
from runtime.graph.dims import UNRESOLVED, Dims, GuardedDims, Mismatch, is_resolved
from runtime.graph.facts import FOLD_LIMIT, Fact, Facts, Op, Rules, Unknown, op_name, tidy
from runtime.graph.fallback import fallback_facts
from runtime.graph.rules import apply_rule
from runtime.graph.schemas import schema_of
from runtime.graph.sequences import SEQUENCE_RULES
from runtime.graph.walk import operands

_MAX_ROUNDS = 6
_EXAMPLE_SIZE = 3  # of the batch and the tokens, in the first call that is tried

Folder = Callable[[Op, list[Fact]], list[Fact]]  # adds the contents that the rules leave out to a node's facts


def constant_fact(tensor: ir.TensorProtocol) -> Fact:
    small = tensor.size <= FOLD_LIMIT and not tensor.dtype.is_string()
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if small else None)


def initializer_facts(graph: ir.Graph) -> Facts:
    facts = {}
    for value in graph.initializers.values():
        if (tensor := constant_tensor(value)) is not None:
            facts[value] = constant_fact(tensor)
        elif value.const_value is not None and not value.is_graph_input():  # a weight that may be fed
            facts[value] = Fact(value.const_value.dtype, tuple(value.const_value.shape.numpy()))
    return facts


def declared_dims(value: ir.Value) -> list[int | str]:
    """An input's dimensions as sizes and names. An anonymous one is named after its place."""
    dims: list[int | str] = []
    for axis, dim in enumerate(value.shape or ()):
        text = str(dim) if isinstance(dim, int) else dim.value or ""
        if text.isdecimal():
            dims.append(int(text))
        elif text in ("", "-1"):
            dims.append(f"{value.name}[{axis}]")
        else:
            dims.append(text)
    return dims


@contextmanager
def blaming(op: Op, error_type: type[ValueError]) -> Iterator[None]:
    """Report shapes that do not fit as bad input, with the node's name."""
    try:
        yield
    except (Mismatch, IndexError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, ValueError) and type(error) is not ValueError:  # such as one of the project's own
            raise
        shapes = [list(fact.shape or ()) for fact in op.inputs if fact is not None]
        if isinstance(op.dims, GuardedDims) and op.dims.example:
            shapes = [[expr.evaluate(dim, op.dims.example) for dim in shape] for shape in shapes]
        raise error_type(f"{op.node.op_type} node {op.node.name!r} cannot take shapes {shapes}: {error}") from error


@dataclass
class Analysis:
    """The facts of every value in a model's main graph, valid for every input that the model accepts."""

    model: ir.Model
    facts: Facts
    dims: Dims
    rules: Rules
    fold: Folder | None = None
    branches: dict[ir.Graph, Analysis] = field(default_factory=dict)  # results of `of_bodies` that a caller keeps

    def op(self, node: ir.Node) -> Op:
        return Op(node, self.facts, self.dims, self.model.opset_imports.get("", 0))

    def add(self, node: ir.Node) -> None:
        """Infer the facts of a node's outputs."""
        op = self.op(node)
        self._check_types(op)
        with blaming(op, ModelError):
            try:
                found = apply_rule(op, self.rules)
            except Unknown:
                found = self._from_attributes(op) or self._fallback(op)
        if self.fold:
            found = self.fold(op, found)
        self.facts.update(zip(node.outputs, map(self._resolved, found), strict=False))

    def add_unresolved(self, reshape: ir.Node) -> None:
        """Take only the type and the rank of a Reshape's result to be known."""
        op = self.op(reshape)
        (value,) = reshape.outputs
        (rank,) = op.shape(1)
        assert isinstance(rank, int)
        shape = tuple(self.dims.symbol(f"{UNRESOLVED}{value.name}[{axis}]", 0) for axis in range(rank))
        self.facts[value] = Fact(op.fact(0).dtype, shape)

    def assume(self, sizes: Mapping[expr.Atom, int], values: Iterable[ir.Value]) -> None:
        """Fix some dimensions, in the facts of `values` and in all that are inferred from now on."""
        self.dims.relations.update(sizes)
        for value in values:
            fact = self.facts[value]
            shape = None if fact.shape is None else tuple(map(self.dims.resolve, fact.shape))
            self.facts[value] = self._resolved(replace(fact, shape=shape))

    def _check_types(self, op: Op) -> None:
        node = op.node
        schema = schema_of(node.domain, node.op_type, self.model.opset_imports.get(node.domain, 1))
        if schema and (fault := schema.type_fault([fact.dtype if fact else None for fact in op.inputs])):
            raise ModelError(f"{node.op_type} node {node.name!r} is not valid: {fault}")

    def _resolved(self, fact: Fact) -> Fact:
        """Apply the relations to the contents, as exporters write clamps and related symbols into those too."""
        if not self.dims.relations or fact.dtype is None or fact.contents is None or fact.contents.dtype != object:
            return fact
        resolve_each = np.frompyfunc(self.dims.resolve, 1, 1)
        return replace(fact, contents=tidy(resolve_each(fact.contents), fact.dtype))

    def shape(self, value: ir.Value) -> expr.Shape:
        shape = self.facts[value].shape
        if shape is None:
            raise Unknown
        return shape

    def unresolved(self) -> list[ir.Value]:
        """The values whose shapes are not functions of the inputs' dimensions."""
        results = [value for node in self.model.graph for value in node.outputs if value.name]
        tensors = [value for value in results if self.facts[value].items is None]
        return [value for value in tensors if not is_resolved(self.facts[value].shape)]

    def of_bodies(self, node: ir.Node) -> dict[ir.Graph, Analysis]:
        """The analyses of the bodies that a control flow node can run. Raises `Unknown` if there are none."""
        analyses = {}

        def analyze(body: ir.Graph, inputs: Sequence[Fact], sizes: Mapping[expr.Atom, int] | None = None) -> Analysis:
            analyses[body] = self._of_body(body, inputs, sizes)
            return analyses[body]

        try:
            BODY_RULES[op_name(node)](self.op(node), analyze, self.facts)
        except (ModelError, Mismatch, KeyError):
            raise Unknown from None
        return analyses

    def _from_attributes(self, op: Op) -> list[Fact] | None:
        """The facts that follow from the tensor in a Constant, from a sequence, or from a control flow op's bodies."""
        node = op.node
        if node.op_type == "Constant":
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            return None if tensor is None else [constant_fact(tensor)]
        name = op_name(node)
        try:
            if name in SEQUENCE_RULES:
                found = SEQUENCE_RULES[name](op)
            elif name in BODY_RULES:
                found = BODY_RULES[name](op, self._of_body, self.facts)
            else:
                return None
        except (Unknown, ModelError, KeyError):  # a body that cannot take these shapes may be one that never runs
            return None
        pairs = zip(found, self._fallback(op), strict=False)
        return [fallback if fact.shape is None and fact.items is None else fact for fact, fallback in pairs]

    def _of_body(
        self, body: ir.Graph, inputs: Sequence[Fact], sizes: Mapping[expr.Atom, int] | None = None
    ) -> Analysis:
        """What a body requires holds only while it runs, so it relates no symbols outside."""
        facts = self.facts | initializer_facts(body) | dict(zip(body.inputs, inputs, strict=True))
        inner = Analysis(self.model, facts, self.dims.fork(), self.rules)
        if sizes:
            inner.assume(sizes, {value for node in body for value in operands(node)} & self.facts.keys())
        for node in body:
            inner.add(node)
        return inner

    def _fallback(self, op: Op) -> list[Fact]:
        input_dims = [dim for value in self.model.graph.inputs for dim in self.facts[value].shape or ()]
        return fallback_facts(op, self.model.opset_imports, input_dims)


def infer_shapes(model: ir.Model, rules: Rules, fold: Folder | None = None) -> Analysis:
    """Infer everything. A Reshape whose rule does not hold for an empty cache gets unresolved dimensions."""
    analysis = _infer(model, rules, fold, Dims())
    irregular = _irregular_reshapes(analysis)
    return _infer(model, rules, fold, Dims(), irregular) if irregular else analysis


def _irregular_reshapes(analysis: Analysis) -> set[ir.Node]:
    """Those that give another shape in a first call than their rule does, as a computed size of 0 copies the input's.

    There are none if the graph fails in a first call anyway, as most do where that happens. Only numbers show that.
    """
    zeros: dict[expr.Atom, expr.Dim] = dict.fromkeys(analysis.dims.cache_lengths - analysis.dims.relations.keys(), 0)
    suspects = [node for node in analysis.model.graph if _reshapes_to_empty(analysis, node, zeros)]
    if not suspects:
        return set()
    shapes = [analysis.facts[value].shape or () for value in analysis.model.graph.inputs]
    symbols = expr.symbols(*(analysis.dims.resolve(dim) for shape in shapes for dim in shape))
    dims = analysis.dims.fork()
    dims.relations.update(dict.fromkeys(symbols, _EXAMPLE_SIZE) | zeros)
    try:
        first_call = _infer(analysis.model, analysis.rules, analysis.fold, dims)
    except (ModelError, ZeroDivisionError):
        return set()

    def agrees(value: ir.Value) -> bool:
        found = first_call.facts[value].shape
        if found is None or not is_resolved(found):
            return True
        try:
            return found == tuple(map(dims.resolve, analysis.shape(value)))
        except ZeroDivisionError:
            return False

    return {node for node in suspects if not agrees(node.outputs[0])}


def _reshapes_to_empty(analysis: Analysis, node: ir.Node, zeros: Mapping[expr.Atom, expr.Dim]) -> bool:
    if op_name(node) != "Reshape":
        return False
    try:
        return any(expr.substitute(dim, zeros) == 0 for dim in analysis.facts[node.outputs[0]].shape or ())
    except ZeroDivisionError:
        return True


def _infer(
    model: ir.Model, rules: Rules, fold: Folder | None, dims: Dims, unresolved: Collection[ir.Node] = ()
) -> Analysis:
    """Infer everything, again after each round that finds input dimensions to be related."""
    constants = initializer_facts(model.graph)
    inputs = sorted((value for value in model.graph.inputs if value not in constants), key=_is_float)
    declared = _input_dims(inputs)
    nonempty = _nonempty_dims(declared)

    def to_dim(dim: int | str) -> expr.Dim:
        if isinstance(dim, int):
            return dim
        return dims.symbol(dim, low=1 if dim in nonempty else 0)

    lengths = [expr.symbols(*map(to_dim, declared[value])) for value in inputs]
    dims.token_lengths = lengths[0] if lengths else set()
    dims.cache_lengths = {symbol for symbols in lengths for symbol in symbols if symbol.low == 0}
    for _ in range(_MAX_ROUNDS):
        relations_before = len(dims.relations)
        analysis = Analysis(model, dict(constants), dims, rules, fold)
        for value in inputs:
            shape = None if value.shape is None else tuple(map(to_dim, declared[value]))
            analysis.facts[value] = Fact(value.dtype, shape)
        for node in model.graph:
            if node in unresolved:
                analysis.add_unresolved(node)
            else:
                analysis.add(node)
        if len(dims.relations) == relations_before:
            break
    return analysis


def _input_dims(inputs: Sequence[ir.Value]) -> dict[ir.Value, list[int | str]]:
    """Each input's dimensions, as sizes and the names of symbols.

    Nothing enforces a declared name, and exports do call the tokens, the mask and the past all "sequence". So a length
    of an integer input is a symbol of its own, and only the ops relate it to others.
    """
    owners: dict[str, ir.Value | None] = {}  # the first to use each name; None for batch axes and the float inputs

    def rename(value: ir.Value, axis: int, dim: int | str) -> int | str:
        if isinstance(dim, int):
            return dim
        owner = None if axis == 0 or _is_float(value) else value
        if owners.setdefault(dim, owner) is owner:
            return dim
        return f"{dim} of {owner.name if owner else 'the floats'}"

    return {value: [rename(value, axis, dim) for axis, dim in enumerate(declared_dims(value))] for value in inputs}


def _nonempty_dims(declared: Mapping[ir.Value, list[int | str]]) -> set[int | str]:
    """A cache starts empty. The batch, the first input, and tokens, masks and positions never are."""
    nonempty: set[int | str] = set()
    for index, (value, dims) in enumerate(declared.items()):
        may_be_cache = index > 0 and _may_be_cache(value)
        nonempty.update(dims[:1] if may_be_cache else dims)
    return nonempty


def _may_be_cache(value: ir.Value) -> bool:
    """Floats, quantized keys and values, and whatever an output extends."""
    if _is_float(value) or value.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
        return True
    joins = [node for node, slot in value.uses() if node.op_type == "Concat" and slot == 0]
    return any(node.outputs[0].is_graph_output() for node in joins)


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
