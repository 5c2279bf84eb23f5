"""What the templates of latent attention are filled in with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from runtime.ops import gqa, latent
from runtime.plan.ir.options import Options
from runtime.plan.lower.addresses import Run

PORTABLE_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class LatentOptions(Options):
    """Token `s` of list `b` sees the keys from `first_key(b, s)` up to `end_key(b, s)`, and neither falls as `s` rises.

    Run `j` of the channels is read by `query{j}(b, s, h, d)` and `row{j}(b, t, d)`. On tensor cores they take no `d`,
    and give the address of the run, or 0 for zeros.
    """

    geometry: gqa.Geometry
    tiling: latent.Tiling
    runs: tuple[Run, ...]  # of the rows
    query_runs: tuple[Run, ...]  # which only the tensor-core kernels take apart from those
    value_size: int  # the channels of the output that are read later, and so written
    splits: int
    listed: bool  # whether key `t` is row `entry(b, t)`, or else row `t`
    has_bias: bool  # whether `bias(b, h, s, t)` is added to the scores
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`. With splits, the merge applies it

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    @property
    def partial_size(self) -> int:
        return self.value_size + latent.TOTALS

    @property
    def result_array(self) -> str:
        return "partials" if self.is_split else "out"

    @property
    def element_type(self) -> str:
        return "f16" if self.geometry.dtype == ir.DataType.FLOAT16 else "bf16"


@dataclass(frozen=True, kw_only=True)
class TensorLatentOptions(LatentOptions):
    template = "cuda/latent_tensor_cores.cu"


class ValuePanels(NamedTuple):
    """The panels of 64 channels that one warpgroup matmul sums."""

    first: int
    size: int


@dataclass(frozen=True, kw_only=True)
class HopperLatentOptions(LatentOptions):
    template = "cuda/latent_hopper.cu"

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def stages(self) -> int:
        return latent.hopper_stages(self.geometry.head_size)

    @property
    def value_panels(self) -> int:
        """Each of the two warpgroups has at least one."""
        return max(-(-self.value_size // 64), 2)

    @property
    def first_panels(self) -> int:
        """Those of the warpgroup that also scores."""
        return self.value_panels // 2

    @property
    def second_matmuls(self) -> list[ValuePanels]:
        """Those of the other one. A matmul takes up to four panels."""
        starts = range(self.first_panels, self.value_panels, 4)
        return [ValuePanels(first, min(self.value_panels - first, 4)) for first in starts]


class ValueChunk(NamedTuple):
    """Channels of one run, of which each invocation owns one."""

    run: int
    start: int  # within the run
    channel: int  # that start, within the head
    size: int


@dataclass(frozen=True, kw_only=True)
class PortableLatentOptions(LatentOptions):
    template = "portable/latent_attention.wgsl"

    @property
    def value_chunks(self) -> list[ValueChunk]:
        chunks = []
        for number, run in enumerate(self.runs):
            width = min(run.width, self.value_size - run.start)
            for start in range(0, width, PORTABLE_THREADS):
                chunks.append(ValueChunk(number, start, run.start + start, min(width - start, PORTABLE_THREADS)))
        return chunks


@dataclass(frozen=True, kw_only=True)
class LatentMergeOptions(Options):
    """`total(token)` gives the keys that the token's workgroups have gone through."""

    template = "portable/latent_merge.wgsl"

    geometry: gqa.Geometry
    value_size: int
    splits: int
    has_sink: bool
    listed: bool  # if so, all splits are loaded, so that no load waits for the count

    @property
    def slices(self) -> int:
        """The runs of invocations that share the splits, so that each takes at most eight."""
        return 1 << (-(-self.splits // 8) - 1).bit_length()

    @property
    def splits_per_slice(self) -> int:
        return -(-self.splits // self.slices)

    @property
    def lanes(self) -> int:
        """The invocations of a slice."""
        return PORTABLE_THREADS // max(self.slices, 4)

    @property
    def vectors(self) -> int:
        return self.value_size // 4

    @property
    def row_vectors(self) -> int:
        return (self.value_size + latent.TOTALS) // 4

    @property
    def workgroups_per_query(self) -> int:
        return -(-self.vectors // self.lanes)
