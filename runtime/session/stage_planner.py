"""Planning the stages of a graph, and caching them so that later runs and iterations plan nothing."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import onnx_ir as ir

from runtime.errors import BackendError, KernelError
from runtime.execution.executable import Executable
from runtime.execution.memory import on_host
from runtime.execution.resident_state import ResidentState
from runtime.graph import expr
from runtime.graph.facts import Fact, Facts, op_name
from runtime.graph.walk import operands
from runtime.ops.routing import Target
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import STORABLE, Buffer, Unsupported
from runtime.plan.ir.tensor import from_buffer
from runtime.plan.planner import Planner
from runtime.session.fed_back import FedBack, Pairs, StateLowering, find_state, limits_with_room
from runtime.session.feed_pattern import FeedPattern, FeedRules
from runtime.session.feeds import INDEX_TYPES
from runtime.session.signature import Signature
from runtime.session.stage import Stage, StageOutput
from runtime.session.workspace import Values, Workspace

_CACHED_STAGES = 12  # for a graph that runs as one stage
_CACHED_STAGES_PER_START = 3  # more for each further node at which a stage starts
_MAX_SMALL_ELEMENTS = 64
_DTYPE = attrgetter("dtype")
_SHAPE = attrgetter("shape")
# The inputs that give lengths and positions. A body is planned for them as symbols, as they change with each iteration.
_LENGTH_INPUTS = {
    "ConstantOfShape": slice(0, 1),
    "Expand": slice(1, 2),
    "Pad": slice(1, 2),
    "Range": slice(0, 2),
    "Reshape": slice(1, 2),
    "Slice": slice(1, 3),
    "Split": slice(1, 2),
    "Tile": slice(1, 2),
}

SizedStage = tuple[Stage, dict[str, int]]  # with the sizes of its symbols in one run


@dataclass(frozen=True)
class _Segment:
    """The nodes that a stage may cover at most: from `start` up to the next one that the host drives."""

    start: int
    end: int
    operands: list[ir.Value]


@dataclass(frozen=True)
class _CacheEntry:
    key: Hashable  # the index of the first node, and the key of the signature
    pairs: Pairs
    stage: Stage
    pattern: FeedPattern | None  # for a stage that is a whole model


class StagePlanner:
    def __init__(
        self,
        graph: Graph,
        workspace: Workspace,
        *,
        host_driven: Collection[ir.Node],
        last_use: Mapping[ir.Value, int],
        rules: FeedRules | None,
    ) -> None:
        """No stage includes a `host_driven` node. `last_use` gives the index of the last node that reads a value.

        `rules` are given for a graph that takes a caller's feeds, and not for the body of a node that the host drives.
        """
        self._rules = rules
        self._graph = graph
        self._workspace = workspace
        self._host_driven = host_driven
        self._last_use = last_use
        self._segments: dict[int, _Segment] = {}
        self._cache: list[_CacheEntry] = []  # the least recently used comes first

    @property
    def executables(self) -> list[Executable]:
        return [entry.stage.executable for entry in self._cache]

    def recognise(self, feeds: Sequence[Any], pairs: Pairs) -> SizedStage | None:
        """A stage that is the whole graph and serves these arrays, which are in order but not yet checked."""
        dtypes = list(map(_DTYPE, feeds))
        shapes = tuple(map(_SHAPE, feeds))
        for index in reversed(range(len(self._cache))):
            entry = self._cache[index]
            sizes = entry.pattern.match(dtypes, shapes) if entry.pattern and entry.pairs == pairs else None
            if sizes is not None:
                self._cache.append(self._cache.pop(index))
                return entry.stage, sizes
        return None

    def stage_at(self, start: int, values: Values, horizon: int, pairs: Pairs = ()) -> SizedStage:
        """The stage that starts at the node of this index, and the sizes of its symbols for these values."""
        segment = self._segment(start)
        signature = self._signature(segment, values, horizon)
        key = (start, signature.key)
        stage = self._cached(key, pairs, signature.sizes, values)
        if stage is None:
            capacity = _CACHED_STAGES + _CACHED_STAGES_PER_START * (len(self._segments) - 1)
            del self._cache[:-capacity]
            if pairs and start == 0 and segment.end == len(self._graph.nodes):
                stage = self._plan_in_place(signature, pairs)
            stage = stage or self._plan_to_fit(segment, values, signature)
            pattern = None
            if self._rules and start == 0 and stage.end == len(self._graph.nodes) and not stage.specialized_on:
                pattern = self._rules.pattern(signature, stage.executable.plan)
            self._cache.append(_CacheEntry(key, pairs, stage, pattern))
        return stage, signature.sizes

    def _segment(self, start: int) -> _Segment:
        if start not in self._segments:
            nodes = self._graph.nodes
            end = start
            read: dict[ir.Value, None] = {}  # an ordered set
            while end < len(nodes) and nodes[end] not in self._host_driven:
                read.update(dict.fromkeys(operands(nodes[end])))
                end += 1
            self._segments[start] = _Segment(start, end, list(read))
        return self._segments[start]

    def _signature(self, segment: _Segment, values: Values, horizon: int) -> Signature:
        arrays = {value: values[value] for value in segment.operands if value in values}
        first = self._graph.nodes[segment.start]
        lengths = {}
        if self._rules is None and op_name(first) in _LENGTH_INPUTS:
            # A slice is no larger than its source, so room for its bounds to grow costs nothing.
            min_limit = horizon if first.op_type == "Slice" else 0
            for value in first.inputs[_LENGTH_INPUTS[op_name(first)]]:
                if value in arrays and _is_small(arrays[value]) and arrays[value].dtype.kind == "i":
                    lengths[value] = min_limit
        return Signature(self._graph.analysis.facts, arrays, lengths=lengths, horizon=horizon)

    def _cached(self, key: Hashable, pairs: Pairs, sizes: Mapping[str, int], values: Values) -> Stage | None:
        for index, entry in enumerate(self._cache):
            if entry.key == key and entry.pairs == pairs and entry.stage.serves(sizes, values):
                self._cache.append(self._cache.pop(index))
                return entry.stage
        return None

    def _plan_to_fit(self, segment: _Segment, values: Values, signature: Signature) -> Stage:
        """Where a stage does not fit, give up the cache and its room to grow, and then take low-memory routes."""
        target = self._workspace.target
        with _if_it_fits():
            return self._plan(segment, values, signature, target=target, limits=signature.limits)
        self._cache.clear()
        self._workspace.pool.release()
        with _if_it_fits():
            return self._plan(segment, values, signature, target=target, limits=signature.sizes)
        return self._plan(segment, values, signature, target=replace(target, low_memory=True), limits=signature.sizes)

    def _plan(
        self, segment: _Segment, values: Values, signature: Signature, *, target: Target, limits: dict[str, int]
    ) -> Stage:
        """Plan as much of `segment` as has kernels.

        The stage is cut short before a node that is unsupported. If that is its first node, the plan is specialized
        on the node's small inputs, which may be what its shapes depend on. If that fails too, the stage is empty
        and the host runs the node.
        """
        nodes = self._graph.nodes
        start = segment.start
        end = segment.end
        small_inputs = [value for value in operands(nodes[start]) if value in values and _is_small(values[value])]
        specialized_on: Values = {}
        host_reason = None
        while True:
            planner = Planner(self._graph, target, limits, signature.sizes)
            inputs = _bind_inputs(planner, signature.facts, specialized_on)
            lowered_end = start
            try:
                for node in nodes[start:end]:
                    planner.lower(node)
                    lowered_end += 1
                outputs = self._outputs(planner, start, end)
                return Stage(
                    executable=self._load(planner, inputs, outputs),
                    end=end,
                    host_reason=host_reason,
                    inputs=inputs,
                    outputs=outputs,
                    specialized_on=specialized_on,
                )
            except Unsupported as reason:
                # Where the failure shows only after lowering, halve the stage until its node stands first.
                end = lowered_end if lowered_end < end else (start + end) // 2
                if end == start and small_inputs and not specialized_on:
                    specialized_on = {value: on_host(values[value]).copy() for value in small_inputs}
                    end = segment.end
                elif end == start:
                    specialized_on = {}
                    host_reason = str(reason)

    def _plan_in_place(self, signature: Signature, pairs: Pairs) -> Stage | None:
        """The whole graph with what is fed back as its state, or None if that has no kernels or does not fit."""
        states = find_state(self._graph, signature, pairs, self._workspace.target)
        if not states:
            return None
        with suppress(Unsupported), _if_it_fits():
            with _if_it_fits():
                return self._plan_with_state(signature, states, limits_with_room(signature, states))
            self._cache.clear()
            self._workspace.pool.release()
            return self._plan_with_state(signature, states, signature.limits)
        return None

    def _plan_with_state(self, signature: Signature, states: list[FedBack], limits: dict[str, int]) -> Stage:
        planner = Planner(self._graph, self._workspace.target, limits, signature.sizes)
        state_inputs = {state.input for state in states}
        inputs = _bind_inputs(planner, {k: fact for k, fact in signature.facts.items() if k not in state_inputs}, {})
        lowering = StateLowering(planner, states)
        end = len(self._graph.nodes)
        for node in self._graph.nodes:
            planner.lower(node)
        outputs = self._outputs(planner, 0, end, {state.output for state in states})
        state = ResidentState(self._workspace.pool, lowering.carry())
        executable = self._load(planner, inputs, outputs, state)
        return Stage(
            executable=executable,
            end=end,
            host_reason=None,
            inputs=inputs,
            outputs=outputs,
            specialized_on={},
            state=state,
        )

    def _outputs(
        self, planner: Planner, start: int, end: int, in_place: Collection[ir.Value] = ()
    ) -> dict[ir.Value, StageOutput]:
        """What the nodes from `start` to `end` produce for later nodes and for the graph's outputs."""
        outputs = {}
        for node in self._graph.nodes[start:end]:
            for value in node.outputs:
                if self._last_use.get(value, -1) < end:
                    continue
                fact = planner.facts[value]
                if value in in_place or fact.contents is not None or 0 in (fact.shape or ()):
                    outputs[value] = StageOutput(fact, None)
                else:
                    outputs[value] = StageOutput(fact, _materialized(planner, value))
        return outputs

    def _load(
        self,
        planner: Planner,
        inputs: Mapping[ir.Value, Buffer],
        outputs: Mapping[ir.Value, StageOutput],
        state: ResidentState | None = None,
    ) -> Executable:
        live_at_end = [output.buffer for output in outputs.values() if output.buffer is not None]
        if self._rules is None or state:  # in a loop, an input that stays the same is copied in once
            read = {buffer for step in planner.program.steps for buffer in step.reads()}
            live_at_end += [buffer for buffer in inputs.values() if buffer in read]
        return self._workspace.load(planner.finish(inputs.values(), live_at_end), state)


