"""The dependences of the ops in which tokens may meet: attention, recurrences and causal convolutions.

Such an op gives the same results however a prompt is cut, if each of its inputs does, and if its state is what it gave
in the step before.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Unknown, op_name
from runtime.graph.views import with_axis
from runtime.ops import dsa, gdn, gqa
from runtime.ops.independence.cache_parts import cache_parts
from runtime.ops.independence.dependence import (
    Carried,
    Claim,
    Dependences,
    Obstacle,
    Tokens,
    any_index,
    own_index,
)
from runtime.ops.independence.flow import Reader, Rule
from runtime.ops.independence.judge import Judge

_KEY_AXIS = 2  # of a KV cache


class _Mixer:
    """Collects the objections to the inputs of one such op, whose first input has a row for each request.

    With groups of heads folded into the batch, it has `groups` rows for each. `row` is the request all the same.
    """

    def __init__(self, read: Reader, token_axis: int = 1, groups: int = 1) -> None:
        step = read.step
        shape = read.op.shape()
        if shape[0] != step.batch * groups or shape[token_axis] != step.sequence:
            raise Unknown
        self._read = read
        self._token_axis = token_axis
        self._groups = groups
        self.row = own_index((step.batch,))[0]
        self.folded_row = self.row * groups + expr.index("group", groups)
        self._request_of_output = own_index(shape)[0] // groups
        self.token = own_index(shape)[token_axis]
        self.slot = step.past + self.token
        self.objections: Dependences = ()

    def judge(self, dependences: Dependences, key: Dim | None = None) -> Dependences:
        return Judge(self._read.flow, self._read.origin, self.row, self.slot, key).objections(dependences)

    def check(self, dependences: Dependences, key: Dim | None = None) -> None:
        self.objections += self.judge(dependences, key)

    def refuse(self, problem: str, *claims: Claim) -> None:
        self.objections += tuple(Obstacle(claim, f"{self._read.origin} {problem}", firm=True) for claim in claims)

    def of_request(self, slot: int, positions: dict[int, Dim] | None = None) -> Dependences:
        """The dependences of the request's part of an input: at `positions` along some axes, and all along others."""
        shape = self._read.op.shape(slot)
        positions = {0: self.folded_row} | (positions or {})
        at = [0 if dim == 1 else positions.get(axis, 0) for axis, dim in enumerate(shape)]
        return self._read.across(slot, at, [axis for axis in range(len(shape)) if axis not in positions])

    def check_tokens(self, slots: Iterable[int]) -> None:
        for slot in filter(self._read.op.has, slots):
            self.check(self.of_request(slot, {self._token_axis: self.token}))

    def check_weights(self, slots: Iterable[int]) -> None:
        for slot in filter(self._read.op.has, slots):
            self.check(self._read.whole(slot))

    def check_cache(self, slot: int, present: int, parts: Dependences = ()) -> None:
        """A KV cache: this op extends it, it has been extended already, or it is made of `parts` that keep its rows."""
        if self._read.op.has(slot):
            key = expr.index("key", self._read.op.shape(slot)[_KEY_AXIS])
            found = self._without_own_state(slot, present, self.of_request(slot, {_KEY_AXIS: key}))
            self.check(tuple(each for each in found if each not in parts), key)

    def check_state(self, slot: int, present: int) -> None:
        """The state of a recurrence or a convolution."""
        step = self._read.step
        found = self.of_request(slot) if self._read.op.has(slot) else ()
        remaining = self._without_own_state(slot, present, found)
        if remaining == found and step.past != 0:
            self.refuse("does not carry its state from one call to the next", Claim.CHUNKS)
        self.check(remaining)

    def _without_own_state(self, slot: int, present: int, found: Dependences) -> Dependences:
        """Leave out the state input that is in `slot`, if it is next fed from this op's output in `present`."""
        read = self._read
        state = read.step.source(read.value(slot))[0] if read.op.has(slot) else None
        if state not in read.step.successors:
            return found
        source, _ = read.step.source(read.step.successors[state])
        is_output = list(read.op.node.outputs[present : present + 1]) == [source]
        if is_output or (read.op.node.op_type == "CausalConvWithState" and self._keeps_latest_inputs(state)):
            return tuple(each for each in found if each != Carried(state))
        return found

    def _keeps_latest_inputs(self, state: ir.Value) -> bool:
        """Whether the graph itself shifts this op's first input into the state."""
        source = self._read.step.source
        join = _latest_inputs(self._read, state)
        return join is not None and source(join.value(1))[0] is source(self._read.value(0))[0]

    def check_length(self, slot: int, wanted: Dim) -> None:
        """An input that counts each request's tokens. Where rows have their own lengths, the runtime supplies it."""
        read = self._read
        if read.flow.ragged or not read.op.has(slot):
            return
        if read.formula(slot, own_index(read.op.shape(slot))) != wanted:
            self.refuse("is not given the number of tokens so far", Claim.CHUNKS, Claim.ROW_LENGTHS)
            self.check(self.of_request(slot))

    def check_rotary(self, tables: Iterable[int], positions: int) -> None:
        read = self._read
        row = None
        if read.op.has(positions):
            at = (self.folded_row, self.token)
            at = read.broadcast(positions, at, read.op.shape()[:2])
            row = read.formula(positions, at)
            if row is None:
                self.check(read.element(positions, at))
        elif not read.flow.ragged:
            row = self.slot
        for slot in filter(read.op.has, tables):
            self.check(_table_row(read, slot, row))

    def output(self) -> Dependences:
        return (Tokens(self._request_of_output, self.slot), *self.objections)

    def present(self, slot: int) -> Dependences:
        """Those of a KV cache that the op has extended."""
        if slot >= len(self._read.op.node.outputs):
            return ()
        at = self._read.output_index(slot)
        return (Tokens(at[0] // self._groups, at[_KEY_AXIS]), *self.objections)

    def summary(self) -> Dependences:
        """Those of an output that sums up the whole call, such as a final state."""
        return (*self.objections, Tokens(self._request_of_output, None), *self._read.numbers(self._read.step.total))


def _latest_inputs(read: Reader, state: ir.Value) -> Reader | None:
    """The Concat that puts the new tokens' inputs after `state`, if the next state is its end."""
    step = read.step
    joined, at = step.source(step.successors[state])
    node = joined.producer()
    if node is None or op_name(node) != "Concat" or len(node.inputs) != 2:
        return None
    join = Reader(read.flow, step.analysis.op(node))
    axis = join.op.axis(join.op.required("axis"))
    is_end = expr.as_atom(at[axis] - step.sequence) is not None or at[axis] == step.sequence
    adds_tokens = join.op.shape(1)[axis] == step.sequence
    return join if is_end and adds_tokens and step.source(join.value(0))[0] is state else None


def _table_row(read: Reader, slot: int, row: Dim | None) -> Dependences:
    """A row of a rotary table, or any row. Positions count from the front, so the table's length does not matter."""
    rows, pairs = read.op.shape(slot)
    return read.across(slot, (any_index(0, rows) if row is None else row, pairs), [1])


def _check_bias(mixer: _Mixer, read: Reader, slot: int) -> None:
    if read.op.has(slot):
        key = expr.index("key", read.op.shape(slot)[3])
        mixer.check(mixer.of_request(slot, {2: mixer.token, 3: key}), key)


def _group_query_attention(read: Reader) -> list[Dependences]:
    slots = gqa.Slot
    mixer = _Mixer(read)
    geometry = gqa.geometry_of(read.op)
    if not geometry.causal and not read.flow.ragged:
        mixer.refuse("is not causal", Claim.CHUNKS)
    mixer.check_tokens([slots.QUERY] if geometry.shares_kv else [slots.QUERY, slots.KEY, slots.VALUE])
    mixer.check_cache(slots.PAST_KEY, 1, cache_parts(read, slots.KEY, slots.PAST_KEY))
    mixer.check_cache(slots.PAST_VALUE, 2, cache_parts(read, slots.VALUE, slots.PAST_VALUE))
    mixer.check_length(slots.SEQLENS_K, read.step.total - 1)
    mixer.check_length(slots.QUERY_SEQLENS, read.step.sequence)
    if geometry.rotary:
        mixer.check_rotary([slots.COS, slots.SIN], slots.POSITIONS)
    _check_bias(mixer, read, slots.BIAS)
    mixer.check_weights([slots.SINK, slots.K_SCALE, slots.V_SCALE, slots.Q_NORM, slots.K_NORM])
    return [mixer.output(), mixer.present(1), mixer.present(2), mixer.summary()]


def _sparse_attention(read: Reader) -> list[Dependences]:
    """The indexer, and the compressed caches that it fills, count as a part of the op when a prompt is cut.

    Its bookkeeping is not followed. It is checked only for reductions over tokens, for a number of picks that varies,
    and for unknown ops.
    """
    slots = dsa.Slot
    groups, _ = expr.divide(read.op.shape()[0], read.step.batch)
    mixer = _Mixer(read, groups=groups if isinstance(groups, int) and groups > 0 else 1)
    mixer.check_tokens([slots.QUERY, slots.KEY, slots.VALUE])
    mixer.check_rotary([slots.COS, slots.SIN], slots.POSITIONS)
    mixer.check_weights([slots.Q_NORM, slots.K_NORM, slots.SINK, slots.K_SCALE, slots.V_SCALE])
    mixer.check_length(slots.COMMITTED, read.step.past)
    selection: Dependences = ()
    for slot in filter(read.op.has, (slots.INDICES, slots.COUNTS)):  # a row for each token of each request
        row = mixer.folded_row * read.step.sequence + mixer.token
        selection += mixer.of_request(slot, {0: row})
    caches = [slots.AUXILIARY_KEY, slots.AUXILIARY_VALUE]
    if read.formula(slots.SEQLENS_K, own_index(read.op.shape(slots.SEQLENS_K))) == read.step.total - 1:
        mixer.check_cache(slots.PAST_KEY, 1)
        mixer.check_cache(slots.PAST_VALUE, 2)
    else:
        caches += [slots.PAST_KEY, slots.PAST_VALUE, slots.SEQLENS_K]
    for slot in filter(read.op.has, caches):
        selection += mixer.of_request(slot)
    for objection in mixer.judge(selection):
        if not isinstance(objection, Obstacle) or objection.firm or objection.claim != Claim.CHUNKS:
            mixer.objections += (objection,)
    return [mixer.output(), mixer.present(1), mixer.present(2), mixer.summary()]


def _gated_delta_net(read: Reader) -> list[Dependences]:
    slots = gdn.Slot
    if any(map(read.op.has, (slots.CU_SEQLENS, slots.CAPTURE_COUNT, slots.CAPTURE_ACTIVE))):
        raise Unknown
    mixer = _Mixer(read)
    mixer.check_tokens([slots.QUERY, slots.KEY, slots.VALUE, slots.DECAY, slots.BETA])
    mixer.check_state(slots.STATE, 1)
    mixer.check_weights([slots.A_LOG, slots.DT_BIAS])
    return [mixer.output(), mixer.summary()]


def _linear_attention(read: Reader) -> list[Dependences]:
    mixer = _Mixer(read)
    mixer.check_tokens([0, 1, 2, 4, 5])
    mixer.check_state(3, 1)
    return [mixer.output(), mixer.summary()]


def _causal_convolution(read: Reader) -> list[Dependences]:
    if len(read.op.shape()) != 3 or read.op.attr("channels_last", 0):
        raise Unknown
    mixer = _Mixer(read, token_axis=2)
    mixer.check_tokens([0])
    mixer.check_weights([1, 2])
    mixer.check_state(3, 1)
    return [mixer.output(), mixer.summary()]


def _convolution(read: Reader) -> list[Dependences]:
    """A Conv over the latest inputs and the new ones is causal. Of any other, only the requests are kept apart."""
    at = read.output_index()
    weights = tuple(chain.from_iterable(map(read.whole, read.slots(1))))
    for state in read.step.successors:
        join = _latest_inputs(read, state) if len(at) == 3 and not read.flow.ragged else None
        if join is not None and join.op.node.outputs[0] is _before_cast(read.value(0)) and _is_plain(read, join):
            return [_over_latest_inputs(read, join, state) + weights]
    return [read.across(0, at, range(1, len(at))) + read.numbers(*at[2:]) + weights]


def _before_cast(value: ir.Value) -> ir.Value | None:
    """Conv has no bfloat16 before opset 22, so an export may convolve in float32."""
    node = value.producer()
    return node.inputs[0] if node is not None and op_name(node) == "Cast" else value


def _is_plain(read: Reader, join: Reader) -> bool:
    """Whether a Conv slides token by token along the axis that `join` joins."""
    has_unit_stride = list(read.op.attr("strides", [1])) == [1]
    has_known_pads = read.op.attr("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return has_unit_stride and has_known_pads and join.op.axis(join.op.required("axis")) == 2


def _over_latest_inputs(read: Reader, join: Reader, state: ir.Value) -> Dependences:
    row, _, position = read.output_index()
    first = position - read.op.attr("pads", [0])[0]
    last = first + read.op.attr("dilations", [1])[0] * (read.op.shape(1)[2] - 1)
    token = expr.index("token", read.step.sequence)
    inputs = join.across(1, (row, 0, token), [1]) + join.across(0, (row, 0, 0), [1, 2])
    judge = Judge(read.flow, read.origin, row, read.step.past + token)
    objections = judge.objections(tuple(each for each in inputs if each != Carried(state)))
    slot = read.step.past + last - join.op.shape(0)[2]
    return (Tokens(row, slot), *read.signs(first, read.op.shape()[2] - 1 - last), *objections)


def _unfused_attention(read: Reader) -> list[Dependences]:
    """`Attention` and `MultiHeadAttention` keep requests apart. No more is proved of them."""
    mixer = _Mixer(read, token_axis=len(read.op.shape()) - 2)
    mixer.refuse("is not proved to be causal", Claim.CHUNKS, Claim.ROW_LENGTHS)
    mask_slot = 5 if read.op.node.domain else 3
    for slot in read.slots():
        shape = read.op.shape(slot)
        by_request = shape[:1] == (read.step.batch,) and (slot != mask_slot or len(shape) == 4)
        mixer.check(mixer.of_request(slot) if by_request else read.whole(slot))
    return [mixer.summary()]


def _rotary(read: Reader) -> list[Dependences]:
    """Each token is turned by the row of the tables that its position names, or by its own row of them."""
    if read.op.attr("is_packed_batching", 0):
        raise Unknown
    at = read.output_index()
    shape = read.output_shape()
    token = (at[0], at[-2])
    tokens = (shape[0], shape[-2])
    positions, *tables = (1, 2, 3) if read.op.node.domain else (3, 1, 2)
    found = read.across(0, at, [len(at) - 1])
    if not read.op.has(positions):
        for slot in tables:
            table_at = read.broadcast(slot, (*token, 0), (*tokens, read.op.shape(slot)[-1]))
            found += read.across(slot, table_at, [2])
        return [found]
    position_shape = read.op.shape(positions)
    if len(position_shape) < 2:  # the position of the first token
        first = read.formula(positions, own_index(position_shape))
        found += read.numbers(token[1]) + read.whole(positions) if first is None else read.numbers(first + token[1])
    else:
        position_at = read.broadcast(positions, (0, *token), (position_shape[0], *tokens))
        if len(position_shape) == 3:  # several positions for each token
            position_at = with_axis(position_at, 0, any_index(0, position_shape[0]))
        found += read.element(positions, position_at)
    for slot in tables:
        found += _table_row(read, slot, None)
    return [found]


RULES: dict[str, Rule] = {
    "Attention": _unfused_attention,
    "CausalConvWithState": _causal_convolution,
    "Conv": _convolution,
    "LinearAttention": _linear_attention,
    "RotaryEmbedding": _rotary,
    f"{MICROSOFT}.{dsa.OP_TYPE}": _sparse_attention,
    f"{MICROSOFT}.{gdn.OP_TYPE}": _gated_delta_net,
    f"{MICROSOFT}.{gqa.OP_TYPE}": _group_query_attention,
    f"{MICROSOFT}.CausalConvWithState": _causal_convolution,
    f"{MICROSOFT}.LinearAttention": _linear_attention,
    f"{MICROSOFT}.MRotaryEmbedding": _rotary,
    f"{MICROSOFT}.MultiHeadAttention": _unfused_attention,
    f"{MICROSOFT}.RotaryEmbedding": _rotary,
}
