"""The records that fill in the sampler's templates."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.plan.ir.options import Options
from runtime.plan.lower.sampler.layout import FLOAT_SETTINGS, RESULT_WORDS, SETTING_NAMES, Result, Summary

THREADS = 256  # one for each bin of a histogram


@dataclass(frozen=True, kw_only=True)
class _SettingsOptions(Options):
    reported = Result
    setting_words = tuple((name, name in FLOAT_SETTINGS) for name in SETTING_NAMES)


@dataclass(frozen=True, kw_only=True)
class AcceptOptions(_SettingsOptions):
    template = "portable/sampler_accept.wgsl"
    changes_lengths = True


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(_SettingsOptions):
    summary = Summary

    num_splits: int  # of each row
    max_rows: int


@dataclass(frozen=True, kw_only=True)
class ScanOptions(SamplerOptions):
    template = "portable/sampler_scan.wgsl"


@dataclass(frozen=True, kw_only=True)
class HistogramOptions(SamplerOptions):
    template = "portable/sampler_histogram.wgsl"


@dataclass(frozen=True, kw_only=True)
class _ListOptions(SamplerOptions):
    tokens_per_split: int  # at most. A split has as many words for its list of undecided tokens

    @property
    def list_capacity(self) -> int:
        """An entry is a key and a token."""
        return self.tokens_per_split // 2


@dataclass(frozen=True, kw_only=True)
class DrawOptions(_ListOptions):
    template = "portable/sampler_draw.wgsl"


@dataclass(frozen=True, kw_only=True)
class FinishOptions(_ListOptions):
    template = "portable/sampler_finish.wgsl"
    record_words = RESULT_WORDS

    last_raw_shift: int  # of the last byte that tells two logits' keys apart

    @property
    def lanes_per_split(self) -> int:
        """The invocations that share a split's list."""
        return THREADS // self.num_splits
