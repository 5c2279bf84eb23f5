"""The options of the portable decode templates, which GroupQueryAttention and DynamicSparseAttention share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from runtime.ops.gqa import Geometry
from runtime.plan.ir.options import HeadOptions

SPLIT_DECODE_THREADS = 256
_TILE_KEYS = 64
_LANES = 4  # the invocations that score one key
_WEIGHTS_PITCH = _TILE_KEYS + 1  # a head's row of `weights`: one for each key of the tile, then the running maximum
_HEAD_SUM_PARTS = 32  # what the macro `head_sums` stores for a head


class GroupHead(NamedTuple):
    """One of the query heads that share a KV head."""

    number: int
    query_start: int  # in `queries`
    weights_start: int  # in `weights`
    partials_row: int  # counted from that of the group's first head
    dot: str  # the variable that holds its dot product with a key
    bias_indices: str  # the arguments of `bias` for key `t`


class QueryLoad(NamedTuple):
    """A run of the group's query channels, of which each invocation loads one."""

    start: int
    remaining: int  # the channels from `start` on
    head: str  # the head, within the group, of the invocation's channel


class KeyLoad(NamedTuple):
    """One step of the unrolled loop over a key's channels."""

    number: int
    offset: int
    in_range: str  # the condition that the channel exists


class ChannelChunk(NamedTuple):
    """A run of a head's output channels, of which each invocation owns one."""

    number: int
    start: int
    remaining: int  # the channels from `start` on


class ReductionStep(NamedTuple):
    """One step of a sum through workgroup memory, in which `owner` contributes its part."""

    owner: int
    operator: str


def _reduction_steps(owners: int) -> list[ReductionStep]:
    """The last owner stores its part, and the others add theirs. Owner 0 has no step: it reads the sum."""
    last = owners - 1
    return [ReductionStep(owner, "=" if owner == last else "+=") for owner in range(last, 0, -1)]


@dataclass(frozen=True, kw_only=True)
class _SplitOptions(HeadOptions):
    geometry: Geometry
    splits: int  # the workgroups that share the keys of one KV head
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`

    @property
    def head_size(self) -> int:
        return self.geometry.head_size

    @property
    def partial_size(self) -> int:
        """A row of `partials`: the weighted values, the maximum score, and the sum of the weights."""
        return self.head_size + 2

    @property
    def max_score_column(self) -> int:
        return self.head_size

    @property
    def weight_sum_column(self) -> int:
        return self.head_size + 1


@dataclass(frozen=True, kw_only=True)
class SplitDecodeOptions(_SplitOptions):
    """Attention of one query for each request. It calls `total`, `query`, `key` and `value`, and has 256 threads."""

    template = "portable/split_decode.wgsl"

    has_bias: bool  # whether `bias(b, h, s, t)` is added to the scores
    shuffles: bool  # whether the device has subgroup shuffles
    appends: bool = False  # whether it first stores the new key and value with `append(b, h, d)`
    listed: bool = False  # whether the keys are those that `entry(b, slot)` names, instead of the whole cache
    finishes: bool = False  # whether it applies the sink and calls `put` itself, instead of writing `partials`

    # What a workgroup owns.

    @property
    def group_size(self) -> int:
        return self.geometry.group

    @property
    def workgroups_per_request(self) -> int:
        return self.splits * self.geometry.kv_heads

    @property
    def tile_stride(self) -> int:
        """The keys from one of a workgroup's tiles to its next."""
        return _TILE_KEYS * self.splits

    @property
    def group_heads(self) -> list[GroupHead]:
        return [
            GroupHead(
                number=head,
                query_start=head * self.head_size,
                weights_start=head * _WEIGHTS_PITCH,
                partials_row=head * self.splits,
                dot=f"dot{head}",
                bias_indices=f"b, kv * {self.group_size} + {head}, 0, t",
            )
            for head in range(self.group_size)
        ]

    @property
    def weights_size(self) -> int:
        """`head_sums` borrows `weights`, and needs room for the new key's head too."""
        return self.group_size * _WEIGHTS_PITCH + (_HEAD_SUM_PARTS if self.appends else 0)

    # Loading the queries.

    @property
    def query_channels(self) -> int:
        return self.group_size * self.head_size

    @property
    def last_query_channel(self) -> int:
        return self.query_channels - 1

    @property
    def query_head_indices(self) -> str:
        """The arguments of `query_term` before the channel, inside `head_sums`."""
        return f"b, kv * {self.group_size} + head"

    @property
    def query_loads(self) -> list[QueryLoad]:
        return [
            QueryLoad(start, remaining=self.query_channels - start, head=f"at{start} / {self.head_size}")
            for start in range(0, self.query_channels, SPLIT_DECODE_THREADS)
        ]

    # Scoring the keys.

    @property
    def last_channel(self) -> int:
        return self.head_size - 1

    @property
    def unrolled_channels(self) -> int:
        """The channels of a key that its lanes load in one iteration."""
        return _LANES * min(-(-self.head_size // _LANES), 32)

    @property
    def key_loads(self) -> list[KeyLoad]:
        is_ragged = self.head_size % self.unrolled_channels != 0
        loads = []
        for number, offset in enumerate(range(0, self.unrolled_channels, _LANES)):
            in_range = f"base + lane < {self.head_size - offset}" if is_ragged else "true"
            loads.append(KeyLoad(number, offset, in_range))
        return loads

    @property
    def lane_reduction(self) -> list[ReductionStep]:
        """How a key's lanes add up their dot products where there are no shuffles."""
        return _reduction_steps(_LANES)

    # Summing the values.

    @property
    def channel_threads(self) -> int:
        """The invocations that lie side by side along a head's channels."""
        if self.head_size <= 64:
            return 64
        return 128 if self.head_size <= 128 else SPLIT_DECODE_THREADS

    @property
    def channel_chunks(self) -> list[ChannelChunk]:
        starts = range(0, self.head_size, self.channel_threads)
        return [ChannelChunk(number, start, self.head_size - start) for number, start in enumerate(starts)]

    @property
    def slices(self) -> int:
        """A small head leaves invocations to spare, so each tile is cut into this many slices of keys."""
        return SPLIT_DECODE_THREADS // self.channel_threads

    @property
    def is_sliced(self) -> bool:
        """If so, all the values of a slice fit in registers, and are requested before the keys are scored."""
        return self.slices > 1

    @property
    def slice_keys(self) -> int:
        return _TILE_KEYS // self.slices

    @property
    def slice_reduction(self) -> list[ReductionStep]:
        return _reduction_steps(self.slices)

    @property
    def values_in_flight(self) -> int:
        """The keys whose values an invocation loads together."""
        if self.is_sliced:
            return self.slice_keys
        return 32 if self.head_size <= SPLIT_DECODE_THREADS else 16


@dataclass(frozen=True, kw_only=True)
class MergeSplitsOptions(_SplitOptions):
    """Combines the splits in `partials`, and calls `put(b, 0, h, d, x)`. It also needs `total` and the size `BATCH`."""

    template = "portable/merge_splits.wgsl"

    @property
    def channels_per_request(self) -> int:
        return self.geometry.heads * self.head_size

    @property
    def unrolled_splits(self) -> int:
        """The splits that an invocation loads together."""
        return self.splits if self.splits <= 20 else 16
