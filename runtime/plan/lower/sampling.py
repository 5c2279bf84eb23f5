"""The kernels that end a generation step: they turn its logits into the next tokens without leaving the device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar

SETTINGS = ("temperature", "top_k", "top_p")
_SIGNIFICANT_BITS = {ir.DataType.FLOAT16: 19, ir.DataType.BFLOAT16: 16}  # of such a number as a float32
_MIN_TOKENS_PER_SPLIT = 512
_MAX_SPLITS = 128  # the last kernel has a thread for each
_PICK_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class SampleCutOptions(Options):
    """Finds the least logit of each row that top-k and top-p keep."""

    template = "portable/sample_cut.wgsl"

    lowest_bit: int  # of a logit as a float32; the bits below it are always zero


@dataclass(frozen=True, kw_only=True)
class SamplePickOptions(Options):
    """Finds the best token in each split of each row."""

    template = "portable/sample_pick.wgsl"

    num_splits: int
    filtered: bool  # logits below their row's cut are dropped

    @property
    def threads_per_row(self) -> int:
        return self.num_splits * _PICK_THREADS


@dataclass(frozen=True, kw_only=True)
class SampleFinishOptions(Options):
    """Takes the best of each row's splits, and makes ready for the next step."""

    template = "portable/sample_finish.wgsl"

    num_splits: int
    ring_steps: int

    @property
    def last_split(self) -> int:
        return self.num_splits - 1


@dataclass(frozen=True, kw_only=True)
class SamplingCall:
    """What one step's sampling reads and writes."""

    batch: int
    vocabulary: Dim
    total_length: Dim  # the past and this step's tokens, with padding
    padding: Callable[[Dim], Scalar]  # how many of a row's tokens are padding
    filtered: bool  # whether top-k or top-p applies
    ring_steps: int
    logits: Buffer  # [batch, vocabulary]
    settings: Buffer  # a float for each of `SETTINGS`
    seeds: Buffer  # [batch]
    cuts: Buffer  # [batch]
    next_tokens: Buffer  # [batch], the next step's input
    ring: Buffer  # [ring_steps, batch], from which the host reads the tokens
    lengths: Buffer  # starts with the past length


@dataclass(frozen=True)
class _Candidates:
    """The best token of each split, and its score. Both are [batch, num_splits]."""

    num_splits: int
    scores: Buffer
    tokens: Buffer

    def arrays(self, *, written: bool) -> dict[str, Array]:
        return {"best_scores": Array(self.scores, written), "best_tokens": Array(self.tokens, written)}


def add_sampling(program: Program, call: SamplingCall) -> None:
    num_splits = min(max(program.bound(call.vocabulary) // _MIN_TOKENS_PER_SPLIT, 1), _MAX_SPLITS)
    candidates = _Candidates(
        num_splits,
        scores=program.scratch(ir.DataType.FLOAT, call.batch * num_splits),
        tokens=program.scratch(ir.DataType.INT32, call.batch * num_splits),
    )
    if call.filtered:
        program.steps.append(_cut_kernel(call, threads=1024 if program.target.backend == "cuda" else 256))
    program.steps.append(_pick_kernel(call, candidates))
    program.steps.append(_finish_kernel(call, candidates))


def _logit(call: SamplingCall) -> Function:
    extents = {"row": call.batch, "token": call.vocabulary}
    return reader(extents, lambda row, token: scalar.load(call.logits, row * call.vocabulary + token))


def _setting(call: SamplingCall, name: str) -> Function:
    return Function((), result=scalar.load(call.settings, SETTINGS.index(name)))


def _cut_kernel(call: SamplingCall, *, threads: int) -> Kernel:
    num_bits = _SIGNIFICANT_BITS.get(call.logits.dtype, 32)
    num_passes = 2 * num_bits + 2  # one a bit for each filter, and two for top-p's softmax
    settings = {name: _setting(call, name) for name in SETTINGS}
    return Kernel(
        label="top-k and top-p",
        options=SampleCutOptions(lowest_bit=32 - num_bits),
        groups=call.batch,
        threads=threads,
        functions={"logit": _logit(call), **settings},
        arrays={"cuts": Array(call.cuts, written=True)},
        sizes={"VOCABULARY": call.vocabulary},
        loop_iterations=num_passes * (call.vocabulary // threads + 12),
    )


def _pick_kernel(call: SamplingCall, candidates: _Candidates) -> Kernel:
    functions = {
        "logit": _logit(call),
        "temperature": _setting(call, "temperature"),
        "seed": reader({"row": call.batch}, lambda row: scalar.load(call.seeds, row)),
        "position": reader({"row": call.batch}, lambda row: scalar.dim(call.total_length) - call.padding(row)),
    }
    arrays = candidates.arrays(written=True)
    if call.filtered:
        arrays["cuts"] = Array(call.cuts)
    return Kernel(
        label="sample",
        options=SamplePickOptions(num_splits=candidates.num_splits, filtered=call.filtered),
        groups=call.batch * candidates.num_splits,
        threads=_PICK_THREADS,
        functions=functions,
        arrays=arrays,
        sizes={"VOCABULARY": call.vocabulary},
    )


def _finish_kernel(call: SamplingCall, candidates: _Candidates) -> Kernel:
    arrays = {
        **candidates.arrays(written=False),
        "next_tokens": Array(call.next_tokens, written=True),
        "ring": Array(call.ring, written=True),
        "lengths": Array(call.lengths, written=True),
    }
    return Kernel(
        label="end of step",
        options=SampleFinishOptions(num_splits=candidates.num_splits, ring_steps=call.ring_steps),
        groups=1,
        threads=_MAX_SPLITS,
        arrays=arrays,
        sizes={"ROWS": call.batch, "TOTAL": call.total_length},
    )
