"""The options that GroupQueryAttention's own templates have in common."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.ops.gqa import Geometry
from runtime.plan.ir.options import Options


@dataclass(frozen=True, kw_only=True)
class RowSteps:
    """The arrays are rows of one head's channels. These are the rows from a token to the next in each."""

    first_query: int = 0  # the row of the first token's first head
    queries: int = 0
    keys: int = 1
    values: int = 1


@dataclass(frozen=True, kw_only=True)
class AttentionOptions(Options):
    """The template calls `total(b)` for a request's keys, and `num_new_tokens(b)` for how many are new."""

    geometry: Geometry
    has_bias: bool  # whether `bias(b, h, s, t)` is added to the scores
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`
    has_rows: bool = False  # whether `key_row(b, h, t)` and `value_row(b, h, t)` give the rows of `keys` and `values`
    paged: bool = False  # whether those rows jump from page to page, or else follow `steps`
    steps: RowSteps = RowSteps()
