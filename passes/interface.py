"""Derive what a model's inputs and outputs are for from its dataflow. Names only break ties."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from typing import Any

import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph import expr
from runtime.graph.expr import Call, Dim
from runtime.graph.facts import op_name
from runtime.graph.inference import Analysis, declared_dims
from runtime.graph.interface import BATCH, PAST, ROLES, SEQUENCE, TOTAL, Interface, Port, blocks_of_past
from runtime.graph.views import VIEWS
from runtime.graph.walk import ancestors, operands, subgraphs
from runtime.ops import dsa
from runtime.ops.gqa import OP_TYPE, Slot

_PAST_SLOTS = {OP_TYPE: Slot.PAST_KEY, dsa.OP_TYPE: dsa.Slot.PAST_KEY, "Attention": 4, "MultiHeadAttention": 6}
_MIXING = ("MatMul", "Gemm", "MatMulNBits", "Softmax", *_PAST_SLOTS)
_LOOKUPS = ("Gather", "GatherBlockQuantized")
_QUANTIZED = (ir.DataType.INT8, ir.DataType.UINT8)
_SEGMENT_ROWS = 16
_STATE_SEARCH = 4096  # values between a state's output and its input


def describe(analysis: Analysis, roles: Mapping[str, str]) -> Interface:
    """`roles` overrides what is derived: a role, or `state:OUTPUT`, for each input that it names."""
    graph = analysis.model.graph
    _check_roles(graph, roles)
    state = {name: role.partition(":")[2] for name, role in roles.items() if role.startswith("state:")}
    state |= _pair_state(analysis, [v for v in graph.inputs if v.name not in roles], state.values())
    results = [value for value in graph.outputs if value.name not in state.values()]
    logits = _logits(analysis, results)
    width = (analysis.facts[logits].shape or (None,))[-1] if logits else None
    others = [value for value in graph.inputs if value.name not in state]
    tables = {value: _table_rows(analysis, value) for value in others}
    found = {v: roles.get(v.name or "") for v in others}
    if "tokens" not in found.values() and (lookups := [v for v in others if tables[v] and not found[v]]):
        found[max(lookups, key=lambda v: (tables[v] == width, "pos" not in (v.name or "").lower(), tables[v]))] = (
            "tokens"
        )
    purposes = {value: found[value] or _role(analysis, value, tables[value]) for value in others}
    purposes |= {value: "state" for value in graph.inputs if value.name in state}

    ports: dict[str, Port] = {}
    symbols: dict[str, str] = {}
    for value in graph.inputs:
        name = value.name or ""
        ports[name] = Port(purposes[value], _port_shape(analysis, value, purposes[value], state), state.get(name))
        pairs = zip(declared_dims(value), ports[name].shape, strict=False)
        symbols |= {dim: str(meaning) for dim, meaning in pairs if isinstance(dim, str) and meaning is not None}
    vocabulary = next((tables[value] for value in others if purposes[value] == "tokens"), None)
    limit = _context_limit(analysis, purposes, tables)
    return Interface(ports, logits.name if logits else None, vocabulary, limit, symbols=symbols)


def _check_roles(graph: ir.Graph, roles: Mapping[str, str]) -> None:
    inputs, outputs = [value.name for value in graph.inputs], [f"state:{value.name}" for value in graph.outputs]
    for name, role in roles.items():
        if name not in inputs:
            raise FeedError(f"a role is given for {name!r}, but the inputs are {', '.join(map(str, inputs[:8]))}")
        if role not in ROLES and role not in outputs:
            raise FeedError(f"{role!r} is not a role; use {', '.join(ROLES)} or state:OUTPUT_NAME")


def _carried_from(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None or node.op_type in ("Shape", "Size"):
        return []
    if op_name(node) == "If":
        return [branch.outputs[value.index() or 0] for branch in subgraphs(node)]
    if node.op_type in _PAST_SLOTS and value.index() in (1, 2):
        slot = _PAST_SLOTS[node.op_type] + (value.index() or 0) - 1
        return [past for past in node.inputs[slot : slot + 1] if past is not None]
    return operands(node)


def _may_follow(analysis: Analysis, past: ir.Value, present: ir.Value) -> bool:
    old, new = analysis.facts[past], analysis.facts[present]
    if old.dtype != new.dtype or old.shape is None:
        return False
    if new.shape is None:
        return True
    fixed = [(a, b) for a, b in zip(old.shape, new.shape, strict=False) if isinstance(a, int) and isinstance(b, int)]
    return len(old.shape) == len(new.shape) and sum(a != b for a, b in fixed) == 0


def _pair_state(analysis: Analysis, inputs: list[ir.Value], taken: Iterable[str]) -> dict[str, str]:
    """Each output is the next value of the nearest input that it is computed from and whose shape it can have."""
    graph = analysis.model.graph
    if not any(_table_rows(analysis, value) for value in graph.inputs):
        inputs = inputs[1:]  # without token ids, the first input holds the activations
    counters = {v for v in inputs if analysis.facts[v].shape in ((), (1,))}  # such as the number of tokens so far
    types = {v: dtype for v in inputs if (dtype := analysis.facts[v].dtype) is not None}
    free = {v for v, dtype in types.items() if dtype.is_floating_point() or dtype in _QUANTIZED} | counters
    offers = []
    for present in (value for value in graph.outputs if value.name not in set(taken)):
        near = zip(range(_STATE_SEARCH), ancestors(present, _carried_from), strict=False)
        found = ((steps, past) for steps, past in near if past in free and _may_follow(analysis, past, present))
        for _, (steps, past) in zip(range(2), found, strict=False):
            likeness = SequenceMatcher(None, past.name or "", present.name or "").ratio()
            offers.append((steps // 4, -likeness, past.name or "", present.name or ""))
            if steps < 8:
                break
    pairs: dict[str, str] = {}
    claimed = set()
    for *_, past_name, present_name in sorted(offers):
        if past_name not in pairs and present_name not in claimed:
            pairs[past_name] = present_name
            claimed.add(present_name)
    return pairs


def _logits(analysis: Analysis, results: list[ir.Value]) -> ir.Value | None:
    """The output of rank 2 or 3 that is as wide as an embedding table is long, or else the widest."""
    rows = {_table_rows(analysis, value) for value in analysis.model.graph.inputs}

    def rank(value: ir.Value) -> tuple[bool, bool, int]:
        width = (analysis.facts[value].shape or (0,))[-1]
        return width in rows, "logit" in (value.name or ""), width if isinstance(width, int) else 0

    return max((v for v in results if len(analysis.facts[v].shape or (0, 0, 0)) in (2, 3)), key=rank, default=None)


def _readers(value: ir.Value, stop: Iterable[str]) -> list[tuple[ir.Node, int]]:
    """The uses of `value` and of what is computed from it, up to the ops in `stop`."""
    ends = {*stop, "Shape", "Size"}

    def later(current: ir.Value) -> list[ir.Value]:
        return [out for user in current.consumers() if user.op_type not in ends for out in user.outputs]

    return [(use.node, use.idx) for current in ancestors(value, later) for use in current.uses()]


def _table_rows(analysis: Analysis, value: ir.Value) -> int | None:
    """The rows of the weight table that `value` indexes, directly or with an offset."""

    def later(current: ir.Value) -> list[ir.Value]:
        passing = (*VIEWS, "Cast", "Add", "Where", "Clip")
        return [
            use.node.outputs[0]
            for use in current.uses()
            if use.node.op_type in passing and (use.idx == 0 or use.node.op_type in ("Add", "Where"))
        ]

    dtype = analysis.facts[value].dtype
    if dtype is None or not dtype.is_integer():
        return None
    for current in ancestors(value, later):
        for node, slot in current.uses():
            table = node.inputs[0]
            if slot == 1 and node.op_type in _LOOKUPS and table is not None and table.is_initializer():
                shape = analysis.shape(table)
                if len(shape) > 1 and isinstance(shape[0], int):
                    return shape[0]
    return None


def _role(analysis: Analysis, value: ir.Value, rows: int | None) -> str:
    fact, name = analysis.facts[value], (value.name or "").lower()
    if fact.shape is None or fact.dtype is None:
        return "unknown"
    if fact.dtype.is_floating_point():
        return "mask" if len(fact.shape) == 2 and "mask" in name else "unknown"
    if fact.dtype == ir.DataType.BOOL and len(fact.shape) < 2:
        return "past_length" if _chooses_the_past(value) else "unknown"
    if len(fact.shape) < 2:
        return "past_length" if fact.shape in ((), (1,)) else "positions" if "pos" in name else "unknown"
    if rows is not None:
        return "segments" if rows <= _SEGMENT_ROWS and "pos" not in name else "positions"
    uses = _readers(value, ("CumSum", "ReduceSum", "Softmax", "Gemm", "Cos", "Sin", *_PAST_SLOTS))
    turns = any(
        node.op_type in ("Cos", "Sin")
        or "RotaryEmbedding" in node.op_type
        or (node.op_type, slot) == (OP_TYPE, Slot.POSITIONS)
        for node, slot in uses
    )
    if "mask" not in name and (turns or "pos" in name):
        return "positions"
    if len(fact.shape) != 2:
        return "unknown"
    reaches = any(node.op_type in ("Softmax", *_PAST_SLOTS) for node, _ in _readers(value, _MIXING))
    rivals = [v for v in analysis.model.graph.inputs if v is not value and "mask" in (v.name or "").lower()]
    return "mask" if "mask" in name or (reaches and not rivals) else "unknown"


def _chooses_the_past(flag: ir.Value) -> bool:
    """Whether it is a merged decoder's switch: true takes the branch that reads more inputs."""

    def inputs_of(node: ir.Node, side: str) -> int:
        read = {value for inner in node.attributes[side].as_graph() for value in operands(inner)}
        return sum(value.is_graph_input() for value in read)

    return all(
        op_name(n) == "If" and inputs_of(n, "then_branch") > inputs_of(n, "else_branch") for n in flag.consumers()
    )


