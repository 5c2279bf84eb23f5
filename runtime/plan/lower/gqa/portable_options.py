"""The options of the portable decode templates, which GroupQueryAttention and DynamicSparseAttention share."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.ops.gqa import Geometry
from runtime.plan.ir.options import HeadOptions


@dataclass(frozen=True, kw_only=True)
class _SplitOptions(HeadOptions):
    geometry: Geometry
    splits: int  # the workgroups that share the keys of one KV head
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`

    @property
    def g(self) -> Geometry:
        return self.geometry


@dataclass(frozen=True, kw_only=True)
class SplitDecodeOptions(_SplitOptions):
    """Attention of one query for each request. It calls `total`, `query`, `key` and `value`, and has 256 threads."""

    template = "portable/split_decode.wgsl"

    has_bias: bool  # whether `bias(b, h, s, t)` is added to the scores
    shuffles: bool  # whether the device has subgroup shuffles
    appends: bool = False  # whether it first stores the new key and value with `append(b, h, d)`
    listed: bool = False  # whether the keys are those that `entry(b, slot)` names, instead of the whole cache
    finishes: bool = False  # whether it applies the sink and calls `put` itself, instead of writing `partials`


@dataclass(frozen=True, kw_only=True)
class MergeSplitsOptions(_SplitOptions):
    """Combines the splits in `partials`, and calls `put(b, 0, h, d, x)`. It also needs `total` and the size `BATCH`."""

    template = "portable/merge_splits.wgsl"
