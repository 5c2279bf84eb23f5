"""What shape inference takes for granted about the inputs' dimensions, as requirements that a run can check.

It equates dimensions that have one name or that an op broadcasts, takes a slice to stay inside its table, and takes the
batch and the tokens not to be empty. Only what a rewrite can have relied on is required.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Symbol
from runtime.graph.facts import FUSED_OP_TYPES, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.interface import SEQUENCE, Interface
from runtime.graph.requirements import Requirement, Size, Switch, evaluate
from runtime.graph.walk import cone, operands, subgraphs

Dimension: TypeAlias = tuple[str, int]  # an input's name, and an axis

_PER_TOKEN_ROLES = ("positions", "segments", "mask")
_ALONG_AN_AXIS = ("CumSum", "Trilu")  # which keep a shape, but do not treat repeated rows alike
_SIZE_OPS = ("Shape", "Size")
_OPS_WITH_FIXED_SHAPES = (*FUSED_OP_TYPES, "MultiHeadAttention")  # which broadcast less than the nodes they replace


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """Those of one analysis."""

    groups: list[list[Dimension]]  # of dimensions that are taken to be equal
    relations: list[Requirement]  # all other equations and bounds
    nonempty: list[Dimension]
    used: frozenset[Dimension]  # those on which shape arithmetic or a fused op rests
    repeatable: frozenset[Dimension]  # where 1 means the same as that many equal rows, unless it is read as a number
    measured: frozenset[str]  # the inputs whose sizes are read as numbers
    branches: dict[Switch, frozenset[str]]  # of a merged decoder: the inputs that a run of each reads


class Sizes:
    """Writes the symbols of an analysis as dimensions of the inputs."""

    def __init__(self, analysis: Analysis) -> None:
        self._resolve = analysis.dims.resolve
        self.dims: dict[Dimension, Dim] = {}
        self.holders: dict[Atom, list[Dimension]] = defaultdict(list)  # the dimensions that are just that symbol
        for value in analysis.model.graph.inputs:
            for axis, dim in enumerate(analysis.facts[value].shape or ()):
                self.dims[value.name or "", axis] = self._resolve(dim)
        for dimension, dim in self.dims.items():
            if isinstance(atom := expr.as_atom(dim), Symbol):
                self.holders[atom].append(dimension)

    def of(self, dim: Dim) -> Size:
        """Raises `Unknown` if the inputs' shapes do not give it."""
        terms = sorted(expr.terms(self._resolve(dim)).items(), key=lambda term: (not term[0], term[0]))
        products = []
        for monomial, coefficient in terms:
            factors: list[Size] = [self._of_atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.insert(0, coefficient)
            products.append(reduce(lambda left, right: ("*", left, right), factors))
        return reduce(lambda left, right: ("+", left, right), products)

    def _of_atom(self, atom: Atom) -> Size:
        if isinstance(atom, Call):
            return (atom.function, *map(self.of, atom.args))
        if atom not in self.holders:
            raise Unknown
        return self.holders[atom][0]

    def dim(self, size: Size | None) -> Dim:
        """The inverse of `of`."""
        return evaluate(size, lambda name, axis: self.dims[name, axis])

    def at_least(self, larger: Dim, smaller: Dim) -> list[Requirement]:
        """The bound, unless it always holds or cannot be written."""
        if expr.nonnegative(self._resolve(larger - smaller)):
            return []
        try:
            return [Requirement("at_least", size=self.of(larger), other=self.of(smaller))]
        except Unknown:
            return []


def assumptions_of(analysis: Analysis) -> Assumptions:
    sizes = Sizes(analysis)
    repeatable, measured = _repeatable(analysis, sizes)
    return Assumptions(
        groups=list(sizes.holders.values()),
        relations=list(_relations(analysis, sizes)),
        nonempty=[holder for atom, holders in sizes.holders.items() if _is_nonempty(atom) for holder in holders],
        used=_used(analysis, sizes),
        repeatable=repeatable,
        measured=measured,
        branches=_inputs_by_branch(analysis.model.graph),
    )


def _inputs_by_branch(graph: ir.Graph) -> dict[Switch, frozenset[str]]:
    """Empty unless an If tests an input. Callers feed dummies for what the branch that they choose does not read."""
    for node in graph:
        switch = node.inputs[0] if op_name(node) == "If" else None
        if switch is None or not switch.is_graph_input() or switch.is_initializer():
            continue
        outside = [*graph.outputs, *(value for other in graph if other is not node for value in operands(other))]
        found = {}
        for chosen, attribute in ((True, "then_branch"), (False, "else_branch")):
            branch = node.attributes[attribute].as_graph()
            read = [*outside, *branch.outputs, *(value for inner in branch for value in operands(inner))]
            found[switch.name or "", chosen] = frozenset(value.name or "" for value in read)
        return found
    return {}


def _is_nonempty(atom: Atom) -> bool:
    return isinstance(atom, Symbol) and atom.low > 0


def _relations(analysis: Analysis, sizes: Sizes) -> Iterator[Requirement]:
    for dimension, dim in sizes.dims.items():
        is_compound = isinstance(dim, expr.Expr) and expr.as_atom(dim) not in sizes.holders
        if is_compound and sizes.holders.keys() >= expr.symbols(dim):
            yield Requirement("equal", size=dimension, other=sizes.of(dim))
    for atom, chosen in analysis.dims.relations.items():
        if isinstance(atom, Call):
            for side in atom.args:
                yield from sizes.at_least(side, chosen) if atom.function == "min" else sizes.at_least(chosen, side)


def _used(analysis: Analysis, sizes: Sizes) -> frozenset[Dimension]:
    """The dimensions that a computed shape or a fused op mentions, of the inputs that lead to such a node."""
    mentioned: set[Dim] = set()
    leads: list[ir.Value] = []
    for node in analysis.model.graph:
        inputs = operands(node)
        facts = [analysis.facts[value] for value in (*inputs, *node.outputs) if value in analysis.facts]
        dims = [
            dim for fact in facts if fact.constant is None and fact.contents is not None for dim in fact.contents.flat
        ]
        if any(inner.op_type in _OPS_WITH_FIXED_SHAPES for inner in (node, *_inner_nodes(node))):
            dims += [dim for fact in facts for dim in fact.shape or ()]
        if dims:
            mentioned.update(dims)
            leads += inputs
    symbols = expr.symbols(*map(analysis.dims.resolve, mentioned))
    sources = {value.name for value in cone(leads).sources}
    return frozenset(
        dimension for dimension, dim in sizes.dims.items() if dimension[0] in sources and expr.symbols(dim) & symbols
    )


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def _repeatable(analysis: Analysis, sizes: Sizes) -> tuple[frozenset[Dimension], frozenset[str]]:
    """Follow each input up to where it meets another. Until then, each op must carry its rows along."""
    graph = analysis.model.graph
    origins = {value: frozenset([value.name or ""]) for value in graph.inputs}
    symbols: dict[str, dict[Dimension, Dim]] = defaultdict(dict)  # by input, those that are still repeatable
    for atom, holders in sizes.holders.items():
        for holder in holders:
            symbols[holder[0]][holder] = expr.of_atom(atom)
    measured: set[str] = set()
    for node in graph:
        names = frozenset().union(*(origins.get(value, ()) for value in operands(node)))
        if node.op_type in _SIZE_OPS:
            measured |= names if len(names) == 1 else set()
            continue
        origins |= dict.fromkeys(node.outputs, frozenset(sorted(names)[:2]))
        if len(names) == 1:
            (name,) = names
            symbols[name] = {key: dim for key, dim in symbols[name].items() if _carries(analysis, node, dim)}
    for value in graph.outputs:
        if len(origins.get(value, ())) == 1:
            symbols.pop(min(origins[value]), None)
    return frozenset(dimension for each in symbols.values() for dimension in each), frozenset(measured)


def _carries(analysis: Analysis, node: ir.Node, symbol: Dim) -> bool:
    """Whether repeating the rows along an axis of this size only repeats those of the node's results."""
    has_rows = any(expr.mentions(analysis.facts[value].shape or (), symbol) for value in operands(node))
    if not has_rows or node.op_type in ("ReduceMax", "ReduceMin"):
        return True
    if node.op_type == "Pad" and all(user.op_type in FUSED_OP_TYPES for user in node.successors()):
        return True  # the spare rows of a rotary table
    for value in node.outputs:
        shape = analysis.facts[value].shape if value in analysis.facts else ()
        if shape is None:
            return False
        whole_axes = [axis for axis, dim in enumerate(shape) if expr.mentions([dim], symbol)]
        if not whole_axes or any(expr.divide(shape[axis], symbol)[1] != 0 for axis in whole_axes):
            return False
        if not _acts_along(analysis, node).isdisjoint(whole_axes):
            return False
    return True


def _acts_along(analysis: Analysis, node: ir.Node) -> set[int]:
    """The axes along which a node that keeps its input's shape may mix the elements."""
    op = analysis.op(node)
    if not op.has(0) or not op.fact(0).shape:
        return set()
    rank = len(op.shape())
    if node.op_type == "CumSum" and op.fact(1).constant is not None:
        return {op.axis(op.values(1)[0])}
    if node.op_type in _ALONG_AN_AXIS:
        return set(range(rank))
    if node.op_type.endswith(("Softmax", "Normalization")):
        return set(range(op.attr("axis", -1) % rank, rank))
    return set()


def requirements_of(stages: Sequence[Assumptions], interface: Interface) -> list[Requirement]:
    """`stages` are the assumptions of each analysis on which a rewrite rested. The first is of the original graph."""
    used = frozenset().union(*(stage.used for stage in stages))
    if not stages[0].branches:
        return _requirements(stages, interface, used)
    by_branch = {}
    for switch, names in stages[0].branches.items():
        found = _requirements(stages, interface, frozenset(each for each in used if each[0] in names))
        by_branch[switch] = [each for each in found if all(name in names for name, _ in each.dimensions())]
    common = set.intersection(*map(set, by_branch.values()))
    tagged = (
        each if each in common else replace(each, when=switch) for switch, found in by_branch.items() for each in found
    )
    return list(dict.fromkeys(tagged))


def _requirements(stages: Sequence[Assumptions], interface: Interface, used: frozenset[Dimension]) -> list[Requirement]:
    repeatable = _may_repeat(stages[0], interface)
    found = [Requirement("at_least", size=each, other=1) for each in stages[0].nonempty if each in used]
    for stage in stages:
        for group in stage.groups:
            found += _equalities([dimension for dimension in group if dimension in used], repeatable)
        found += [each for each in stage.relations if each.kind != "equal" or each.size in used]
    return list(dict.fromkeys(found))


def _may_repeat(original: Assumptions, interface: Interface) -> set[Dimension]:
    """Exporters measure positions and masks only to broadcast them."""
    per_token = {name for role in _PER_TOKEN_ROLES for name in interface.named(role)}
    excluded = original.measured - per_token
    if interface.named("tokens"):  # else no input is known to be state
        excluded |= interface.state.keys()
    return {(name, axis) for name, axis in original.repeatable if name not in excluded}


def _equalities(group: list[Dimension], repeatable: set[Dimension]) -> Iterator[Requirement]:
    if len(group) < 2:
        return
    anchors = [dimension for dimension in group if dimension not in repeatable][:1] or group
    for dimension in group:
        if dimension in repeatable:
            yield from (Requirement("broadcast", size=dimension, other=each) for each in anchors if each != dimension)
        if dimension != group[0]:
            yield Requirement("equal", size=dimension, other=group[0])


def requirements_at_load(analysis: Analysis) -> tuple[Requirement, ...]:
    """Those that the file records, or else, if an earlier release optimized it, those that its graph still shows."""
    try:
        interface = Interface.read_if_stored(analysis.model)
    except ModelError:  # such as after a user changed the inputs; only generation needs the description
        interface = Interface({})
    if interface is None:
        return ()
    if interface.requires is not None:
        return interface.requires
    assumptions = assumptions_of(analysis)
    per_token = _per_token_dimensions(analysis, interface)
    used = assumptions.used | set(per_token)
    return tuple(requirements_of([replace(assumptions, groups=[*assumptions.groups, per_token], used=used)], interface))


def _per_token_dimensions(analysis: Analysis, interface: Interface) -> list[Dimension]:
    """The lengths of the tokens and of the positions. Fusing removed the op that broadcast one against the other."""
    sizes = Sizes(analysis)
    fused = [node for node in analysis.model.graph if node.op_type in FUSED_OP_TYPES]
    shapes = [analysis.facts[value].shape or () for node in fused for value in operands(node)]
    factors = {atom for shape in shapes for dim in shape for monomial in expr.terms(dim) for atom in monomial}
    lengths = [(name, port.shape.index(SEQUENCE)) for name, port in interface.inputs.items() if SEQUENCE in port.shape]
    return [dimension for dimension in lengths if expr.as_atom(sizes.dims.get(dimension, 0)) in factors]