def _materialized(planner: Planner, value: ir.Value) -> Buffer:
    """A buffer that holds the value after the launch. That of state would hold the next state by then."""
    tensor = planner.tensor(value)
    buffer = planner.program.materialize(tensor)
    if buffer.kind == "external":
        _, buffer = planner.program.result(tensor.shape, tensor.dtype)
        planner.program.copy(tensor, buffer)
    return buffer


def _bind_inputs(planner: Planner, facts: Facts, specialized_on: Values) -> dict[ir.Value, Buffer]:
    """Tell the planner the facts of a stage's inputs, and give a buffer to each whose contents it does not know."""
    facts = facts | {value: Fact(facts[value].dtype, array.shape, array) for value, array in specialized_on.items()}
    planner.facts.update(facts)
    buffers = {}
    for value, fact in facts.items():
        if fact.dtype is None or fact.dtype not in STORABLE or fact.shape is None or fact.contents is not None:
            continue
        buffer = planner.program.scratch(fact.dtype, expr.product(fact.shape))
        planner.bind(value, from_buffer(buffer, fact.shape, fact.dtype))
        buffers[value] = buffer

    def place(value: ir.Value) -> float:
        """The arena keeps this order, so small integers end up side by side, as an `Inbox` needs them."""
        return planner.program.max_bytes(buffers[value]) if facts[value].dtype in INDEX_TYPES else math.inf

    return {value: buffers[value] for value in sorted(buffers, key=place)}


def _is_small(array: Any) -> bool:
    """Whether this is a scalar or a short list of numbers, such as a shape, a bound or a scale."""
    return hasattr(array, "size") and array.size <= _MAX_SMALL_ELEMENTS and array.ndim < 2 and array.dtype.kind in "if"


@contextmanager
def _if_it_fits() -> Iterator[None]:
    """Go on if a plan is refused, so that a smaller one can be tried. A faulty kernel is no reason for that."""
    try:
        yield
    except KernelError:
        raise
    except BackendError:
        pass
