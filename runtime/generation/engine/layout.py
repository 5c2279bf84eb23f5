"""The kinds of state that a model carries from one call to the next, and how an engine keeps each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from runtime.generation.lowering import StateKey
from runtime.graph import expr
from runtime.graph.facts import MICROSOFT, Unknown, op_name
from runtime.graph.interface import PAST, Interface, Port, lengths, port_shape
from runtime.graph.views import with_axis
from runtime.ops import gqa
from runtime.plan.ir.graph import Graph

PAGE_TOKENS = {"cuda": 128, "webgpu": 16, "cpu": 16}
_PAST_AND_PRESENT = ((gqa.Slot.PAST_KEY, 1), (gqa.Slot.PAST_VALUE, 2))


@dataclass(frozen=True, kw_only=True)
class PagedState:
    """It gains a row for each token, and its rows never change. So requests can share its pages."""

    key: StateKey
    dtype: ir.DataType
    page_shape: tuple[int, ...]
    axis: int  # of the tokens
    window: int | None  # only so many of the latest rows are ever read

    @property
    def count(self) -> int:
        return math.prod(self.page_shape)


@dataclass(frozen=True, kw_only=True)
class SlotState:
    """Any other state. Each running request has room for all of it, and it can only be reused from a snapshot."""

    key: StateKey
    dtype: ir.DataType
    count: int


@dataclass(frozen=True, kw_only=True)
class StateLayout:
    page_tokens: int
    context: int
    paged: tuple[PagedState, ...]
    slotted: tuple[SlotState, ...]

    @cached_property
    def windows(self) -> list[int | None]:
        """That of each group of pages, the widest first. Without paged state one group still counts the tokens."""
        windows = {state.window for state in self.paged} or {None}
        return sorted(windows, key=lambda window: -(window or math.inf))

    @property
    def pages_per_request(self) -> int:
        return -(-self.context // self.page_tokens)

    def group_of(self, state: PagedState) -> int:
        return self.windows.index(state.window)


def state_layout(graph: Graph, interface: Interface, *, context: int, page_tokens: int, slides: bool) -> StateLayout:
    """Without `slides`, windowed layers keep all of their tokens."""
    paged = []
    slotted = []
    for state, successor, port in _states(graph, interface):
        whole = _in_slot(state, port, context)
        axis = _appended_axis(graph, state, successor, port)
        if axis is None:
            slotted.append(whole)
            continue
        window = _window(graph, state, successor) if slides else None
        if window is not None and window >= context:
            window = None
        page_shape = expr.fixed(with_axis(port_shape(port, lengths(1, 0, context)), axis, page_tokens))
        paged.append(PagedState(key=whole.key, dtype=whole.dtype, page_shape=page_shape, axis=axis, window=window))
    return StateLayout(page_tokens=page_tokens, context=context, paged=tuple(paged), slotted=tuple(slotted))


def whole_context_layout(graph: Graph, interface: Interface, context: int) -> StateLayout:
    """All state is in slots, where a kernel finds it without a page table."""
    slotted = tuple(_in_slot(state, port, context) for state, _, port in _states(graph, interface))
    return StateLayout(page_tokens=context, context=context, paged=(), slotted=slotted)


def _in_slot(state: ir.Value, port: Port, context: int) -> SlotState:
    assert state.dtype is not None
    count = math.prod(port_shape(port, lengths(1, 0, context)))
    return SlotState(key=StateKey(state.name or "", port.grows), dtype=state.dtype, count=count)


def _states(graph: Graph, interface: Interface) -> Iterator[tuple[ir.Value, ir.Value, Port]]:
    outputs = {value.name: value for value in graph.outputs}
    for value in graph.model.graph.inputs:
        if value.name in interface.state:
            port = interface.inputs[value.name]
            yield value, outputs[port.output], port


def _appended_axis(graph: Graph, state: ir.Value, successor: ir.Value, port: Port) -> int | None:
    """The axis of the tokens, if the next state is this one with the new tokens' rows after it."""
    growing = [dim for dim in port.shape if isinstance(dim, str) and PAST in dim]
    node = successor.producer()
    if growing != [PAST] or node is None or 0 in port.shape:
        return None
    is_joined = op_name(node) == "Concat" and node.inputs[0] is state
    return port.shape.index(PAST) if is_joined or _attention(graph, state, successor) else None


def _attention(graph: Graph, state: ir.Value, successor: ir.Value) -> gqa.Geometry | None:
    """That of the GroupQueryAttention which appends to this KV cache, if one does."""
    node = successor.producer()
    if node is None or op_name(node) != f"{MICROSOFT}.{gqa.OP_TYPE}":
        return None
    if not any(successor.index() == present and node.inputs[past] is state for past, present in _PAST_AND_PRESENT):
        return None
    try:
        geometry = gqa.geometry_of(graph.analysis.op(node))
    except Unknown:
        return None
    return None if geometry.evicts else geometry


def _window(graph: Graph, state: ir.Value, successor: ir.Value) -> int | None:
    """That of the attention, if nothing else reads its KV cache."""
    geometry = _attention(graph, state, successor)
    if geometry is None or geometry.qk_output or graph.uses[state] != 1 or graph.uses[successor] != 1:
        return None
    return geometry.window
