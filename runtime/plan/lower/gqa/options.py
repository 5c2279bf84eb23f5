"""The options that GroupQueryAttention's own templates have in common."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.ops.gqa import Geometry
from runtime.plan.ir.options import Options


@dataclass(frozen=True, kw_only=True)
class AttentionOptions(Options):
    """The template calls `total(b)` for a request's keys, and `num_new_tokens(b)` for how many are new."""

    geometry: Geometry
    has_bias: bool  # whether `bias(b, h, s, t)` is added to the scores
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`
    paged: bool = False  # whether `key_row(b, h, t)` and `value_row(b, h, t)` give the rows of `keys` and `values`
