"""The sampler's four launches, and the buffers that each binds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, Store, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer
from runtime.plan.lower.sampler.layout import MAX_LOGPROBS, Summary
from runtime.plan.lower.sampler.options import THREADS, DrawOptions, FinishOptions, HistogramOptions, ScanOptions

_TOKENS_PER_THREAD = 8  # unless that would take too many splits
_MAX_SPLITS = 128
_GROUPS_PER_MULTIPROCESSOR = 16  # of all requests. More would only repeat the reductions that end each
_LAST_RAW_SHIFTS = {ir.DataType.BFLOAT16: 16, ir.DataType.FLOAT16: 8}
_LIST_PASSES = 9  # one for each byte of a key and each filter, and one that draws
_FIXED_LOOP_ITERATIONS = 1024  # a bound on a kernel's reductions and searches


@dataclass(frozen=True, kw_only=True)
class SamplerCall:
    """What one request's sampling reads and writes."""

    logits: Buffer  # starts with [vocabulary]
    vocabulary: int
    position: Dim  # the request's tokens so far, which with the seed decides the noise
    active: Dim  # 0 or 1. With 0, nothing is written
    buffers: Mapping[str, Buffer]  # the request's own, by the names of `request_buffers`
    next_token: Buffer  # int32[1], which receives max(token, 0)
    result: Buffer  # int32[RESULT_WORDS], which is never read
    afterwards: tuple[Store, ...] = ()  # made with the token, when no kernel of the run reads its lengths any more


def add_sampler(program: Program, call: SamplerCall) -> None:
    """Add kernels that serve any settings. Those that a request does not need leave at once."""
    to_fill_device = -(-_GROUPS_PER_MULTIPROCESSOR * program.target.multiprocessors // program.total_bound(1))
    num_splits = min(-(-call.vocabulary // (THREADS * _TOKENS_PER_THREAD)), to_fill_device, _MAX_SPLITS)
    tokens_per_thread = -(-call.vocabulary // (THREADS * num_splits))
    tokens_per_split = tokens_per_thread * THREADS
    summaries = program.scratch(ir.DataType.INT32, num_splits * Summary.words)
    undecided = program.scratch(ir.DataType.INT32, num_splits * tokens_per_split)

    scoring = {name: Array(buffer) for name, buffer in call.buffers.items()}
    scoring["summaries"] = Array(summaries, written=True)
    drawing = {**scoring, "undecided": Array(undecided, written=True)}
    finishing = {
        "settings": Array(call.buffers["settings"]),
        "counts": Array(call.buffers["counts"], written=True),
        "summaries": Array(summaries),
        "undecided": Array(undecided),
        "next_token": Array(call.next_token, written=True),
        "result": Array(call.result, written=True),
    }

    scan = ScanOptions(num_splits=num_splits)
    histogram = HistogramOptions(num_splits=num_splits)
    draw = DrawOptions(num_splits=num_splits, tokens_per_split=tokens_per_split)
    finish = FinishOptions(
        num_splits=num_splits,
        tokens_per_split=tokens_per_split,
        last_raw_shift=_LAST_RAW_SHIFTS.get(call.logits.dtype, 0),
    )
    scan_iterations = (MAX_LOGPROBS + 2) * tokens_per_thread
    finish_iterations = _LIST_PASSES * (tokens_per_split // finish.lanes_per_split + 1)
    program.steps += [
        _kernel(call, "scan", scan, scoring, groups=num_splits, iterations=scan_iterations),
        _kernel(call, "histogram", histogram, scoring, groups=num_splits, iterations=tokens_per_thread),
        _kernel(call, "draw", draw, drawing, groups=num_splits, iterations=2 * tokens_per_thread),
        _kernel(call, "finish", finish, finishing, groups=1, iterations=finish_iterations),
    ]


def _kernel(
    call: SamplerCall, name: str, options: Options, arrays: Mapping[str, Array], *, groups: int, iterations: int
) -> Kernel:
    reads_every_logit = not isinstance(options, FinishOptions)
    functions = {"logit": reader({"token": call.vocabulary}, lambda token: scalar.load(call.logits, token))}
    if isinstance(options, FinishOptions):
        functions["afterwards"] = Function((), stores=call.afterwards)
    return Kernel(
        label=f"sample ({name})",
        options=options,
        groups=groups,
        threads=THREADS,
        functions=functions,
        arrays=arrays,
        sizes={"VOCABULARY": call.vocabulary, "POSITION": call.position, "ACTIVE": call.active},
        loop_iterations=iterations + _FIXED_LOOP_ITERATIONS,
        bytes_moved=call.vocabulary * call.logits.dtype.bitwidth // 8 if reads_every_logit else 0,
    )