def _growth(analysis: Analysis, output: str, axis: int) -> str:
    """A cache has a slot for each token, unless its next length is the tokens so far divided by something."""
    shape = next(analysis.facts[value].shape for value in analysis.model.graph.outputs if value.name == output)
    atom = expr.as_atom(shape[axis]) if shape and axis < len(shape) else None
    if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.args[1], int):
        return blocks_of_past(atom.args[1], expr.terms(atom.args[0]).get((), 0))
    return PAST


def _window_of(cache: ir.Value) -> int | None:
    """The rows of a cache that its attention evicts from. The window is the one size that every runtime takes."""
    users = (user.attributes for user in cache.consumers() if user.attributes.get_int("sliding_window_cache"))
    return next((attributes.get_int("local_window_size") for attributes in users), None)


def _port_shape(
    analysis: Analysis, value: ir.Value, role: str, state: Mapping[str, str]
) -> tuple[int | str | None, ...]:
    shape = analysis.facts[value].shape or ()
    meanings: list[Any] = [BATCH, *[None] * len(shape)][: len(shape)]
    if role in ("tokens", "positions", "segments"):
        meanings = [*meanings, BATCH, SEQUENCE][-len(shape) :] if len(shape) > 1 else [SEQUENCE] * len(shape)
    elif role == "mask":
        meanings = [BATCH, TOTAL if state else SEQUENCE, *[None] * len(shape)][: len(shape)]
    elif role == "state":
        dynamic = [axis for axis, dim in enumerate(shape) if axis and not isinstance(dim, int)]
        if len(dynamic) == 1:
            meanings[dynamic[0]] = _window_of(value) or _growth(analysis, state[value.name or ""], dynamic[0])
    if shape and not isinstance(shape[0], int) and expr.as_atom(shape[0]) is None:
        meanings[0] = None
    return tuple(dim if isinstance(dim, int) else meaning for dim, meaning in zip(shape, meanings, strict=True))


def _context_limit(
    analysis: Analysis, roles: Mapping[ir.Value, str], tables: Mapping[ir.Value, int | None]
) -> int | None:
    limits: list[Dim | None] = [tables[value] for value, role in roles.items() if role == "positions"]
    limits += [analysis.shape(value)[-1] for value, role in roles.items() if role == "mask"]
    limits += [arg for atom in analysis.dims.relations if isinstance(atom, Call) for arg in atom.args]
    for node in analysis.model.graph:
        table = node.inputs[Slot.COS] if op_name(node).endswith(OP_TYPE) and len(node.inputs) > Slot.COS else None
        if table is not None and table.is_initializer():
            limits.append(analysis.shape(table)[0])
    return min((limit for limit in limits if isinstance(limit, int)), default=None)
