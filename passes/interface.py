"""Derive what a model's inputs and outputs are for from its dataflow."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from passes.roles import name_has, role_of, table_rows
from passes.state_pairs import pair_state
from runtime.errors import FeedError
from runtime.graph import expr
from runtime.graph.expr import Call, Dim
from runtime.graph.inference import Analysis, declared_dims
from runtime.graph.interface import BATCH, PAST, ROLES, SEQUENCE, TOTAL, Interface, Port, blocks_of_past
from runtime.ops import dsa
from runtime.ops.gqa import OP_TYPE, Slot

_STATE = "state:"  # in a role that a user gives, followed by the output's name
_MAX_LISTED_NAMES = 8

Tables = Mapping[ir.Value, int | None]  # for each input, the rows of the weight table that it indexes


def describe(analysis: Analysis, given: Mapping[str, str]) -> Interface:
    """`given` overrides what is derived: a role, or `state:OUTPUT`, for each input that it names."""
    graph = analysis.model.graph
    _check_roles(graph, given)
    tables = {value: table_rows(analysis, value) for value in graph.inputs}
    state = _state(analysis, given, tables)
    logits = _logits(analysis, [value for value in graph.outputs if value.name not in state.values()], tables)
    roles = _roles(analysis, {**given, **dict.fromkeys(state, "state")}, tables, logits)

    ports: dict[str, Port] = {}
    symbols: dict[str, str] = {}
    for value, role in roles.items():
        name = value.name or ""
        ports[name] = Port(role, _port_shape(analysis, value, role, state), state.get(name))
        for dim, meaning in zip(declared_dims(value), ports[name].shape, strict=False):
            if isinstance(dim, str) and meaning is not None:
                symbols[dim] = str(meaning)
    return Interface(
        ports,
        logits=logits.name if logits else None,
        vocabulary=next((tables[value] for value, role in roles.items() if role == "tokens"), None),
        max_context=_context_limit(analysis, roles, tables),
        symbols=symbols,
    )


def _check_roles(graph: ir.Graph, given: Mapping[str, str]) -> None:
    inputs = [value.name or "" for value in graph.inputs]
    state_roles = [f"{_STATE}{value.name}" for value in graph.outputs]
    for name, role in given.items():
        if name not in inputs:
            raise FeedError(f"a role is given for {name!r}, but the inputs are {', '.join(inputs[:_MAX_LISTED_NAMES])}")
        if role not in ROLES and role not in state_roles:
            raise FeedError(f"{role!r} is not a role; use {', '.join(ROLES)} or state:OUTPUT_NAME")


def _state(analysis: Analysis, given: Mapping[str, str], tables: Tables) -> dict[str, str]:
    """For each state input, the output that feeds it."""
    state = {name: role.removeprefix(_STATE) for name, role in given.items() if role.startswith(_STATE)}
    undecided = [value for value in analysis.model.graph.inputs if value.name not in given]
    if not any(tables.values()):
        undecided = undecided[1:]  # without token ids, the first input holds the activations
    return state | pair_state(analysis, undecided, set(state.values()))


def _logits(analysis: Analysis, results: list[ir.Value], tables: Tables) -> ir.Value | None:
    """The output of rank 2 or 3 that is as wide as an embedding table is long, or else the widest."""

    def preference(value: ir.Value) -> tuple[bool, bool, int]:
        width = _width(analysis, value)
        return width in tables.values(), "logit" in (value.name or ""), width

    shapes = {value: analysis.facts[value].shape for value in results}
    candidates = [value for value, shape in shapes.items() if not shape or len(shape) in (2, 3)]
    return max(candidates, key=preference, default=None)


def _width(analysis: Analysis, value: ir.Value) -> int:
    """The size of the last axis, or 0 if that is not fixed."""
    shape = analysis.facts[value].shape
    return shape[-1] if shape and isinstance(shape[-1], int) else 0


def _roles(
    analysis: Analysis, known: Mapping[str, str], tables: Tables, logits: ir.Value | None
) -> dict[ir.Value, str]:
    """The token ids are the input that indexes the table most like a vocabulary."""
    roles = {value: known.get(value.name or "") for value in analysis.model.graph.inputs}
    lookups = {value: rows for value, rows in tables.items() if rows and not roles[value]}
    if lookups and "tokens" not in roles.values():
        width = _width(analysis, logits) if logits else 0
        tokens = max(lookups, key=lambda value: (lookups[value] == width, not name_has(value, "pos"), lookups[value]))
        roles[tokens] = "tokens"
    return {value: role or role_of(analysis, value, tables[value]) for value, role in roles.items()}


def _port_shape(
    analysis: Analysis, value: ir.Value, role: str, state: Mapping[str, str]
) -> tuple[int | str | None, ...]:
    shape = analysis.facts[value].shape or ()
    last = len(shape) - 1
    meanings: dict[int, int | str] = {0: BATCH}
    if role in ("tokens", "positions", "segments"):
        meanings |= {last - 1: BATCH, last: SEQUENCE}
    elif role == "mask":
        meanings[1] = TOTAL if state else SEQUENCE
    elif role == "state":
        dynamic = [axis for axis, dim in enumerate(shape) if axis and not isinstance(dim, int)]
        if len(dynamic) == 1 and not _has_fixed_capacity(value, state[value.name or ""]):
            meanings[dynamic[0]] = _window_of(value) or _growth(analysis, state[value.name or ""], dynamic[0])
    if shape and expr.as_atom(shape[0]) is None:  # such as the batch times the heads
        del meanings[0]
    return tuple(dim if isinstance(dim, int) else meanings.get(axis) for axis, dim in enumerate(shape))


def _growth(analysis: Analysis, output: str, axis: int) -> str:
    """A cache has a slot for each token, unless its next length is the tokens so far divided by something."""
    shape = next(analysis.facts[value].shape for value in analysis.model.graph.outputs if value.name == output)
    atom = expr.as_atom(shape[axis]) if shape and axis < len(shape) else None
    if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.args[1], int):
        return blocks_of_past(atom.args[1], expr.terms(atom.args[0]).get((), 0))
    return PAST


def _has_fixed_capacity(cache: ir.Value, output: str) -> bool:
    """Whether a DynamicSparseAttention updates it. That cache never grows, so it cannot start empty."""
    users = (node for node in cache.consumers() if node.op_type == dsa.OP_TYPE)
    return any(value.name == output for node in users for value in node.outputs[1:])


def _window_of(cache: ir.Value) -> int | None:
    """The rows of a cache that its attention evicts from. The window is the one size that every runtime takes."""
    users = (user.attributes for user in cache.consumers() if user.attributes.get_int("sliding_window_cache"))
    return next((attributes.get_int("local_window_size") for attributes in users), None)


def _context_limit(analysis: Analysis, roles: Mapping[ir.Value, str], tables: Tables) -> int | None:
    """The shortest of the position tables, the static masks and caches, and the tables that are sliced by length."""
    limits: list[Dim | None] = [tables[value] for value, role in roles.items() if role == "positions"]
    limits += [analysis.shape(value)[-1] for value, role in roles.items() if role == "mask"]
    clamps = [atom for atom in analysis.dims.relations if isinstance(atom, Call) and atom.function == "min"]
    limits += [arg for clamp in clamps for arg in clamp.args]
    for node in analysis.model.graph:
        table = node.inputs[Slot.COS] if node.op_type == OP_TYPE and len(node.inputs) > Slot.COS else None
        if table is not None and table.is_initializer():
            limits.append(analysis.shape(table)[0])
    for value in (value for value, role in roles.items() if role == "state"):
        if any(node.op_type == dsa.OP_TYPE and slot == dsa.Slot.PAST_KEY for node, slot in value.uses()):
            limits.append(analysis.shape(value)[2])
    return min((limit for limit in limits if isinstance(limit, int)), default=None)
